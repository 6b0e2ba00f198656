import numpy as np
import pytest

from farm import ops
from farm.compiler import build
from farm.ir import DType, Graph, Symbol, TensorType, document, parameter
from farm.runtime.targets import target_named
from farm.workers.generate import generate
from farm.workers.verify.samples import sample_inputs, sample_sizes
from farm.workers.verify.tolerance import compare
from farm.workers.verify.verifier import verify
from tests.random_graphs import random_graph

HOST = target_named("host")


def kernel(formula, *shapes, dtype=DType.FLOAT32):
    inputs = tuple(parameter(TensorType(dtype, shape)) for shape in shapes)
    return generate(document.encode(Graph(inputs, (formula(*inputs),))))[0]


def all_but_last(x):
    return ops.crop(x, (*x.shape[:-1], x.shape[-1] - 1))


@pytest.mark.parametrize("seed", range(60))
def test_no_false_alarm(seed):
    graph, _ = random_graph(seed, symbolic=seed % 3 == 0, aliases=True)
    data, _ = generate(document.encode(graph))
    assert verify(data, build(data, HOST), HOST) is None


total = ops.ReduceSum((1,), False)
SLIPS = {
    "approximate GeLU": (ops.GeLU(False), ops.GeLU(True)),
    "sign": (ops.Abs, lambda x: x),
    "constant": (lambda x: x * 3, lambda x: x * 3.01),
    "dropped tail": (total, lambda x: total(all_but_last(x))),
    "axis": (ops.Softmax((1,)), ops.Softmax((0,))),
    "rounding": (lambda x: ops.Floor(x * 1.7), lambda x: ops.Round(x * 1.7)),
    "unwritten element": (ops.Exp, lambda x: ops.crop(ops.reshape(ops.Exp(x), (x.type.size,)), (8,))),
}


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT16])
@pytest.mark.parametrize("slip", SLIPS)
def test_a_wrong_kernel_fails(slip, dtype):
    right, wrong = (kernel(formula, (33, 129), dtype=dtype) for formula in SLIPS[slip])
    assert verify(right, build(right, HOST), HOST) is None
    assert "elements differ" in verify(right, build(wrong, HOST), HOST)


def test_a_write_past_the_end_fails():
    right, wrong = (kernel(lambda x, n=n: ops.crop(x, (n,)), (9,)) for n in (7, 8))
    assert "past its end" in verify(right, build(wrong, HOST), HOST)


def test_a_fault_at_one_end_of_a_range_is_found():
    shape = (Symbol("n", 1, 256),)
    right = kernel(lambda x: x + ops.cast(ops.Iota(shape[0])(), x.dtype), shape)
    wrong = kernel(lambda x: x + ops.cast(ops.cast(ops.Iota(shape[0])(), DType.INT8), x.dtype), shape)
    assert verify(right, build(wrong, HOST), HOST).startswith("with {s0: 256}")


def test_sizes_are_capped():
    graph, _ = document.decode(kernel(ops.Neg, (Symbol("a", 1), Symbol("b", 2), 1024)))
    assert [list(values.values()) for values in sample_sizes(graph)] == [[1, 2], [32, 32], [19, 21]]


def test_inputs_lie_in_each_domain():
    x, y, z = (parameter(TensorType(DType.FLOAT32, (99,))) for _ in range(3))
    i = parameter(TensorType(DType.INT32, (99,)))
    picked = ops.Gather(0, ops.OutOfRange.ERROR)(ops.crop(z, (3,)), i)
    graph = Graph((x, y, z, i), (ops.Log(x * 2) + ops.Asin(y) + picked,))
    inputs = sample_inputs(graph)
    assert np.isfinite(ops.evaluate(graph, inputs)[0]).all()
    assert inputs[1].min() < 0 and inputs[2].min() < 0


@pytest.mark.parametrize(("dtype", "value"), [(DType.INT64, 2**62), (DType.FLOAT32, 1.5)])
def test_integers_and_movement_are_exact(dtype, value):
    x = parameter(TensorType(dtype, (2, 3)))
    graph, array = Graph((x,), (ops.transpose(x, (1, 0)),)), np.full((2, 3), value, dtype.numpy)
    result = array.T.copy()
    assert compare(graph, [array], [result]) is None
    result.view(f"i{dtype.size}")[2, 1] += 1
    assert "1 of 6 elements differ; at [2, 1]" in compare(graph, [array], [result])
