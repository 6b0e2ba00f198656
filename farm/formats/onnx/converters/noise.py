"""The random ops. `farm.formats.random_keys` says how each node gets its key."""

from __future__ import annotations

import numpy as np

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.tensors import code_of, dtype_of
from farm.ir import DType, Node, TensorType

CONVERTERS: Table = Converters()


def _key(call: Call) -> Node:
    seed = None
    if call.has("seed"):
        is_whole = call.node.op_type == "Dropout"
        seed = call.integer("seed") if is_whole else int(np.float32(call.real("seed")).view(np.uint32))
    return call.builder.keys.new(call.name, seed)


def _dtype(call: Call, default: DType) -> DType:
    return dtype_of(call.integer("dtype", code_of(default)))


def _result_type(call: Call, like: Node | None) -> TensorType:
    if call.node.op_type.endswith("Like") != bool(like):
        raise FarmError(f"it takes {'no' if like else 'one'} operand")
    shape = like.shape if like else tuple(call.dims("shape"))
    type = TensorType(_dtype(call, like.dtype if like else DType.FLOAT32), shape)
    ops.common_dtype((type,), ops.FLOATS)
    return type


@CONVERTERS.add("RandomUniform", "RandomUniformLike")
def uniform(call: Call, like: Node | None = None) -> Node:
    type, low, high = _result_type(call, like), call.real("low", 0.0), call.real("high", 1.0)
    unit = ops.random_uniform(_key(call), type.shape, type.dtype)
    if (low, high) == (0, 1):
        return unit
    # The product of two float32 numbers is exact in float64, so targets with and without FMA agree.
    span = high - low
    if type.dtype is not DType.FLOAT64 and abs(span) <= float(np.finfo(np.float32).max):
        span = float(np.float32(span))
    y = ops.cast(ops.cast(unit, DType.FLOAT64) * span + low, type.dtype)
    # Rounding may reach `high`, which is excluded.
    return ops.where(y < high, y, low) if low < high else y


@CONVERTERS.add("RandomNormal", "RandomNormalLike")
def normal(call: Call, like: Node | None = None) -> Node:
    type = _result_type(call, like)
    standard = ops.random_normal(_key(call), type.shape, type.dtype.computed)
    return ops.cast(standard * call.real("scale", 1.0) + call.real("mean", 0.0), type.dtype)


@CONVERTERS.add("Bernoulli")
def bernoulli(call: Call, chances: Node) -> Node:
    wide = ops.common_dtype((chances.type,), ops.FLOATS).computed
    hits = ops.random_uniform(_key(call), chances.shape, wide) < ops.widen(chances)
    return ops.cast(hits, _dtype(call, chances.dtype))


@CONVERTERS.add("Multinomial")
def multinomial(call: Call, logits: Node) -> Node:
    """Each sample is the number of classes whose cumulative weight is at most a uniform threshold."""
    if logits.rank != 2 or not logits.dtype.is_float or logits.shape[1] == 0:
        raise FarmError(f"it needs a matrix of floats with one class or more, not a {logits.type}")
    (rows, classes), wide = logits.shape, ops.widen(logits)
    weights = ops.cast(ops.Exp(wide - ops.ReduceMax((1,), True)(wide)), DType.FLOAT64)
    sums = ops.reshape(ops.scan(weights, 1, ops.Combine.ADD), (rows, 1, classes))
    unit = ops.random_uniform(_key(call), (rows, call.integer("sample_size", 1), 1), DType.FLOAT64)
    passed = sums <= unit * ops.ReduceMax((2,), True)(sums)
    return ops.cast(ops.ReduceSum((2,), False)(ops.cast(passed, DType.INT32)), _dtype(call, DType.INT32))


@CONVERTERS.add("Dropout")
def dropout(call: Call, x: Node, ratio: Node | None = None, training: Node | None = None) -> list[Node]:
    def is_zero(value: Node) -> bool:
        return call.builder.can_fold(value) and not call.value(value).any()

    flags = DType.BOOL if call.opset >= 10 else x.dtype
    if not training or is_zero(training) or (ratio and is_zero(ratio)):
        return [x, ops.broadcast(ops.constant(1, flags), x.shape)]
    wide = ops.common_dtype((x.type,), ops.FLOATS).computed
    rate = ops.cast(ops.reshape(ratio, ()), wide) if ratio else ops.constant(0.5, wide)
    rate = ops.where(ops.reshape(training, ()), rate, 0)
    kept = ops.random_uniform(_key(call), x.shape, wide) >= rate
    y = ops.widen(x) * ops.where(kept, 1 / (1 - rate), 0)
    return [ops.cast(y, x.dtype), ops.cast(kept, flags)]
