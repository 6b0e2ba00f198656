import numpy as np
import onnx.parser
import pytest

import farm
from farm import ops
from farm.compiler import build
from farm.errors import Unverifiable
from farm.ir import DType, Graph, Symbol, TensorType, document, parameter
from farm.runtime.targets import target_named
from farm.workers.generate import generate
from farm.workers.verify.samples import sample_inputs, sample_sizes, samples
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


def gather(x, indices):
    return ops.Gather(0, ops.OutOfRange.ERROR)(x, indices)


def at_first_match(table, x, wanted):
    """As the end of an ArgMax: the index is out of range unless another kernel found `wanted` in `x`."""
    places = ops.where(ops.Equal(x, wanted), ops.positions(x, 1), ops.dim_value(x.shape[1], DType.INT64))
    return gather(table, ops.ReduceMin((1,), False)(places))


@pytest.mark.parametrize("length", [1, 20, Symbol("n", 1)])
def test_related_inputs_are_found(length):
    shapes = (length,), (50, length), (50, 1)
    right, wrong = (kernel(f, *shapes) for f in (at_first_match, lambda *x: -at_first_match(*x)))
    assert verify(right, build(right, HOST), HOST) is None
    assert "elements differ" in verify(right, build(wrong, HOST), HOST)


def test_related_sizes_are_found():
    shapes = (Symbol("a"),), (Symbol("b"),)
    data = kernel(lambda x, y: ops.cut(x, {0: (y.shape[0] + 1, 1, 1)}) + y, *shapes)
    found = [list(values.values()) for values, _, _ in samples(document.decode(data)[0])]
    assert any(b > 0 for _, b in found)
    assert verify(data, build(data, HOST), HOST) is None


def test_a_kernel_with_no_valid_sample_is_served_unverified_and_tried_once(monkeypatch):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 19]>
    g (float[3] x, int64[2] i) => (float[2] y) <int64 far = {1000}> { j = Sub(i, far)  y = Gather(x, j) }""")
    tries = []
    monkeypatch.setattr("farm.workers.verify.verifier.verify", lambda *x: tries.append(x) or verify(*x))
    for _ in range(2):
        program = farm.compile(model, verify=True)
        assert program.run({"x": np.float32([5, 6, 7]), "i": np.int64([1002, 1000])})["y"].tolist() == [7, 5]
    [tried] = tries
    with pytest.raises(Unverifiable):
        verify(*tried)
