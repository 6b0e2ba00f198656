"""GPU schedules in the emulator against NumPy, at sizes that leave warps, blocks and tiles partly filled."""

import numpy as np
import pytest

from farm import ops
from farm.compiler.gpu.block import Block
from farm.errors import FarmError
from farm.ir import DType, Graph, Symbol
from farm.ir.document import encode
from farm.ops.sliding import Window, convolve
from farm.workers.verify.tolerance import compare
from tests.compiler.kernels import tensor
from tests.gpu.emulator import Fault, call_kernel
from tests.gpu.graphs import GPUS, KINDS, Emulated
from tests.gpu.ptxas import assemble
from tests.random_graphs import random_graph, static_primitives

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
IGNORE, ERROR = ops.OutOfRange.IGNORE, ops.OutOfRange.ERROR


def data(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).normal(0, 2, shape)).astype(DType(dtype).numpy)


def graph_of(formula, shapes, dtype="float32"):
    inputs = tuple(tensor(*shape, dtype=dtype) for shape in shapes)
    return Graph(inputs, (formula(*inputs),))


def assert_right(emulated, graph, arrays):
    assert compare(static_primitives(graph, arrays), arrays, emulated(*arrays)) is None


def assert_assembles(emulated, target):
    for kernel in emulated.kernels:
        assemble(emulated.built(kernel).artifact, target)


def total(*axes):
    return ops.ReduceSum(axes, False)


def dense(x, w, bias):
    return ops.Maximum(ops.MatMul()(x, w) + bias, ops.like(0, x))


def convolution(stride, groups=1):
    windows = [Window(3, stride, 1, 1, 1), Window(2, 1, 2, 0, 1)]
    return lambda x, filters, bias: ops.Tanh(convolve(x, filters, windows, groups) * 0.1 + bias)


def attention(q, k, v):
    return ops.MatMul()(ops.Softmax((2,))(ops.MatMul()(q, ops.transpose(k, (0, 2, 1))) * 0.2), v)


# The kind of schedule that each case is there for, its formula, its inputs' shapes, and perhaps their type.
CASES = [
    ("elementwise", ops.Add, [(37, 31), (31,)]),
    ("vectorised", ops.Add, [(37, 36), (37, 1)]),
    ("vectorised", ops.Mul, [(33, 72), (72,)], "float16"),
    ("vectorised", ops.Slice((1, 1), (1, 1), (9, 32)), [(10, 35)]),
    ("vectorised", lambda x: ops.pad(x, (1, 3), (2, 1), 5), [(9, 32)]),
    ("ordered", ops.Scan(1, ops.Combine.ADD), [(7, 33, 41)], "int32"),
    ("thread reduction", total(0), [(3, 301)]),
    ("warp reduction", total(1), [(67, 45)]),
    ("warp reduction", ops.ReduceMax((1,), False), [(67, 19)], "int8"),
    ("block reduction", total(1), [(3, 2003)], "float64"),
    ("block reduction", total(0), [(300_001,)]),
    ("block reduction", total(0, 2), [(9, 5, 404)], "float16"),
    ("column reduction", total(0), [(531, 37)]),
    ("column reduction", ops.ReduceMin((1,), False), [(3, 205, 12)], "int64"),
    ("fused rows", ops.Softmax((1,)), [(67, 77)]),
    ("fused rows", ops.LayerNorm((1,), 1e-5), [(65, 1028), (1028,), (1028,)], "float16"),
    ("transpose", ops.Transpose((0, 2, 1)), [(3, 45, 70)]),
    ("transpose", lambda x, y: ops.transpose(x, (1, 0)) + y, [(33, 67), (67, 33)], "float16"),
    ("product", dense, [(37, 45), (45, 35), (35,)], "float64"),
    ("product", dense, [(32, 131, 9), (9, 133), (133,)], "int32"),
    ("tensor product", dense, [(40, 264), (264, 48), (48,)], "bfloat16"),
    ("tensor product", dense, [(37, 45), (45, 35), (35,)]),
    ("tensor product", dense, [(3, 1, 19, 17), (2, 17, 33), (33,)], "float16"),
    ("tensor product", dense, [(32, 67, 5), (32, 5, 69), (69,)]),
    ("tensor product", dense, [(32, 131, 9), (9, 133), (133,)]),
    ("tensor product", dense, [(128, 67, 9), (128, 9, 69), (69,)]),
    ("tensor product", convolution(1), [(2, 9, 11, 5), (19, 3, 2, 5), (19,)]),
    ("tensor product", convolution(2, groups=2), [(1, 13, 7, 6), (18, 3, 2, 3), (18,)]),
    ("tensor product", attention, [(3, 37, 24)] * 3),
]


def test_every_kind_of_schedule_has_a_case():
    assert {kind for kind, *_ in CASES} == set(KINDS)


@pytest.mark.parametrize("n", range(len(CASES)), ids=[f"{kind} {shapes[0]}" for kind, _, shapes, *_ in CASES])
def test_a_schedule_assembles_and_gives_the_reference_results(n):
    kind, formula, shapes, *dtype = CASES[n]
    graph, target = graph_of(formula, shapes, *dtype), GPUS[n % len(GPUS)]
    emulated = Emulated(graph, target)
    assert kind in emulated.kinds
    assert_right(emulated, graph, [data(shape, *dtype, seed=k) for k, shape in enumerate(shapes)])
    assert_assembles(emulated, target)


