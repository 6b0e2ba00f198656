"""Ops that make a tensor from numbers, or from random bits."""

from __future__ import annotations

from farm import ops
from farm.formats.converters import Converters
from farm.formats.torch.call import Call, Table, Value, typed
from farm.ir import DType, Node

CONVERTERS: Table = Converters()

_UNSET = (
    "empty.memory_format",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
)


@CONVERTERS.add(
    "zeros", "zeros_like", "new_zeros", "zero", "prims.empty_strided", "prims.empty_permuted", *_UNSET
)
def zeros(call: Call, *_: object) -> Node:
    return ops.constant(0, call.dtype)


@CONVERTERS.add("ones", "ones_like", "new_ones")
def ones(call: Call, *_: object) -> Node:
    return ops.constant(1, call.dtype)


@CONVERTERS.add("full", "full_like", "new_full", "scalar_tensor", "fill.*", "prims.fill")
def full(call: Call, *arguments: Value) -> Node:
    return typed(arguments[{"scalar_tensor": 0, "new_full": 2}.get(call.op, 1)], call.dtype)


@CONVERTERS.add("arange")
def count_up(call: Call, *_: object) -> Node:
    return ops.Iota(call.shape[0])()


@CONVERTERS.add("arange.start")
def count_from(call: Call, start: Value, *_: object) -> Node:
    return arange(call, start, None, 1)


@CONVERTERS.add("prims.iota")
def iota(call: Call, _: object, start: Value, step: Value, *__: object) -> Node:
    return arange(call, start, None, step)


@CONVERTERS.add("arange.start_step")
def arange(call: Call, start: Value, _: object, step: Value, *__: object) -> Node:
    dtype = DType.FLOAT64 if call.dtype.is_float else DType.INT64
    counts = ops.cast(count_up(call), dtype)
    counts = counts if step == 1 else counts * typed(step, dtype)
    return counts if start == 0 else counts + typed(start, dtype)


@CONVERTERS.add("rand", "rand_like")
def uniform(call: Call, *_: object) -> Node:
    return ops.random_uniform(call.keys.new(call.name), call.shape, call.dtype)


@CONVERTERS.add("randn", "randn_like")
def normal(call: Call, *_: object) -> Node:
    return ops.random_normal(call.keys.new(call.name), call.shape, call.dtype.computed)


def _chance(call: Call, probability: Value) -> Node:
    return ops.random_uniform(call.keys.new(call.name), call.shape, DType.FLOAT32) < typed(
        probability, DType.FLOAT32
    )


@CONVERTERS.add("bernoulli.p")
def bernoulli(call: Call, _: Node, probability: Value, generator: object) -> Node:
    return _chance(call, probability)


@CONVERTERS.add("native_dropout")
def dropout(call: Call, x: Node, rate: float, is_training: bool | None) -> list[Node]:
    if is_training is False or not rate:
        return [x, ops.constant(1, DType.BOOL)]
    mask = _chance(call, 1 - rate)
    return [call.wide(x) * (call.wide(mask) * (1 / (1 - rate) if rate < 1 else 0)), mask]
