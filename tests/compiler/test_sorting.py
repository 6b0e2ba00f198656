"""The sort and the ops on boxes, whose loops depend on data, on every target."""

import numpy as np
import pytest

from farm import ops
from farm.compiler import build
from farm.ir import DType, Graph, Symbol, document
from farm.ir.dims import minimum
from farm.runtime.targets import TARGETS, runnable_targets
from tests.compiler.kernels import compiled, tensor
from tests.gpu.graphs import Emulated

ROWS, SIZE, COUNT = Symbol("rows"), Symbol("size"), Symbol("count")
everywhere = pytest.mark.parametrize(
    "target", [*runnable_targets(), None], ids=lambda x: x.name if x else "gpu"
)


def built(inputs, output, target):
    graph = Graph(tuple(inputs), (output,))
    run = compiled(graph, target) if target else Emulated(graph)
    return lambda *arrays: run(*arrays)[0]


def sorted_in_python(x, descending):
    def order(row):
        keys = [(True, 0) if value != value else (False, value) for value in row]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)

    rows = (x.astype(np.float64) if x.dtype.name == "bfloat16" else x).tolist()
    return np.array(list(map(order, rows)), np.int64).reshape(x.shape)


def edge_values(dtype):
    if dtype.is_float:
        return np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1e-7, 1, -1]).astype(dtype.numpy)
    low, high = (0, 1) if dtype is DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    return np.array([low, low + 1, high // 2, high // 2 + 1, high - 1, high, 0, 1], dtype.numpy)


@everywhere
@pytest.mark.parametrize(("dtype", "descending"), [("float32", True), ("float64", False)])
def test_any_number_of_elements_are_sorted_stably(target, dtype, descending):
    x, counter = tensor(ROWS, SIZE, dtype=dtype), tensor(COUNT)
    run = built([x, counter], ops.ArgSort(minimum(COUNT, SIZE), descending)(x), target)
    rng = np.random.default_rng(0)
    for size in (0, 1, 25, 64, 65, 129, 1000, 4099) if target else (3, 300):
        ties = rng.choice(edge_values(x.dtype), size)
        rows = np.array(
            [rng.normal(size=size), ties, np.arange(size), -np.arange(size), np.ones(size)], dtype
        )
        rows = rows if target else rows[:2]
        expected = sorted_in_python(rows, descending)
        for count in {0, 1, 7, 70, size // 4, size} if target else {7, size}:
            np.testing.assert_array_equal(run(rows, np.zeros(count, np.float32)), expected[:, :count])


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize(("size", "count", "descending"), [(40, 40, False), (90, 1, True)])
def test_every_dtype_sorts_by_value(dtype, size, count, descending):
    x, rows = tensor(3, size, dtype=dtype), np.random.default_rng(0).choice(edge_values(dtype), (3, size))
    op, expected = ops.ArgSort(count, descending), sorted_in_python(rows, descending)[:, :count]
    np.testing.assert_array_equal(built([x], op(x), runnable_targets()[-1])(rows), expected)
    np.testing.assert_array_equal(op.reference(rows), expected)


def suppression():
    counts, limit = (tensor(*shape, dtype="int64") for shape in ([ROWS], []))
    inputs = tensor(ROWS, SIZE, 4), counts, limit, tensor()
    return inputs, ops.Suppress()(*inputs)


def pooling(op):
    inputs = tensor(2, ROWS, SIZE, 19), tensor(COUNT, 4), tensor(COUNT, dtype="int64")
    return inputs, op(*inputs)


@everywhere
def test_a_dropped_box_drops_no_other(target):
    run = built(*suppression(), target)
    # Each box overlaps its neighbours by 1/2, and their neighbours by 1/5.
    boxes = np.float32([[(0, n, 1, n + 3) for n in range(40)]] * 2)
    for limit, threshold, step in ((99, 0.5, 1), (99, 0.3, 2), (5, 0.1, 3), (-1, 0.3, 1)):
        kept = run(boxes, np.array([1000, 9]), np.array(limit), np.array(threshold, np.float32))
        for row, count in zip(kept, (40, 9), strict=True):
            assert list(np.flatnonzero(row)) == list(range(0, count, step))[: max(limit, 0)]


@everywhere
@pytest.mark.parametrize("op", [ops.PoolBoxes((2, 3), 0), ops.PoolBoxes((1, 2), 2, largest=True)], ids=repr)
def test_no_box_reads_outside_the_image_or_runs_for_long(target, op):
    run, rng = built(*pooling(op), target), np.random.default_rng(0)
    boxes = np.float32(
        [[0.3, 1, 4, 3], [-90, 1, 200, 2], [0, 0, 1e9, 1], [np.nan, 0, np.inf, 1], [1, 1, -2, 2]]
    )
    for shape, images in (((5, 4), [0, 1, 1, 0, 1]), ((1, 1), [1, -1, 2, 0, 0]), ((0, 3), [0] * 5)):
        arrays = rng.standard_normal((2, *shape, 19), np.float32), boxes, np.array(images)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(run(*arrays), op.reference(*arrays), atol=1e-5)


@pytest.mark.parametrize("name", ["aarch64", "cuda-sm80"])
def test_other_machines_build_them(name):
    x = tensor(ROWS, SIZE)
    for inputs, y in (
        ([x], ops.ArgSort(minimum(SIZE, 9))(x)),
        suppression(),
        pooling(ops.PoolBoxes((2, 2), 0)),
    ):
        assert build(document.encode(Graph(tuple(inputs), (y,))), TARGETS[name])


@everywhere
@pytest.mark.parametrize(
    ("real", "whole"), [("float16", "int16"), ("bfloat16", "uint16"), ("float64", "int64")]
)
def test_a_bit_cast_keeps_every_bit(target, real, whole):
    bits = np.frombuffer(np.random.default_rng(0).bytes(8 * 601), whole).copy()
    for source, dtype in ((DType(whole), DType(real)), (DType(real), DType(whole))):
        x = tensor(SIZE, dtype=source)
        found = built([x], ops.BitCast(source, dtype)(x), target)(bits.view(source.numpy))
        np.testing.assert_array_equal(found.view(whole), bits)
