"""Shapes large and odd enough to reach every kind of tile, block and fused group."""

import numpy as np
import pytest

from farm import ops
from farm.compiler import build
from farm.compiler.loops.groups import make_groups
from farm.compiler.loops.pipeline import make_stages
from farm.errors import FarmError
from farm.ir import Graph, Symbol
from farm.ir.document import encode
from farm.runtime.call import call_kernel
from farm.workers.expanders import expand
from tests.compiler.kernels import HOST, compiled, each_target, run_formula, tensor


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


def attention(batch, length):
    q, k, v = (tensor(batch, length, 8 * 24) for _ in range(3))

    def heads(x, *permutation):
        return ops.transpose(ops.reshape(x, (batch, length, 8, 24)), permutation)

    scores = ops.MatMul()(heads(q, 0, 2, 1, 3), heads(k, 0, 2, 3, 1))
    return Graph((q, k, v), (ops.MatMul()(ops.Softmax((3,))(scores * 0.2), heads(v, 0, 2, 1, 3)),))


@each_target
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 300), (300, 203)),
        ((131, 77), (77, 210)),
        ((701, 1100), (1100, 48)),
        ((50, 70_000), (70_000, 1)),
        ((3, 1, 37, 20), (5, 20, 45)),
    ],
)
def test_matmul(left, right, target):
    a, b = normal(*left), normal(*right)
    got = run_formula(lambda a, b: ops.MatMul()(a, b) + 1, target, a, b)
    np.testing.assert_allclose(got, a.astype(float) @ b + 1, atol=1e-5 * left[-1] ** 0.5)


@each_target
def test_one_build_multiplies_every_size(target):
    m, k, n = (Symbol(name) for name in "mkn")
    a, b = tensor(m, k), tensor(k, n)
    run = compiled(Graph((a, b), (ops.MatMul()(a, b),)), target)
    for rows, depth, columns in [(1, 1, 1), (0, 3, 4), (5, 0, 3), (13, 7, 70), (2500, 33, 129)]:
        x, y = normal(rows, depth), normal(depth, columns)
        np.testing.assert_allclose(run(x, y)[0], x.astype(float) @ y, atol=1e-4)


@each_target
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 70_001), (1,)),
        ((1031, 530), (0,)),
        ((9, 5, 61, 67), (0, 2, 3)),
        ((40_001, 3), (0,)),
        ((5, 999, 40), (1,)),
    ],
)
def test_long_reductions(shape, axes, target):
    x = normal(*shape)
    np.testing.assert_array_equal(run_formula(ops.ReduceMax(axes, False), target, x), x.max(axes))
    np.testing.assert_allclose(
        run_formula(ops.ReduceSum(axes, False), target, x), x.sum(axes, float), atol=1e-3
    )


@each_target
def test_a_sum_of_millions_does_not_drift(target):
    x = tensor(Symbol("n"))
    (got,) = compiled(Graph((x,), (ops.ReduceSum((0,), False)(x),)), target)(
        np.full(9_000_001, 0.1, np.float32)
    )
    np.testing.assert_allclose(got, 900_000.1, rtol=1e-5)


@each_target
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.bool_])
def test_transposes(dtype, target):
    x = (normal(3, 301, 70) * 9).astype(np.int8).astype(dtype)
    for permutation in [(0, 2, 1), (2, 1, 0), (1, 0, 2)]:
        np.testing.assert_array_equal(
            run_formula(ops.Transpose(permutation), target, x), x.transpose(permutation)
        )


@each_target
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_long_epilogue_keeps_each_sum_with_its_row(symbolic, target):
    rows = Symbol("rows") if symbolic else 29
    x, w, shift = tensor(rows, 20), tensor(20, 75), tensor(rows, 75)
    run = compiled(Graph((x, w, shift), (ops.Tanh(ops.MatMul()(x, w) * 0.1 + shift),)), target)
    for count in (29, 1, 14) if symbolic else (29,):
        a, b, c = normal(count, 20), normal(20, 75), normal(count, 75)
        np.testing.assert_allclose(run(a, b, c)[0], np.tanh(a.astype(float) @ b * 0.1 + c), atol=1e-6)


@each_target
@pytest.mark.parametrize("symbolic", [False, True])
def test_attention(symbolic, target):
    run = compiled(attention(Symbol("batch"), Symbol("length")) if symbolic else attention(2, 37), target)
    for batch, length in [(2, 37), (1, 1), (3, 130), (0, 5), (2, 0)] if symbolic else [(2, 37)]:
        arrays = normal(3, batch, length, 192)
        q, k, v = arrays.astype(float).reshape(3, batch, length, 8, 24).transpose(0, 1, 3, 2, 4)
        np.testing.assert_allclose(run(*arrays)[0], softmax(q @ k.swapaxes(2, 3) * 0.2) @ v, atol=1e-5)


@pytest.mark.parametrize("length", [128, Symbol("length", 1, 512), Symbol("length")])
def test_attention_keeps_no_score_tensor_in_memory(length):
    (group,) = make_groups(make_stages(expand(attention(2, length)), HOST))
    written = {buffer for stage in group.stages for buffer in stage.writes if buffer.argument is None}
    assert group.row.high + 1 == 2 * 8
    assert written == set(group.private)


@pytest.mark.parametrize("length", [512, Symbol("length")])
def test_attention_keeps_the_scores_of_only_a_few_queries(length):
    (group,) = make_groups(make_stages(expand(attention(2, length)), HOST))
    assert group.blocking.line.high + 1 == length
    scores = {buffer for buffer in group.private if buffer.size == 2 * 8 * length * length}
    assert scores and scores <= set(group.blocking.private)


