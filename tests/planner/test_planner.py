import pytest

from farm import ops
from farm.errors import FarmError
from farm.ir import Graph, Symbol, document
from farm.planner.planning import plan_graph
from farm.planner.scopes import MAX_NODES, Boundary
from farm.planner.split import split
from farm.runtime.plan import Buffer, Space
from farm.workers.verify.tolerance import compare
from tests.planner.graphs import planned, tensor
from tests.planner.interpreter import interpret, linked
from tests.random_graphs import random_graph, static_primitives, symbol_values


@pytest.mark.parametrize("seed", range(150))
def test_plans_give_the_reference(seed):
    graph, arrays = random_graph(seed, symbolic=seed % 2, weights=True, aliases=seed % 4 < 2)
    decoded, symbols = document.decode(document.encode(graph, labels=True))
    plan, kernels = linked(*plan_graph(decoded, symbols, one_scope=seed % 5 == 0, fuse=seed % 3 > 0))
    values, count = symbol_values(graph, arrays), len(graph.inputs)
    results = interpret(plan, kernels, arrays[:count], arrays[count:], [values[s] for s in symbols])
    assert compare(static_primitives(graph, arrays), arrays, results) is None


def encoder(layers, length):
    weights = []

    def weight(*shape):
        weights.append(tensor(*shape))
        return weights[-1]

    def dense(x, width, name):
        return ops.MatMul()(x, weight(x.shape[-1], width), name=name) + weight(width)

    def heads(x, name, order):
        return ops.transpose(ops.reshape(dense(x, 32, name), (1, length, 4, 8)), order)

    def norm(x):
        return ops.LayerNorm((2,), 1e-5)(x, weight(32), weight(32), name="norm")

    x = source = tensor(1, length, 32)
    for _ in range(layers):
        scores = ops.MatMul()(heads(x, "q", (0, 2, 1, 3)), heads(x, "k", (0, 2, 3, 1)), name="scores")
        mixed = ops.MatMul()(ops.Softmax((3,))(scores * 0.3), heads(x, "v", (0, 2, 1, 3)), name="mix")
        x = norm(dense(ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), x.shape), 32, "out") + x)
        x = norm(dense(ops.GeLU(False)(dense(x, 72, "up")), 32, "down") + x)
    return Graph((source,), (x,), tuple(weights))


@pytest.mark.parametrize("length", [37, Symbol("length", 1, 512)])
def test_an_encoder_splits_into_the_same_scopes_in_each_layer(length):
    plan, _ = planned(encoder(3, length))
    layer = ["q", "k", "v", "scores mix", "out", "norm", "up", "down", "norm"]
    assert [" ".join(launch.nodes) for launch in plan.main.instructions] == layer * 3
    assert len({launch.kernel for launch in plan.main.instructions}) == 6
    assert len(plan.main.arena) == 5
    packed = {w.tensor.shape for w in plan.weights if w.origin.space is Space.OUTPUT}
    assert packed == {(2, 32, 16), (5, 32, 16), (2, 72, 16)}
    assert len(plan.init.instructions) == 18


def test_each_boundary_has_its_reason():
    x, w = tensor(4, 4), tensor(4, 4)
    operand = ops.Exp(w)
    shared = ops.Tanh(x)
    first, second = ops.MatMul()(operand, w), ops.MatMul()(x, w)
    end = first + second + shared
    output = ops.Softmax((1,))(end) * shared
    assert {scope.outputs[-1]: scope.reason for scope in split(Graph((x, w), (output,)))} == {
        operand: Boundary.DENSE_OPERAND,
        shared: Boundary.SHARED,
        first: Boundary.SECOND_DENSE,
        end: Boundary.EPILOGUE_REDUCED,
        output: Boundary.OUTPUT,
    }


def test_only_work_on_weights_goes_to_init():
    x, w, kept, unused = tensor(9, 4), tensor(4), tensor(4), tensor(4)
    result = ops.Concat(0)(x, ops.broadcast(ops.Exp(w, name="exp"), (1000, 4))) + kept
    plan, _ = planned(Graph((x,), (result,), (w, unused, kept)))
    assert [launch.nodes for launch in plan.init.instructions] == [("exp",)]
    assert {(w.tensor.shape, w.origin) for w in plan.weights} == {
        ((4,), Buffer(Space.OUTPUT, 0)),
        ((4,), Buffer(Space.WEIGHT, 2)),
    }


def test_a_reshape_is_free_and_a_repeated_output_is_copied():
    x = tensor(2, 3)
    y = ops.Exp(x)
    plan, _ = planned(Graph((x,), (ops.reshape(y, (6,)), ops.Neg(y))))
    assert (len(plan.main.instructions), plan.main.arena) == (1, ())
    plan, _ = planned(Graph((x,), (y, y, x)))
    assert [launch.outputs[0].index for launch in plan.main.instructions] == [0, 1, 2]


@pytest.mark.parametrize("step", [ops.Tanh, ops.Slice((2,), (-1,), (3,))], ids=str)
def test_a_deep_chain_has_bounded_scopes_and_two_slots(step):
    y = x = tensor(3)
    for _ in range(5000):
        y = step(y)
    plan, scopes = planned(Graph((x,), (y,)))
    assert plan.main.arena == (12, 12)
    assert len(scopes) <= 2
    assert all(len(document.decode(scope)[0].nodes) <= MAX_NODES for scope in scopes.values())


def test_a_symbol_must_be_a_whole_dimension():
    x = tensor(Symbol("half") * 2 + 1)
    with pytest.raises(FarmError, match='"half" as a whole dimension'):
        planned(Graph((x,), (-x,)))


def test_a_broadcast_weight_is_not_stored_at_full_size():
    x, weight = tensor(2048, 2048), tensor(2048)
    spread = ops.transpose(ops.broadcast(weight, x.shape), (1, 0)) * 2
    plan, _ = planned(Graph((x,), (x + spread,), (weight,)))
    assert [stored.tensor.shape for stored in plan.weights] == [(2048,)]
