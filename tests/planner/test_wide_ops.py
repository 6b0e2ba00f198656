"""Ops with very many operands or results take few kernels, none of them too wide for a GPU."""

from functools import reduce

import numpy as np
import pytest

from farm import ops
from farm.ir import Graph, Symbol
from farm.planner.planning import plan_graph
from farm.runtime.cuda.abi import MAX_PARAMETERS
from tests.compiler.kernels import tensor
from tests.gpu.graphs import Emulated

ROWS = Symbol("rows")


def concat(count):
    inputs = tuple(tensor(ROWS, 3) for _ in range(count))
    return Graph(inputs, (ops.concatenate(1, *inputs),))


def split(count):
    x = tensor(ROWS, 3 * count)
    return Graph((x,), tuple(-ops.cut(x, {1: (3 * n, 1, 3)}) for n in range(count)))


def shuffle(count):
    pieces = split(count)
    return Graph(pieces.inputs, (ops.concatenate(1, *pieces.outputs[::-1]),))


def sum_of_concats(count):
    inputs = concat(count).inputs
    joined = (ops.concatenate(1, *inputs[n : n + 50]) for n in range(0, count, 50))
    return Graph(inputs, (reduce(ops.Add, joined),))


@pytest.mark.parametrize("make", [concat, split, shuffle, sum_of_concats])
def test_few_kernels_with_few_parameters(make):
    graph = make(1100)
    plan, scopes = plan_graph(graph, graph.symbols, one_scope=False)
    assert len(scopes) <= 8
    assert all(len(x.inputs + x.outputs + x.dims) + 2 <= MAX_PARAMETERS for x in plan.main.launches)


def test_a_wide_concat_on_a_gpu():
    pieces = np.arange(1025 * 6, dtype=np.float32).reshape(1025, 2, 3)
    np.testing.assert_array_equal(Emulated(concat(1025), one_scope=False)(*pieces)[0], np.hstack(pieces))


def test_a_wide_split_on_a_gpu():
    x = np.arange(2 * 210, dtype=np.float32).reshape(2, 210)
    np.testing.assert_array_equal(Emulated(split(70), one_scope=False)(x), np.hsplit(-x, 70))
