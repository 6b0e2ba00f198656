"""Quantised and 16-bit weights stay narrow, and quantised layers stay in integers."""

from dataclasses import replace

import numpy as np
import pytest

from farm import ops
from farm.compiler import build
from farm.compiler.cpu import Lowered
from farm.ir import DType, Graph, document
from farm.runtime.bundle import tensor_bytes
from farm.workers.expanders import expand
from farm.workers.verify.verifier import verify
from tests.compiler.kernels import HOST
from tests.planner.graphs import natively, planned, tensor
from tests.planner.interpreter import interpret, linked

INT8, UINT8, FLOAT32 = DType.INT8, DType.UINT8, DType.FLOAT32
SAME = [ops.Window(3, before=1, after=1)] * 2


class Model:
    def __init__(self):
        self.values, self._rng = {}, np.random.default_rng(0)

    def weight(self, dtype, *shape, around=1.0):
        node = tensor(*shape, dtype=dtype)
        if dtype.is_float:
            self.values[node] = np.asarray(self._rng.uniform(0.5, 1.5, shape) * around).astype(dtype.numpy)
        else:
            self.values[node] = self._rng.integers(
                *ops.integer_range(dtype), shape, dtype.numpy, endpoint=True
            )
        return node

    def rounded(self, x):
        scale, zero = self.weight(FLOAT32, around=0.05), self.weight(UINT8)
        return ops.Dequantize(FLOAT32)(ops.Quantize()(x / scale, zero), zero, scale)

    def layer(self, x, count, groups=1):
        filters = self.weight(INT8, count, 3, 3, x.shape[-1] // groups)
        scale = self.weight(FLOAT32, count, 1, 1, 1, around=0.01 / filters.shape[-1] ** 0.5 / 3)
        y = ops.convolve(x, ops.Dequantize(FLOAT32)(filters, ops.like(0, filters), scale), SAME, groups)
        return self.rounded(y + self.weight(FLOAT32, count))

    def graph(self, x, y):
        return Graph((x,), (y,), tuple(self.values))

    def results(self, graph, given):
        """Ours, and NumPy's."""
        weights = list(self.values.values())
        [expected] = ops.evaluate(expand(graph), [given, *weights])
        return interpret(*linked(*planned(graph)), [given], weights, [], natively)[0], expected


def main_kernels(graph):
    plan, kernels = linked(*planned(graph))
    return [kernels[launch.kernel] for launch in plan.main.launches]


def residual_block():
    model, x = Model(), tensor(1, 12, 10, 3)
    stem = model.layer(model.rounded(x), 24)
    branch = model.layer(model.layer(stem, 24, groups=24), 24)
    return model, model.graph(x, model.rounded(branch + model.layer(stem, 24)))


def test_only_bytes_pass_between_quantised_layers():
    _, graph = residual_block()
    *inner, _ = kernels = [document.decode(kernel)[0] for kernel in main_kernels(graph)]
    assert {output.dtype for kernel in inner for output in kernel.outputs} == {INT8}
    products = [
        node.op for kernel in kernels for node in kernel.nodes if isinstance(node.op, ops.Contraction)
    ]
    assert products == [ops.ByteConv((3, 3), (1, 1), (1, 1))] * 3


@pytest.mark.parametrize("exact", [False, True])
def test_quantised_layers_land_on_the_steps_that_floats_do(exact):
    model, graph = residual_block()
    ours, expected = model.results(
        replace(graph, exact=exact), np.sin(np.arange(360, dtype="f")).reshape(1, 12, 10, 3)
    )
    assert len(np.unique(expected)) > 30
    assert np.mean(ours != expected) < 0.01  # a sum near a tie, and what it then disturbs


def test_quantised_kernels_verify_and_a_wrong_one_does_not():
    kernels = main_kernels(residual_block()[1])
    assert [verify(kernel, build(kernel, HOST), HOST) for kernel in kernels] == [None] * len(kernels)
    # Taking the weights for signed is wrong only where their top bit is set.
    kernel = next(kernel for kernel in kernels if b"Fields" in kernel)
    wrong = kernel.replace(b'"bits":8,"dtype":"uint8"', b'"bits":8,"dtype":"int8"')
    assert wrong != kernel and verify(kernel, build(wrong, HOST), HOST)


def in_blocks(model, bits):
    values = ops.Fields(1, bits, UINT8)(model.weight(UINT8, 320, 256 * bits // 8))
    return ops.Dequantize(FLOAT32, (1, 32))(values, ops.like(2, values), model.weight(FLOAT32, 320, 8))


NARROW = {
    "float16": lambda model: ops.cast(model.weight(DType.FLOAT16, 320, 256), FLOAT32),
    "bfloat16": lambda model: ops.cast(model.weight(DType.BFLOAT16, 320, 256), FLOAT32),
    "int8": lambda model: ops.Dequantize(FLOAT32)(
        model.weight(INT8, 320, 256), model.weight(INT8, 320, 1), model.weight(FLOAT32, 320, 1)
    ),
    "4 bits": lambda model: in_blocks(model, 4),
    "2 bits": lambda model: in_blocks(model, 2),
}


def scratch_elements(kernel):
    """Of the temporaries that pass between parallel loops. A group's private ones exist only in part."""
    groups = Lowered(kernel, HOST).groups
    written = (
        x for group in groups for stage in group.stages for x in stage.writes if x not in group.private
    )
    return sum(buffer.size for buffer in written if buffer.argument is None)


@pytest.mark.parametrize("use", ["one row", "many rows", "gather"])
@pytest.mark.parametrize("kind", NARROW)
def test_weights_stay_narrow_in_the_bundle_and_in_the_kernel(kind, use):
    model = Model()
    matrix = NARROW[kind](model)
    if use == "gather":
        x, given = tensor(5, dtype=DType.INT64), np.array([7, 319, 0, -1, 7])
        graph = model.graph(x, ops.Gather(0, ops.OutOfRange.ERROR)(matrix, x))
    else:
        x = tensor(1 if use == "one row" else 40, 256)
        given = np.cos(np.arange(x.type.size, dtype="f")).reshape(x.shape)
        graph = model.graph(x, ops.MatMul()(x, ops.swap_last_axes(matrix)))
    stored = sum(tensor_bytes(weight.tensor) for weight in planned(graph)[0].weights)
    assert stored == sum(array.nbytes for array in model.values.values())
    assert [scratch_elements(kernel) for kernel in main_kernels(graph)] == [0]
    ours, expected = model.results(graph, given)
    np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())
