"""Every op's rule for its axes, checked against what the op computes."""

import random

import numpy as np
import pytest

from farm import ops
from farm.ir import Graph, parameter
from farm.planner.slices import narrow
from farm.planner.transposes import sink_transposes
from farm.workers.expanders import expand
from tests.random_graphs import random_graph


def assert_same(graph, rewritten, arrays):
    for a, b in zip(*(ops.evaluate(expand(each), arrays) for each in (graph, rewritten)), strict=True):
        np.testing.assert_allclose(
            a.astype(float), b.astype(float), rtol=1e-2 if a.itemsize == 2 else 1e-4, atol=1e-4
        )


@pytest.mark.parametrize("seed", range(120))
def test_slices_and_transposes_pass_through_an_op_as_its_rule_says(seed):
    rng, (whole, arrays) = random.Random(seed), random_graph(seed)
    for node in (node for node in whole.nodes if node.alignment and node.rank and node.type.size):
        values = ops.evaluate(expand(Graph(whole.parameters, node.inputs)), arrays)
        inputs = tuple(parameter(x.type) for x in node.inputs)
        for axis, size in enumerate(node.shape):
            graph = Graph(inputs, (ops.cut(node.op(*inputs), {axis: (size // 2, 1, max(size // 3, 1))}),))
            assert_same(graph, narrow(graph), values)

        order = rng.sample(range(node.rank), node.rank)
        inverse = [order.index(axis) for axis in range(node.rank)]
        moved = [x.transpose(order) if x.ndim == node.rank else x for x in values]
        inputs = tuple(parameter(x.type.with_shape(y.shape)) for x, y in zip(inputs, moved, strict=True))
        operands = (ops.transpose(x, inverse) if x.rank == node.rank else x for x in inputs)
        graph = Graph(inputs, (ops.transpose(node.op(*operands), order),))
        assert_same(graph, sink_transposes(graph), moved)
