"""A product's long sum is taken in blocks, on every target, and loses no term at their edges."""

import numpy as np
import pytest

from farm import ops
from farm.compiler import llvm_ir
from farm.errors import FarmError
from farm.ir import Graph, Symbol, document
from tests.compiler.kernels import HOST, compiled, each_target, tensor
from tests.gpu.graphs import GPUS, Emulated


def product(rows, depth, columns):
    a, b = tensor(rows, depth), tensor(depth, columns)
    return Graph((a, b), (ops.MatMul()(a, b),))


def check_no_drift(run, rows, depth, columns):
    """One accumulator is off by 7e-4 after 100,000 of these terms, and by 1e-2 after 1,000,000."""
    a, b = np.full((rows, depth), 0.1, np.float32), np.full((depth, columns), 0.1, np.float32)
    np.testing.assert_allclose(run(a, b)[0], a.astype(np.float64) @ b, rtol=5e-5)


def check_every_term(run, rows, depth, columns):
    rng = np.random.default_rng(depth)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((rows, depth), (depth, columns)))
    np.testing.assert_array_equal(run(a, b)[0], a @ b)


@each_target
@pytest.mark.parametrize(("rows", "columns"), [(1, 16), (3, 3), (17, 20)])
def test_on_a_cpu(target, rows, columns):
    fixed, dynamic = (compiled(product(rows, k, columns), target) for k in (100_003, Symbol("k")))
    for run in (fixed, dynamic):
        check_no_drift(run, rows, 100_003, columns)
        check_every_term(run, rows, 100_003, columns)
    for depth in (0, 1, 2047, 2048, 2049, 4096):
        check_every_term(dynamic, rows, depth, columns)


@pytest.mark.parametrize("shape", [(3, 40_000), (40_000, 3), (Symbol("n"), 3)])
def test_a_sum_over_two_axes(shape):
    a, b = tensor(4, *shape), tensor(*shape[::-1], 16)
    depth = shape[0] * shape[1]
    y = ops.MatMul()(ops.reshape(a, (4, depth)), ops.reshape(ops.transpose(b, (1, 0, 2)), (depth, 16)))
    run, (m, n) = compiled(Graph((a, b), (y,)), HOST), (x if isinstance(x, int) else 40_000 for x in shape)

    def on_matrices(a, b):
        return run(a.reshape(4, m, n), b.reshape(m, n, 16).transpose(1, 0, 2).copy())

    check_no_drift(on_matrices, 4, m * n, 16)
    check_every_term(on_matrices, 4, m * n, 16)


def test_a_bad_index_in_an_early_block_is_reported():
    x, i, b = tensor(5), tensor(2, 9000, dtype="int64"), tensor(9000, 16)
    run = compiled(Graph((x, i, b), (ops.MatMul()(ops.Gather(0, ops.OutOfRange.ERROR)(x, i), b),)), HOST)
    indices = np.zeros((2, 9000), np.int64)
    indices[0, 0] = 5
    with pytest.raises(FarmError, match="out of range"):
        run(np.ones(5, np.float32), indices, np.ones((9000, 16), np.float32))


@pytest.mark.parametrize(("side", "depth"), [(3, 1_000_003), (8, 30_001)])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_on_a_gpu(side, depth, is_dynamic):
    run = Emulated(product(side, Symbol("k") if is_dynamic else depth, side))
    assert ("tensor product" in run.kinds) == (side == 8)
    check_no_drift(run, side, depth, side)
    for steps in (0, 1, 2048, 2049) * is_dynamic + (depth,):
        check_every_term(run, side, steps, side)


@pytest.mark.parametrize("target", [HOST, GPUS[0]], ids=lambda target: target.name)
def test_an_ordinary_product_has_no_blocks(target):
    assert "volatile" not in llvm_ir(document.encode(product(64, 4608, 64)), target)


def weight_gradient(rows, depth, columns):
    x, dy = tensor(depth, rows), tensor(depth, columns)
    return Graph((x, dy), (ops.MatMul()(ops.transpose(x, (1, 0)), dy),))


@each_target
@pytest.mark.parametrize(("rows", "columns"), [(17, 20), (300, 270)])
def test_a_weights_gradient_has_every_row(target, rows, columns):
    fixed, dynamic = (compiled(weight_gradient(rows, k, columns), target) for k in (2100, Symbol("k")))
    for run, depth in ((fixed, 2100), *((dynamic, n) for n in (0, 1, 257, 1025))):
        check_every_term(lambda a, b, run=run: run(a.T.copy(), b), rows, depth, columns)
