"""Normalisations of tensors that have an axis of channels."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.ir import Dim, Node
from farm.ir.dims import product
from farm.ir.types import equate

CONVERTERS: Table = Converters()


def _per_channel(values: Node, x: Node) -> Node:
    """Reshape per-channel `values` so that they broadcast against `x` from its second axis."""
    if not 0 < values.rank < max(x.rank, 2):
        raise FarmError(f"a {values.type} does not give a value for each channel of a {x.type}")
    for given, needed in zip(values.shape, x.shape[1:] or (1,), strict=False):
        equate(given, needed, "the numbers of values and of channels differ")
    return ops.reshape(ops.cast(values, x.dtype), (*values.shape, *[1] * (x.rank - 1 - values.rank)))


@CONVERTERS.add("BatchNormalization")
def batch_normalization(
    call: Call, x: Node, scale: Node, bias: Node, mean: Node, variance: Node
) -> list[Node]:
    wide = ops.widen(x)
    gain, shift, centre, spread = (_per_channel(values, wide) for values in (scale, bias, mean, variance))
    running = []
    if call.integer("training_mode", 0):
        momentum, axes = call.real("momentum", 0.9), (0, *range(2, x.rank))
        centre, spread = (ops.Moments(n, axes)(wide) for n in range(2))
        for old, new in ((mean, centre), (variance, spread)):
            running.append(old * momentum + ops.cast(ops.reshape(new, old.shape), old.dtype) * (1 - momentum))
    factor = gain / ops.Sqrt(spread + call.real("epsilon", 1e-5))
    # In x * factor + offset, both depend only on weights, and the factor folds into a convolution.
    # But the two terms cancel if the mean is large.
    y = (wide - centre) * factor + shift if call.attempt.exact else wide * factor + (shift - centre * factor)
    return [ops.cast(y, x.dtype), *running]


def _normalise_groups(call: Call, x: Node, groups: Dim, each: Dim, scale: Node, bias: Node) -> Node:
    last = ops.channels_last(x)
    grouped = ops.reshape(last, (x.shape[0], product(x.shape[2:]), groups, each))
    # Before opset 21 there was a scale and a bias for each group, not for each channel.
    factors = (ops.reshape(v, (groups, 1 if v.shape == (groups,) else each)) for v in (scale, bias))
    result = ops.LayerNorm((1, 3), call.real("epsilon", 1e-5))(grouped, *factors)
    return ops.channels_first(ops.reshape(result, last.shape))


@CONVERTERS.add("InstanceNormalization")
def instance_normalization(call: Call, x: Node, scale: Node, bias: Node) -> Node:
    equate(ops.channels_last(x).shape[-1], scale.type.size, "the numbers of channels and of scales differ")
    return _normalise_groups(call, x, x.shape[1], 1, scale, bias)


@CONVERTERS.add("GroupNormalization")
def group_normalization(call: Call, x: Node, scale: Node, bias: Node) -> Node:
    groups, channels = call.integer("num_groups"), ops.channels_last(x).shape[-1]
    if call.opset >= 21:
        equate(channels, scale.type.size, "the numbers of channels and of scales differ")
    return _normalise_groups(call, x, groups, ops.group_size(channels, groups), scale, bias)


@CONVERTERS.add("LRN")
def local_response_normalization(call: Call, x: Node) -> Node:
    size, wide = call.integer("size"), ops.widen(ops.channels_last(x))
    window = ops.Window(size, before=(size - 1) // 2, after=size // 2)
    energy = ops.pool(wide * wide, x.rank - 1, [window], ops.ReduceSum, 0)
    base = energy * (call.real("alpha", 1e-4) / size) + call.real("bias", 1.0)
    return ops.channels_first(
        ops.cast(wide / ops.Pow(base, ops.like(call.real("beta", 0.75), base)), x.dtype)
    )


@CONVERTERS.add("LpNormalization")
def norm_normalization(call: Call, x: Node) -> Node:
    power, wide = call.integer("p", 2), ops.widen(x)
    if power not in (1, 2):
        raise FarmError(f'"p" is {power}, and must be 1 or 2')
    total = ops.ReduceSum((ops.axis_of(call.integer("axis", -1), x.rank),), True)
    norm = total(ops.Abs(wide)) if power == 1 else ops.Sqrt(total(wide * wide))
    return ops.cast(ops.where(ops.Equal(norm, ops.like(0, norm)), 0, wide / norm), x.dtype)
