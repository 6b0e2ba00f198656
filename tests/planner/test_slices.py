import math
from dataclasses import replace

import numpy as np
import pytest

from farm import ops
from farm.ir import DType, Graph, Symbol
from farm.ops.simplify import simplify
from farm.planner.slices import narrow
from farm.workers.expanders import expand
from farm.workers.verify.tolerance import compare
from tests.planner.test_planner import encoder, tensor
from tests.random_graphs import random_graph, static_primitives


def token(graph, index):
    picked = ops.Gather(1, ops.OutOfRange.ERROR)(graph.outputs[0], ops.constant(index, DType.INT64))
    return replace(graph, outputs=(picked,))


def rows_multiplied(graph):
    return {node.name: node.shape[-2] for node in graph.nodes if isinstance(node.op, ops.MatMul)}


@pytest.mark.parametrize("length", [9, Symbol("length", 1, 512)])
@pytest.mark.parametrize("index", [0, -1])
def test_one_token_of_an_encoder_needs_only_the_others_keys_and_values(length, index):
    graph = token(encoder(1, length), index)
    narrowed = narrow(simplify(graph))
    ones = dict.fromkeys(["q", "scores", "mix", "out", "up", "down"], 1)
    assert rows_multiplied(narrowed) == {"k": length, "v": length} | ones

    graph, narrowed = (expand(g.substitute(dict.fromkeys(g.symbols, 9))) for g in (graph, narrowed))
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(x.shape, np.float32) / 4 for x in graph.parameters]
    np.testing.assert_allclose(ops.evaluate(narrowed, arrays), ops.evaluate(graph, arrays), atol=1e-5)


def test_what_is_also_read_whole_or_elsewhere_is_computed_once():
    x = tensor(8, 4)
    y = ops.MatMul()(x, tensor(4, 4), name="product")
    first, second = (ops.Slice((start, 0), (1, 1), (2, 4))(y) for start in (0, 2))
    for outputs in [(first, y), (first, second), (first, ops.Softmax((0,))(y))]:
        graph = Graph(y.inputs, outputs)
        assert narrow(graph) is graph


def test_a_slice_does_not_rise_to_where_its_start_is_unknown():
    x = tensor(8)
    graph = Graph((x,), (ops.Slice((Symbol("found", 0, 3),), (1,), (2,))(ops.Exp(x)),))
    assert narrow(graph) is graph


def test_random_slices_keep_their_values():
    changed = 0
    for seed in range(200):
        graph, arrays = random_graph(seed)
        graph, random = static_primitives(graph, arrays), np.random.default_rng(seed)
        y = graph.outputs[-1]
        if math.prod(y.shape) < 2:
            continue
        shape = [int(random.choice([dim, random.integers(1, dim + 1), 1])) for dim in y.shape]
        starts = [int(random.integers(dim - length + 1)) for dim, length in zip(y.shape, shape, strict=True)]
        part = ops.Slice(tuple(starts), (1,) * y.rank, tuple(shape))(y)
        graph = simplify(replace(graph, outputs=(part,), aliases=()))
        narrowed = narrow(graph)
        narrowed.verify()
        assert compare(graph, arrays, ops.evaluate(narrowed, arrays)) is None, seed
        changed += narrowed is not graph
    assert changed > 20
