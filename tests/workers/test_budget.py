"""Verifying a kernel that is too large for the reference."""

import numpy as np
import pytest

import farm
from farm import ops
from farm.compiler import build
from farm.errors import Unverifiable
from farm.ir import DType, Graph, TensorType, document, parameter
from farm.runtime.targets import target_named
from farm.workers.verify import budget
from farm.workers.verify.verifier import verify
from tests.formats.evaluation import model
from tests.random_graphs import random_graph, static_primitives

HOST = target_named("host")


def pooling(size, window, fold=ops.ReduceMax):
    x = parameter(TensorType(DType.FLOAT32, (size, size)))
    windows = ops.Windows(2, window, 1, 1)(ops.Windows(0, window, 1, 1)(x))
    return document.encode(Graph((x,), (fold((1, 3), False)(windows),)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(40))
def test_an_excerpt_is_that_part_of_the_whole(seed):
    graph, arrays = random_graph(seed)
    graph, place = static_primitives(graph, arrays), np.random.default_rng(seed).random()
    boxes = [tuple(budget._stretch(size, 2, place) for size in x.shape) for x in graph.outputs]
    found, whole = (ops.evaluate(x, arrays) for x in (budget._excerpt(graph, boxes), graph))
    for part, x, box in zip(found, whole, boxes, strict=True):
        expected = np.asarray(x[tuple(slice(r.start, r.stop) for r in box)], np.float64)
        np.testing.assert_allclose(part.astype(np.float64), expected, 1e-2, 1e-2, strict=True)


def test_a_large_kernel_is_compared_in_parts(monkeypatch):
    monkeypatch.setattr(budget, "MAX_ELEMENTS", 1 << 20)
    kernel = pooling(200, 20)
    assert verify(kernel, build(kernel, HOST), HOST) is None
    fault = verify(kernel, build(pooling(200, 20, ops.ReduceMin), HOST), HOST)
    assert fault.startswith("from [0, 0] on, output 0: 256 of 256 elements differ")


def test_a_kernel_that_would_run_for_minutes_is_left_unverified():
    with pytest.raises(Unverifiable, match="too large to run"):
        verify(pooling(2000, 1000), b"", HOST)
    text = "(float[1,1,2000,2000] x) => (float[] y) { y = MaxPool<kernel_shape=[1000,1000]>(x) }"
    assert farm.compile(model(text), verify=True).outputs["y"].shape == (1, 1, 1001, 1001)
