"""Convolution and attention are planned as what they are, however a graph spells them."""

import itertools
import math
import random

import pytest

from farm import ops
from farm.ir import Graph, Symbol, document
from farm.ir.dims import substitute
from farm.ops.simplify import simplify
from farm.planner.patches import state_convolutions
from farm.planner.rewrites import rewrite
from tests.planner.graphs import assert_runs_like_numpy, assert_same_values, planned, tensor
from tests.planner.interpreter import linked

SAME = [ops.Window(3, before=1, after=1)] * 2


def padded(x):
    return ops.pad(x, (0, 1, 1, 0), (0, 1, 1, 0))


def by_windows(x, filters, order):
    """`order` permutes (down, across, channel) in the sum."""
    slid = ops.Windows(1, 3, 1, 1)(ops.Windows(2, 3, 1, 1)(padded(x)))
    patches = ops.transpose(slid, (0, 1, 3, *((2, 4, 5)[n] for n in order)))
    matrix = ops.reshape(ops.transpose(filters, (*(n + 1 for n in order), 0)), (9 * 64, 64))
    return ops.MatMul()(ops.reshape(patches, (*x.shape[:3], 9 * 64)), matrix)


def by_slices(x, filters):
    image, (_, height, width, _) = padded(x), x.shape
    shifts = itertools.product(range(3), repeat=2)
    patches = ops.Concat(3)(*(ops.cut(image, {1: (i, 1, height), 2: (j, 1, width)}) for i, j in shifts))
    return ops.MatMul()(patches, ops.transpose(ops.reshape(filters, (64, 9 * 64)), (1, 0)))


def by_columns(x, filters):
    batch, height, width, _ = x.shape
    columns = ops.transpose(ops.slide(x, 1, SAME), (0, 2, 4, 5, 1, 3))
    y = ops.MatMul()(
        ops.reshape(filters, (64, 9 * 64)), ops.reshape(columns, (batch, 9 * 64, height * width))
    )
    return ops.reshape(ops.swap_last_axes(y), x.shape)


def as_release_0_1_did(x, filters):
    return ops.convolve_by_patches(ops.Conv((1, 1), (1, 1), 1), padded(x), filters)


SPELLINGS = {
    **{f"windows {o}": lambda x, w, o=o: by_windows(x, w, o) for o in itertools.permutations(range(3))},
    "slices": by_slices,
    "columns": by_columns,
    "0.1": as_release_0_1_did,
}


def main_kernels(graph):
    plan, _ = linked(*planned(graph))
    return [launch.kernel for launch in plan.main.launches], plan.weights, plan.main.arena


@pytest.mark.parametrize(
    "size", [(2, 20, 24), (1, 20, 24), (Symbol("n", 1), Symbol("h", 2), Symbol("w", 2))], ids=str
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_convolution_gets_one_plan_however_its_patches_are_spelt(spelling, size):
    x, filters = tensor(*size, 64), tensor(64, 3, 3, 64)
    stated, spelt = (
        Graph((x,), (ops.Relu()(y),), (filters,))
        for y in (ops.convolve(x, filters, SAME), SPELLINGS[spelling](x, filters))
    )
    assert any(isinstance(node.op, ops.Winograd) for node in rewrite(simplify(stated))[0].nodes)
    assert main_kernels(spelt) == main_kernels(stated)
    if size[0] == 2:
        assert_runs_like_numpy(spelt, 1e-4)


def test_padding_channels_first_is_the_convolutions_own():
    x, filters = tensor(1, 64, 20, 24), tensor(64, 3, 3, 64)
    before = ops.convolve(
        ops.channels_last(ops.pad(x, (0, 0, 1, 1), (0, 0, 1, 1))), filters, [ops.Window(3)] * 2
    )
    own = ops.convolve(ops.channels_last(x), filters, SAME)
    assert main_kernels(Graph((x,), (before,), (filters,))) == main_kernels(Graph((x,), (own,), (filters,)))


@pytest.mark.parametrize("seed", range(60))
def test_restating_any_product_with_windows_keeps_its_values(seed):
    rng = random.Random(seed)
    view = x = tensor(*(rng.choice((1, 2, 6, 7, 9)) for _ in range(rng.randint(1, 3))), 9)
    for _ in range(rng.randint(1, 4)):
        axis = rng.randrange(view.rank)
        size = view.shape[axis]
        if size > 4 and rng.random() < 0.7:
            view = ops.Windows(axis, rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 2))(view)
        elif size > 4:
            pieces = (
                ops.cut(view, {axis: (start, 1, size - 3)})
                for start in rng.choice(([0, 1, 2], [1, 3], [2, 0]))
            )
            view = ops.Concat(rng.randrange(view.rank))(*pieces)
        else:
            view = ops.cut(view, {axis: (size // 2, 1, size - size // 2)})
    view = ops.transpose(view, rng.sample(range(view.rank), view.rank))
    depth = math.prod(view.shape[rng.randrange(1, view.rank) :])
    matrix = tensor(depth, 3)
    graph = Graph(
        (x,), (ops.MatMul()(ops.reshape(view, (view.type.size // depth, depth)), matrix),), (matrix,)
    )
    assert_same_values(graph, state_convolutions(graph))


def written_out(scaled, bias):
    inputs = q, k, v, mask = tensor(2, 3, 9, 8), tensor(2, 3, 8, 11), tensor(2, 3, 11, 5), tensor(2, 1, 1, 11)
    weights = ops.Softmax((3,))(bias(scaled(ops.MatMul()(q, k, name="scores")), mask), name="softmax")
    return Graph(inputs, (ops.MatMul()(weights, v, name="mix"),)), weights


@pytest.mark.parametrize("scaled", [lambda s: s, lambda s: s / 3, lambda s: 0.25 * s])
@pytest.mark.parametrize("bias", [lambda s, _: s, lambda s, mask: s + mask, lambda s, mask: mask + s])
def test_written_out_attention_is_one_op_that_keeps_its_names(scaled, bias):
    graph, _ = written_out(scaled, bias)
    plan, scopes = planned(graph)
    [launch] = plan.main.launches
    assert launch.nodes == ("scores", "softmax", "mix")
    nodes = document.decode(scopes[launch.kernel])[0].nodes
    assert [x.op.name for x in nodes if x.inputs] == ["Transpose", "Attention"]
    assert_runs_like_numpy(graph)


def test_attention_whose_weights_are_an_output_stays_written_out():
    graph, weights = written_out(lambda s: s / 3, lambda s, mask: s + mask)
    graph = Graph(graph.inputs, (*graph.outputs, weights))
    assert not any(isinstance(node.op, ops.Attention) for node in rewrite(graph)[0].nodes)
    assert_runs_like_numpy(graph)


def test_a_sum_over_no_windows_is_zero():
    inputs = x, w = tensor(2), tensor(3, 0)
    assert_runs_like_numpy(Graph(inputs, (ops.MatMul()(w, ops.Windows(0, 3, 1, 1)(x)),)))


def test_patches_that_may_have_no_rows_need_no_negative_size():
    n = Symbol("n")
    inputs = x, w = tensor(n, 4), tensor(8, 3)
    patches = ops.Concat(1)(*(ops.cut(x, {0: (start, 3, n // 3)}) for start in (0, 1)))
    stated = state_convolutions(Graph(inputs, (ops.MatMul()(patches, w),)))
    assert all(substitute(dim, {n: 0}) >= 0 for node in stated.nodes for dim in node.shape)
