"""Small graphs by hand, and running their plans against NumPy."""

import numpy as np

from farm import ops
from farm.compiler import build
from farm.ir import DType, TensorType, parameter
from farm.planner.planning import plan_graph
from farm.runtime.call import call_kernel
from farm.runtime.targets import target_named
from farm.workers.expanders import expand
from tests.planner.interpreter import interpret, linked


def tensor(*shape, dtype=DType.FLOAT32):
    return parameter(TensorType(dtype, shape))


def planned(graph):
    return plan_graph(graph, graph.symbols, one_scope=False)


def natively(kernel, inputs, outputs, dims):
    host = target_named("host")
    call_kernel(build(kernel, host), host, inputs, outputs, dims)


def assert_runs_like_numpy(graph, tolerance=1e-5):
    """For a graph of fixed shapes. Its plan runs on compiled kernels."""
    rng, count = np.random.default_rng(0), len(graph.inputs)
    arrays = [rng.uniform(0.5, 1.5, x.shape).astype(x.dtype.numpy) for x in graph.parameters]
    results = interpret(*linked(*planned(graph)), arrays[:count], arrays[count:], [], natively)
    for result, expected in zip(results, ops.evaluate(expand(graph), arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


def assert_same_values(graph, rewritten):
    rewritten.verify()
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(x.shape).astype(x.dtype.numpy) for x in graph.parameters]
    for a, b in zip(*(ops.evaluate(expand(each), arrays) for each in (graph, rewritten)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True)