@pytest.mark.parametrize(
    "kind", ["block reduction", "column reduction", "fused rows", "transpose", "product", "tensor product"]
)
def test_a_schedule_without_its_barriers_is_caught(kind, monkeypatch):
    _, formula, shapes, *dtype = [case for case in CASES if case[0] == kind][-1]
    monkeypatch.setattr(Block, "barrier", lambda self: None)
    with pytest.raises(Fault, match="order of threads"):
        Emulated(graph_of(formula, shapes, *dtype))(*(data(shape, *dtype) for shape in shapes))


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        (ops.Add, ["mn", "n"]),
        (total(0), ["mn"]),
        (total(1), ["mn"]),
        (total(0, 1), ["mn"]),
        (ops.Softmax((1,)), ["mn"]),
        (ops.Transpose((1, 0)), ["mn"]),
        (ops.Scan(0, ops.Combine.ADD), ["mn"]),
        (dense, ["mk", "kn", "n"]),
        (attention, ["kmn"] * 3),
    ],
)
def test_one_build_serves_every_size(formula, shapes):
    graph = graph_of(formula, [map(Symbol, shape) for shape in shapes])
    emulated = Emulated(graph)
    for m, k, n in [(1, 1, 1), (0, 3, 4), (5, 0, 3), (4, 2, 0), (67, 3, 33), (2, 19, 301)]:
        sizes = {"m": m, "k": k, "n": n}
        assert_right(
            emulated, graph, [data([sizes[x] for x in shape], seed=s) for s, shape in enumerate(shapes)]
        )
    assert_assembles(emulated, GPUS[-1])


@pytest.mark.parametrize("seed", range(80))
def test_random_graphs_give_the_reference_results(seed):
    graph, arrays = random_graph(seed, symbolic=seed % 3 == 0, weights=seed % 4 == 0, aliases=seed % 5 == 1)
    target = GPUS[seed // 2 % len(GPUS)]
    emulated = Emulated(graph, target, one_scope=seed % 2 == 1)
    assert_right(emulated, graph, arrays)
    if seed % 7 == 0:
        assert_assembles(emulated, target)


def test_updates_in_place_read_the_old_values():
    a, b, scale = tensor(70, 70), tensor(70, 70), tensor()
    outputs = (b * scale, ops.transpose(a, (1, 0)), scale + 1)
    emulated = Emulated(Graph((a, b, scale), outputs, aliases=((0, 0), (1, 1), (2, 2))))
    x, y = data((2, 70, 70))
    for got, want in zip(emulated(x, y, np.array(3, np.float32)), (y * 3, x.T, 4), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("row", [(), (40,)])
def test_bad_indices_fail_or_are_ignored_and_reach_no_memory(row):
    x, indices, updates = data((10, *row)), np.array([0, 9, -10, 3, 4] * 7), data((35, *row), seed=1)
    inputs = tensor(10, *row), tensor(35, dtype="int64"), tensor(35, *row)
    strict, lenient = (
        [
            Graph(inputs, (ops.Gather(0, mode)(*inputs[:2]),)),
            Graph(inputs, (ops.Scatter(ops.Combine.ADD, mode)(*inputs),)),
            Graph(inputs, (ops.Scatter(ops.Combine.REPLACE, mode)(*inputs),)),
        ]
        for mode in (ERROR, IGNORE)
    )
    for failing, ignoring in zip(map(Emulated, strict), lenient, strict=True):
        emulated, indices[-1] = Emulated(ignoring), 9
        assert len(failing(x, indices, updates)) == 1
        for indices[-1] in (10, -11, 2**62):
            with pytest.raises(FarmError, match="out of range"):
                failing(x, indices, updates)
            assert_right(emulated, ignoring, [x, indices, updates])


def test_sizes_that_make_a_dimension_negative_are_refused():
    graph = graph_of(lambda x: total(0, 1)(ops.Windows(0, 5, 1, 1)(x)), [(Symbol("n", 1, 64),)])
    with pytest.raises(FarmError, match="too small"):
        call_kernel(encode(graph), GPUS[0], [data(2)], [data(())], [2])


def test_tensor_cores_keep_float32s_precision_and_its_special_values():
    a, b = data((40, 48)), data((48, 24), seed=1)
    a[0, 0], a[1, 1], a[2, 2], a[3, 3], b[0, 0] = np.inf, np.nan, 3.4e38 / 8, -np.inf, 0
    b[3, 1] = 1  # whose lower planes are 0, and must not turn the infinity into NaN
    emulated = Emulated(graph_of(ops.MatMul(), (a.shape, b.shape)), GPUS[0])
    assert emulated.kinds == {"tensor product"}
    with np.errstate(invalid="ignore"):
        expected, scale = a.astype(np.float64) @ b, np.nan_to_num(abs(a.astype(np.float64)) @ abs(b))
    [found] = emulated(a, b)
    np.testing.assert_array_equal(found[[0, 1, 3]], expected[[0, 1, 3]])
    assert (abs(found - expected)[[2, *range(4, 40)]] <= 3e-7 * scale[[2, *range(4, 40)]]).all()


def test_attention_in_float16_takes_the_tensor_cores():
    shapes = (1, 2, 40, 32), (1, 2, 70, 32), (1, 2, 70, 32)
    graph = graph_of(lambda *x: ops.attend(ops.Attention(0.2), *x), shapes, "float16")
    emulated = Emulated(graph, GPUS[0])
    assert emulated.kinds == {"tensor attention"}
    q, k, v = arrays = [data(shape, "float16", n) for n, shape in enumerate(shapes)]
    weights = np.exp(0.2 * q.astype(np.float64) @ k.swapaxes(2, 3))
    expected = weights / weights.sum(3, keepdims=True) @ v
    np.testing.assert_allclose(emulated(*arrays)[0], expected, rtol=2**-11, atol=1e-3)  # a result is rounded
