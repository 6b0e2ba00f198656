"""Whole networks, and the two rewrites that they depend on."""

from dataclasses import replace

import numpy as np
import pytest

from farm import ops
from farm.formats import read
from farm.ir import Graph, topological_order
from farm.ops.simplify import simplify
from farm.planner import scales
from farm.planner.hoisting import constant_nodes, hoist_constants
from farm.planner.transposes import sink_transposes
from tests.planner.graphs import assert_same_values, tensor
from tests.vision import light


def count(graph, test):
    return sum(test(node.op) for node in graph.nodes)


def fold_scales(graph):
    return scales.fold_scales(graph, constant_nodes(graph))


def test_squeezenet_matches_onnx_runtime():
    assert light.error("squeezenet") <= light.TOLERANCE


def test_resnet_changes_layout_once_and_scales_nothing():
    graph = simplify(read(light.network("resnet50")[0], {}).graph)
    main, _ = hoist_constants(fold_scales(sink_transposes(graph)))
    images = [node for node in main.nodes if isinstance(node.op, ops.Transpose) and node.rank == 4]
    assert [node.inputs for node in images] == [main.inputs]
    assert count(main, lambda op: op == ops.Mul) == 0


@pytest.mark.parametrize("seed", range(40))
def test_transposes_cancel_across_any_chain(seed):
    rng = np.random.default_rng(seed)
    order = [(1, 2, 0), (2, 0, 1), (0, 2, 1), (2, 1, 0)][seed % 4]
    source = tensor(3, 4, 5)
    steps = [
        lambda x, _: ops.Tanh(x) + x,
        lambda x, axis: x * ops.cast(ops.positions(x, axis), x.dtype),
        lambda x, axis: ops.Concat(axis)(x, -x),
        lambda x, axis: ops.pad(x, (axis, 0, 1), (0, 2, 0), 0.5),
        lambda x, axis: ops.cut(x, {axis: (x.shape[axis] - 1, -1, x.shape[axis])}),
        lambda x, axis: x - ops.ReduceMax((axis,), True)(x),
        lambda x, axis: ops.Gather(axis, ops.OutOfRange.IGNORE)(x, ops.Iota(3)() * 2),
    ]
    x = ops.transpose(source, order)
    for _ in range(6):
        x = steps[rng.integers(len(steps))](x, int(rng.integers(3)))
    graph = Graph((source,), (ops.transpose(x, np.argsort(order).tolist()),))
    sunk = sink_transposes(graph)
    assert_same_values(graph, sunk)
    moved = [node for node in sunk.nodes if isinstance(node.op, ops.Transpose)]
    assert source not in topological_order(moved)


def test_a_transpose_that_meets_no_inverse_stays():
    x, y = tensor(3, 4), tensor(4, 3)
    graph = Graph((x, y), (ops.Exp(ops.transpose(x, (1, 0)) + y),))
    assert sink_transposes(graph) == graph


@pytest.mark.parametrize(
    ("shape", "folds"), [((5,), True), ((1, 1, 5), True), ((3, 1), False), ((3, 5), False)]
)
def test_only_a_scale_for_each_column_folds(shape, folds):
    x, weights, bias, scale = tensor(6, 4), tensor(4, 5), tensor(5), tensor(*shape)
    y = ops.reshape(ops.MatMul()(x, weights), (2, 3, 5)) + bias
    graph = Graph((x,), (scale * y,), (weights, bias, scale))
    assert_same_values(graph, fold_scales(graph))
    main, _ = hoist_constants(fold_scales(graph))
    assert count(main, lambda op: op == ops.Mul) == (not folds)
    # Folding into a product that is also needed unscaled would compute it twice.
    shared = replace(graph, outputs=(*graph.outputs, y))
    assert fold_scales(shared) == shared
