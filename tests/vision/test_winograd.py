"""Winograd's method, against the plain sum in float64 and against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

import farm
from farm import ops
from farm.compiler import build
from farm.errors import FarmError
from farm.formats import read
from farm.ir import Graph, document
from farm.ops.simplify import simplify
from farm.planner.planning import plan_graph
from farm.planner.rewrites import rewrite
from farm.runtime.targets import target_named
from farm.workers.verify.verifier import verify
from tests.compiler.kernels import each_target, run_formula, tensor
from tests.formats.evaluation import model, random_inputs


@each_target
@pytest.mark.parametrize("seed", range(4))
def test_tiles_give_the_plain_sums(seed, target):
    rng = np.random.default_rng(seed)
    batch, height, width, channels, count = rng.integers((1, 3, 3, 1, 1), (3, 15, 15, 40, 40)).tolist()
    x = rng.standard_normal((batch, height, width, channels), np.float32)
    filters = rng.standard_normal((3, 3, channels, count), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (1, 2))
    expected = np.einsum("nhwcij,ijck->nhwk", windows, filters)
    got = run_formula(lambda *both: by_tiles(*both, ops.TILES[seed % 2]), target, x, filters)
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-6 * abs(expected).max())


def by_tiles(x, filters, tile):
    transformed = ops.transform_filters(ops.transpose(filters, (3, 0, 1, 2)), tile)
    return ops.convolve_by_tiles(ops.Winograd(tile, (0,) * 4, (0,) * 4), x, transformed)


def convolution(attributes, filters):
    nodes = f"p = Conv<{attributes}>(x, w) y = Relu(p)"
    proto = model(f"(float[n,{filters[1]},h,k] x) => (float[] y) {{{nodes}}}", 19)
    weights = np.random.default_rng(0).normal(0, 0.05, filters).astype("f")
    proto.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return proto


@pytest.mark.parametrize(
    ("attributes", "filters", "side", "expected"),
    [
        ("pads=[1,1,1,1]", (64, 64, 3, 3), 56, True),
        ("pads=[1,1,1,1]", (64, 3, 3, 3), 56, False),
        ("pads=[1,1,1,1]", (256, 256, 3, 3), 2, False),
        ("strides=[1,2]", (64, 64, 3, 3), 56, False),
        ("dilations=[2,1]", (64, 64, 3, 3), 56, False),
        ("pads=[0,0,0,0]", (64, 64, 3, 5), 56, False),
    ],
)
def test_it_is_used_only_where_it_applies_and_pays(attributes, filters, side, expected):
    graph = read(convolution(attributes, filters), {"n": 1, "h": side, "k": side}).graph
    rewritten, _ = rewrite(simplify(graph))
    assert any(isinstance(node.op, ops.Winograd) for node in rewritten.nodes) == expected


def test_one_build_matches_onnx_runtime_at_every_size():
    proto = convolution("pads=[1,0,2,1]", (72, 64, 3, 3))
    assert any(isinstance(x.op, ops.Winograd) for x in rewrite(read(proto, {}).graph)[0].nodes)
    program, session = farm.compile(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    for n, h, k in [(1, 1, 2), (2, 9, 14), (1, 31, 5)]:
        inputs = random_inputs(proto, n=n, h=h, k=k)
        np.testing.assert_allclose(program.run(inputs)["y"], session.run(None, inputs)[0], atol=2e-5)


def test_a_tiled_convolution_verifies():
    inputs = tensor(1, 9, 10, 24), tensor(3, 3, 24, 20)
    host = target_named("host")
    kernel = document.encode(Graph(inputs, (by_tiles(*inputs, 4),)))
    assert verify(kernel, build(kernel, host), host) is None


@pytest.mark.parametrize("matrix", [(), ((1.0,),), ((1.0, 1.0), (0.0, 0.0)), ((1.0, 1.0),) * 9])
def test_a_matrix_that_does_not_fit_is_refused(matrix):
    with pytest.raises(FarmError):
        ops.Transform((0, 1), matrix)(tensor(2, 2))


def test_each_convolution_of_a_chain_is_the_same_kernel():
    nodes = " ".join(f"c{n} = Conv<pads=[1,1,1,1]>(r{n}, w{n}) r{n + 1} = Relu(c{n})" for n in range(6))
    proto = model(f"(float[1,64,28,28] r0) => (float[] r6) {{{nodes}}}", 19)
    weights = np.ones((64, 64, 3, 3), "f")
    proto.graph.initializer.extend(numpy_helper.from_array(weights + n, f"w{n}") for n in range(6))
    plan, _ = plan_graph(read(proto, {}).graph, (), one_scope=False)
    launched = [launch.kernel for launch in plan.main.launches]
    assert max(map(launched.count, launched)) >= 4