@each_target
@pytest.mark.parametrize("length", [96, 131])
def test_a_band_waits_for_all_that_it_reads_across_lines(length, target):
    def formula(x, y):
        weights = ops.Softmax((2,))(ops.MatMul()(x, y))
        return ops.MatMul()(ops.Softmax((2,))(ops.MatMul()(weights, weights)), x)

    x, y = normal(8, length, 20), normal(8, 20, length)
    weights = softmax(x.astype(float) @ y)
    np.testing.assert_allclose(run_formula(formula, target, x, y), softmax(weights @ weights) @ x, atol=1e-5)


@each_target
def test_updates_in_place_read_the_old_values(target):
    a, b, scale = tensor(70, 70), tensor(70, 70), tensor()
    outputs = (b * scale, ops.transpose(a, (1, 0)), scale + 1)
    run = compiled(Graph((a, b, scale), outputs, aliases=((0, 0), (1, 1), (2, 2))), target)
    x, y = normal(2, 70, 70)
    for got, want in zip(run(x, y, np.array(3, np.float32)), (y * 3, x.T, 4), strict=True):
        np.testing.assert_array_equal(got, want)


@each_target
@pytest.mark.parametrize("table", [(10,), (10, 40)])
def test_indices_from_data_are_checked(table, target):
    x, indices = normal(*table), np.array([0, 9, -10, 3, 4] * 7)
    strict, lenient = (ops.Gather(0, mode) for mode in ops.OutOfRange)
    np.testing.assert_array_equal(run_formula(strict, target, x, indices), x[indices])
    for bad in (10, -11, 2**62):
        indices[-1] = bad
        with pytest.raises(FarmError, match="out of range"):
            run_formula(strict, target, x, indices)
        got = run_formula(lenient, target, x, indices)
        assert not got[[2, -1]].any()
        np.testing.assert_array_equal(got[:2], x[[0, 9]])


@each_target
@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
def test_a_partial_vector_stays_inside_its_buffers(dtype, target):
    for size in (1, 3, 17, 33, 47):
        x = (normal(size) > 0).astype(dtype)
        np.testing.assert_array_equal(run_formula(lambda x: ops.Maximum(x, ops.like(0, x)), target, x), x)


@each_target
def test_a_hoisted_index_is_checked_whichever_loop_runs(target):
    x, index, y = tensor(5), tensor(dtype="int64"), tensor(Symbol("n", 1, 1024))
    run = compiled(Graph((x, index, y), (ops.Gather(0, ops.OutOfRange.ERROR)(x, index) + y,)), target)
    for size in (3, 100):
        with pytest.raises(FarmError, match="out of range"):
            run(normal(5), np.array(99), normal(size))


@each_target
def test_an_axis_of_at_most_one_may_be_empty(target):
    n = Symbol("n", 0, 1)
    x, y = tensor(n, 1), tensor(n, 4)
    assert compiled(Graph((x, y), (x + y,)), target)(normal(0, 1), normal(0, 4))[0].shape == (0, 4)


@each_target
def test_sizes_that_make_a_dimension_negative_are_refused(target):
    x = tensor(Symbol("n", 1, 64))
    artifact = build(encode(Graph((x,), (ops.ReduceSum((0, 1), False)(ops.Windows(0, 5, 1, 1)(x)),))), target)
    with pytest.raises(FarmError, match="too small"):
        call_kernel(artifact, target, [normal(2)], [normal(1)], [2])


@each_target
def test_long_chains_of_views_build(target):
    def shuffled(x, reshape, transpose):
        for shape in [(10, 3, 7), (2, 7, 15), (6, 5, 7)] * 8:
            x = transpose(reshape(x, shape), (2, 0, 1))
        return x

    x = normal(210)
    got = run_formula(lambda x: shuffled(x, ops.reshape, ops.transpose), target, x)
    np.testing.assert_array_equal(got, shuffled(x, np.reshape, np.transpose))


@each_target
@pytest.mark.parametrize("length", [2, 3, 6, 10, 15])
def test_short_rows_with_values_of_their_own(length, target):
    rng = np.random.default_rng(length)
    x, own, shared = (rng.integers(-99, 99, s).astype("f") for s in ((3, 48, length), (3, 48, 1), (length,)))
    got = run_formula(lambda x, own, shared: x * own + shared, target, x, own, shared)
    np.testing.assert_array_equal(got, x * own + shared)


@each_target
@pytest.mark.parametrize(("rows", "length"), [(2, 2), (3, 5), (7, 10), (21, 16), (43, 19)])
def test_short_rows_are_reduced_together(rows, length, target):
    x = np.random.default_rng(rows).integers(-99, 99, (rows, length)).astype("f")
    x[1, -1] = np.nan
    for reduction, expected in ((ops.ReduceSum, x.sum(1)), (ops.ReduceMax, x.max(1))):
        np.testing.assert_array_equal(run_formula(reduction((1,), False), target, x), expected)


@each_target
@pytest.mark.parametrize("step", [-2, -1, 2, 3])
def test_elements_a_few_apart(step, target):
    x = np.arange(193, dtype=np.float32)
    every = ops.Slice((0 if step > 0 else 192,), (step,), x[::step].shape)
    np.testing.assert_array_equal(run_formula(every, target, x), x[::step])


@each_target
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("width", [1, 3, 4, 7, 12])
def test_the_zeros_around_a_quotient_are_not_divided(target, size, width):
    def formula(a, b):
        return ops.pad(a * b, (width,), (0,)) + ops.pad(a / b, (0,), (width,))

    a, b = normal(2, size)
    expected = np.pad(a * b, (width, 0)) + np.pad(a / b, (0, width))
    np.testing.assert_allclose(run_formula(formula, target, a, b), expected, rtol=1e-6)
