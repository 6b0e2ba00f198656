"""The ops that MindSpore's expanders know, by name. Their formulas are in `farm.workers.expanders`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from farm import ops
from farm.errors import FarmError
from farm.formats.akg.call import Call, Table
from farm.formats.akg.declarations import (
    DEFAULT,
    Declaration,
    Use,
    composite,
    same_formats,
    supported_formats,
)
from farm.formats.converters import Converters, axes_or_all
from farm.ir import Node
from farm.ir.types import MAX_RANK

CONVERTERS: Table = Converters()


def _optional(name: str, default: bool | float) -> Callable[[Use], bool | float]:
    return lambda use: use.call.attribute(name, type(default), default)


def _axes(use: Use) -> tuple[int, ...]:
    return axes_or_all(use.call.ints("axis"), use.first.rank)


def _axes_from(use: Use, attribute: str = "begin_norm_axis") -> tuple[int, ...]:
    return tuple(range(ops.axis_of(use.call.integer(attribute), use.first.rank), use.first.rank))


def _channel_axis(use: Use) -> int:
    # An image that was converted from a device layout is channels-first.
    if use.is_converted and use.call.formats[0] != "FRACTAL_NZ":
        return 1
    stated = (use.call.attributes.get(name) for name in ("data_format", "format"))
    label = next(iter(use.formats.values()))
    return use.first.rank - 1 if {"NHWC", "NDHWC"} & {*map(str, stated), label} else 1


def _parameters_fit(use: Use) -> None:
    shape = tuple(use.first.shape[axis] for axis in _axes_from(use, "begin_params_axis"))
    scale = use.operands["scale"].type
    ops.check_shape(scale, shape, f"by begin_params_axis, the scale must be {list(shape)}, not {scale}")


def _some_gradient(use: Use) -> None:
    if not any(use.call.attribute(name, bool, True) for name in ("grad_x", "grad_y")):
        raise FarmError("grad_x and grad_y are both false")


def _layer_norm(use: Use) -> Sequence[Node]:
    x, axes = use.first, _axes_from(use)
    y = ops.LayerNorm(axes, use.call.attribute("epsilon", float))(*use.operands.values())
    # Newer versions keep the statistics of a 16-bit tensor in float32.
    measured = x if use.call.results[-1].dtype == x.dtype else ops.widen(x)
    return [y, *(ops.Moments(output, axes)(measured) for output in range(2))]


def _reduce_mean(use: Use) -> Sequence[Node]:
    return [ops.ReduceMean(_axes(use), use.call.flag("keep_dims"))(use.first)]


def _bias_add_grad(use: Use) -> Sequence[Node]:
    dy, format = use.first, use.call.formats[0]
    if format == "FRACTAL_NZ":
        axes = [ops.axis_of(-2, dy.rank)]
    else:
        kept = 2 if dy.rank == 3 and format != "NCHW" else ops.axis_of(_channel_axis(use), dy.rank)
        axes = [axis for axis in range(dy.rank) if axis != kept]
    return [ops.ReduceSum(tuple(axes), keep_dims=False)(dy)]


def _expand_dims(use: Use) -> Sequence[Node]:
    shape = list(use.first.shape)
    # Unlike NumPy's, each axis refers to the shape so far. MAX_RANK + 1 axes are enough to raise the error.
    for axis in use.call.ints("axis")[: MAX_RANK + 1]:
        shape.insert(ops.axis_of(axis, len(shape) + 1), 1)
    return [ops.reshape(use.first, shape)]


def _squeeze(use: Use) -> Sequence[Node]:
    x = use.first
    axes = ops.axes_of(use.call.ints("axis"), x.rank) or [n for n, dim in enumerate(x.shape) if dim == 1]
    for axis in axes:
        if x.shape[axis] != 1:
            raise FarmError(f"axis {axis} of {x.type} is not of length 1")
    return [ops.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in axes])]


def _fill(use: Use) -> Sequence[Node]:
    return [ops.broadcast(ops.reshape(use.first, ()), use.call.ints("shape"))]


def _plain(operands: str, function: Callable[..., Node]) -> Declaration:
    """Declare an elementwise op that is built directly, with no composite op of ours."""
    return Declaration(operands, lambda use: [function(*use.operands.values())], is_elementwise=True)


_default_format = supported_formats(DEFAULT)
_channel_formats = supported_formats(DEFAULT, "NHWC", "NDHWC")
_UNCHECKED = (
    *(ops.FastGeLU, ops.Sigmoid, ops.SiLU, ops.Softplus, ops.Softsign, ops.Erfc, ops.Relu, ops.Square),
    *(ops.SquaredDifference, ops.FusedMulAdd, ops.EqualCount, ops.DropoutGrad),
    *(ops.FastGeLUGrad, ops.SiLUGrad, ops.SoftplusGrad, ops.TanhGrad, ops.SqrtGrad, ops.RsqrtGrad),
)

DECLARATIONS: dict[str, Declaration] = {
    **{op.__name__: composite(op) for op in _UNCHECKED},
    "ReLU": composite(ops.Relu),
    "GeLU": composite(ops.GeLU, approximate=lambda _: True),
    "GeLUGrad": composite(ops.GeLUGrad, same_formats, operands="dy x y"),
    "SigmoidGrad": composite(ops.SigmoidGrad, same_formats),
    "ReluGrad": composite(ops.ReluGrad, same_formats),
    "MaximumGrad": composite(ops.MaximumGrad, same_formats, _some_gradient),
    "MinimumGrad": composite(ops.MinimumGrad, same_formats, _some_gradient),
    "GkDropout": composite(ops.Dropout),
    "Softmax": composite(ops.Softmax, axes=_axes),
    "LogSoftmax": composite(ops.LogSoftmax, axes=_axes),
    "LogSoftmaxGrad": composite(ops.LogSoftmaxGrad, axes=_axes),
    "SigmoidCrossEntropyWithLogits": composite(ops.SigmoidCrossEntropy, same_formats),
    "SigmoidCrossEntropyWithLogitsGrad": composite(ops.SigmoidCrossEntropyGrad, same_formats),
    "SoftmaxCrossEntropyWithLogits": composite(ops.SoftmaxCrossEntropy, _default_format, same_formats),
    "LayerNorm": Declaration("x scale bias", _layer_norm, [_default_format, _parameters_fit]),
    "LayerNormGrad": composite(
        ops.LayerNormGrad, _parameters_fit, axes=_axes_from, epsilon=_optional("epsilon", 1e-12)
    ),
    "BatchNorm": composite(
        ops.BatchNorm,
        _channel_formats,
        assigns="- mean variance",
        assigns_if="is_training",
        axis=_channel_axis,
    ),
    "BatchNormGrad": composite(
        ops.BatchNormGrad, _channel_formats, operands="dy x scale mean spread reserve", axis=_channel_axis
    ),
    "BiasAdd": replace(composite(ops.BiasAdd, _channel_formats, axis=_channel_axis), is_elementwise=False),
    "BiasAddGrad": Declaration("dy", _bias_add_grad, [_channel_formats]),
    "ReduceMean": Declaration("x", _reduce_mean),
    "SquareSumAll": Declaration("a b", lambda use: [ops.SquareSum()(x) for x in use.operands.values()]),
    "ClipByNorm": composite(ops.ClipByNorm, same_formats, axes=_axes),
    "ClipByNormNoDivSum": composite(ops.ClipByNormNoDivSum, operands="x threshold stand_in floor"),
    "Adam": composite(ops.Adam, assigns="w m v", use_nesterov=_optional("use_nesterov", False)),
    "AdamWeightDecay": composite(ops.AdamWeightDecay, assigns="w m v"),
    "FusedAdam": composite(ops.FusedAdam, assigns="w m v"),
    "FusedAdamWeightDecay": composite(ops.FusedAdamWeightDecay, assigns="w m v"),
    "LambApplyOptimizerAssign": composite(ops.LambUpdate, same_formats, assigns="- v m"),
    "LambApplyWeightAssign": composite(ops.LambStep, same_formats, assigns="w"),
    "AssignAdd": replace(_plain("w x", ops.Add), checks=[same_formats], assigns="w"),
    "Identity": _plain("x", lambda x: x),
    "OnesLike": _plain("x", lambda x: ops.broadcast(ops.like(1, x), x.shape)),
    "FillV2": Declaration("value", _fill),
    "ExpandDims": Declaration("x", _expand_dims),
    "Squeeze": Declaration("x", _squeeze),
}


@CONVERTERS.add(*DECLARATIONS)
def declared(call: Call, *operands: Node) -> Sequence[Node]:
    return DECLARATIONS[call.name].convert(call, operands)
