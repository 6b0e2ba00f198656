"""Building and calling one kernel, with no scheduler or database in between."""

import pytest

from farm.compiler import build
from farm.ir import DType, Graph, TensorType, document, parameter
from farm.runtime.targets import runnable_targets
from farm.workers.expanders import expand
from tests.compiler.fences import call_fenced
from tests.random_graphs import symbol_values

HOST = runnable_targets()[0]
each_target = pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.name)


def tensor(*shape, dtype="float32"):
    return parameter(TensorType(DType(dtype), shape))


def compiled(graph, target, call=call_fenced):
    """The graph as a function from its parameters' arrays to its outputs'."""
    graph = expand(graph)
    artifact = build(document.encode(graph), target)

    def run(*arrays):
        sizes = symbol_values(graph, arrays)
        outputs = [(x.shape, x.dtype.numpy) for x in graph.substitute(sizes).outputs]
        return call(artifact, target, arrays, outputs, graph.aliases, [sizes[x] for x in graph.symbols])

    return run


def run_formula(formula, target, *arrays):
    inputs = tuple(tensor(*array.shape, dtype=array.dtype.name) for array in arrays)
    return compiled(Graph(inputs, (formula(*inputs),)), target)(*arrays)[0]
