import pytest

from farm import ops
from farm.ir import Graph
from farm.planner.scopes import MAX_NODES
from farm.planner.split import split
from tests.planner.graphs import assert_runs_like_numpy, planned, tensor


def launches(graph):
    assert_runs_like_numpy(graph)
    return planned(graph)[0].main.launches


@pytest.mark.parametrize("in_place", [False, True])
def test_an_adam_step_is_one_launch(in_place):
    inputs = w, m, v, step, g, rate = *(tensor(40, 33) for _ in "wmv"), tensor(), tensor(40, 33), tensor()
    step, m, v = step + 1, 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    first, second = (1 - ops.Pow(ops.like(beta, step), step) for beta in (0.9, 0.999))
    w = w - rate * (m / first) / (ops.Sqrt(v / second) + 1e-8)
    [launch] = launches(Graph(inputs, (w, m, v, step), aliases=tuple((n, n) for n in range(4 * in_place))))
    assert len(launch.outputs) == 4
    assert (set(launch.outputs) <= set(launch.inputs)) == in_place


def test_a_layer_norm_gives_its_statistics_in_the_same_launch():
    inputs = x, scale, bias = tensor(24, 50), tensor(50), tensor(50)
    mean = ops.ReduceMean((1,), True)(x)
    spread = 1 / ops.Sqrt(ops.ReduceMean((1,), True)((x - mean) * (x - mean)) + 1e-5)
    assert len(launches(Graph(inputs, (ops.LayerNorm((1,), 1e-5)(x, scale, bias), mean, spread)))) == 1


def test_a_dense_layer_keeps_its_result_before_and_after_the_activation():
    x, w = tensor(20, 8), tensor(8, 32)
    before = ops.MatMul()(x, w) + 1
    [launch] = launches(Graph((x,), (before, ops.GeLU(False)(before)), (w,)))
    assert len(launch.outputs) == 2


def test_what_only_the_merged_scopes_read_is_not_stored():
    x = tensor(64)
    shared = ops.Exp(x)
    [launch] = launches(Graph((x,), (shared + 1, shared * 2)))
    assert len(launch.outputs) == 2


def test_siblings_stay_apart_when_a_matmul_must_run_between_them():
    x, w = tensor(8, 8), tensor(8, 8)
    first = ops.Exp(x)
    middle = ops.MatMul()(first, w)
    assert len(launches(Graph((x,), (first, ops.Softmax((1,))(middle) * x), (w,)))) == 3


def test_scopes_over_different_data_stay_apart():
    inputs = x, y, scale = tensor(64), tensor(64), tensor()
    assert len(launches(Graph(inputs, (x * scale, y * scale)))) == 2


def test_merged_scopes_are_bounded():
    x = tensor(8)
    scopes = split(Graph((x,), tuple(x + n for n in range(1000))))
    assert sum(len(scope.outputs) for scope in scopes) == 1000
    assert MAX_NODES // 2 < max(len(scope.body.nodes) for scope in scopes) <= MAX_NODES
