"""The online softmax in the emulator, against attention written out in float64."""

import numpy as np
import pytest

from farm import ops
from farm.compiler.gpu import Scheduled
from farm.compiler.gpu.schedule import Swept
from farm.ir import Graph
from tests.compiler.kernels import tensor
from tests.compiler.test_attention import case, written_out
from tests.gpu.graphs import GPUS, Emulated
from tests.gpu.test_schedules import assert_assembles, data


def sweeps(emulated):
    schedules = (x for kernel in emulated.kernels for x in Scheduled(kernel, GPUS[-1]).schedules)
    return [x for x in schedules if isinstance(x, Swept)]


@pytest.mark.parametrize(("seed", "dynamic"), [(1, False), (5, False), (1, True)])
def test_both_forms_equal_the_formula(seed, dynamic):
    graph, lengths, draw = case(seed, dynamic)
    emulated = Emulated(graph)
    for s, t in lengths:
        arrays, expected = draw(s, t)
        np.testing.assert_allclose(emulated(*arrays)[0], expected, rtol=0, atol=5e-6)
    assert_assembles(emulated, GPUS[-1])


@pytest.mark.parametrize(("size", "is_shared"), [(16, True), (6000, False)])
def test_temporaries_too_large_for_shared_memory_are_global(size, is_shared):
    op, shapes = ops.Attention(0.001), [(1, 2, 4, size), *[(1, 2, 80, size)] * 2]
    inputs = tuple(tensor(*shape) for shape in shapes)
    emulated = Emulated(Graph(inputs, (ops.attend(op, *inputs),)))
    assert [x.is_shared for x in sweeps(emulated)] == [is_shared]
    arrays = [data(shape, seed=n) for n, shape in enumerate(shapes)]
    expected = written_out(op, *arrays, 0, 0, 80, -np.inf)
    np.testing.assert_allclose(emulated(*arrays)[0], expected, rtol=0, atol=5e-6)
    assert_assembles(emulated, GPUS[-1])
