"""Matrix products and normalisations."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table, stretched
from farm.formats.onnx.tensors import dtype_of
from farm.ir import DType, Node
from farm.ir.types import equate

CONVERTERS: Table = Converters()


@CONVERTERS.add("MatMul")
def matmul(call: Call, a: Node, b: Node) -> Node:
    if not a.rank or not b.rank:
        raise FarmError("both operands need at least one axis")
    left = a if a.rank > 1 else ops.reshape(a, (1, *a.shape))
    right = b if b.rank > 1 else ops.reshape(b, (*b.shape, 1))
    equate(left.shape[-1], right.shape[-2], "the inner dimensions differ")
    batch = call.common_shape(a.shape[:-2], b.shape[:-2])
    left, right = (stretched(x, (*batch, *x.shape[-2:])) for x in (left, right))
    return ops.reshape(ops.MatMul()(left, right), (*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))


@CONVERTERS.add("Gemm")
def gemm(call: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    def oriented(x: Node, flag: str) -> Node:
        if x.rank != 2 and (x is b or call.opset < 29):
            raise FarmError(f"it needs matrices, not a {x.type}")
        if x.rank < 2 or not call.integer(flag, 0):
            return x
        return ops.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))

    def scaled(x: Node, name: str) -> Node:
        factor = call.real(name, 1.0)
        if not x.dtype.is_float and not factor.is_integer():
            raise FarmError(f'"{name}" is {factor}, which is not supported for {x.dtype}')
        return x if factor == 1 else x * factor

    product = scaled(matmul(call, oriented(a, "transA"), oriented(b, "transB")), "alpha")
    if c is None or call.real("beta", 1.0) == 0:
        return product
    return product + call.broadcast_to(scaled(c, "beta"), product.shape)


@CONVERTERS.add("Softmax", "LogSoftmax")
def softmax(call: Call, x: Node) -> Node:
    axis = ops.axis_of(call.integer("axis", -1 if call.opset >= 13 else 1), x.rank)
    # Before opset 13 the operand was flattened to a matrix, so every later axis is included.
    axes = (axis,) if call.opset >= 13 else tuple(range(axis, x.rank))
    if call.node.op_type == "LogSoftmax":
        return ops.LogSoftmax(axes)(x)
    return _float16_softmax(x, axes) if x.dtype is DType.FLOAT16 else ops.Softmax(axes)(x)


def _float16_softmax(x: Node, axes: tuple[int, ...]) -> Node:
    """Softmax that rounds where ONNX's definition does, except where that would make the sum overflow."""

    def rounded(wide: Node) -> Node:
        return ops.widen(ops.cast(wide, x.dtype))

    wide = ops.widen(x)
    weights = rounded(ops.Exp(rounded(wide - ops.ReduceMax(axes, True)(wide))))
    total = ops.ReduceSum(axes, True)(weights)
    return ops.cast(weights / ops.where(rounded(total) < float("inf"), rounded(total), total), x.dtype)


@CONVERTERS.add("LayerNormalization")
def layer_normalization(call: Call, x: Node, scale: Node, bias: Node | None = None) -> list[Node]:
    axes = tuple(range(ops.axis_of(call.integer("axis", -1), x.rank), x.rank))
    epsilon = call.real("epsilon", 1e-5)
    result = ops.LayerNorm(axes, epsilon)(
        x, *(call.broadcast_to(y, x.shape) for y in (scale, bias or ops.like(0, x)))
    )
    if len(call.node.output) == 1:
        return [result]
    stashed = ops.cast(x, dtype_of(call.integer("stash_type", 1)))
    mean = ops.ReduceMean(axes, True)(stashed)
    deviation = stashed - mean
    return [result, mean, 1 / ops.Sqrt(ops.ReduceMean(axes, True)(deviation * deviation) + epsilon)]
