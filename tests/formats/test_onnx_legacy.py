"""Opsets before 7, and the batched Scan of opset 8."""

import numpy as np
import pytest

import farm
from farm.formats import read
from tests.formats.evaluation import model, random_inputs, run, run_onnx_runtime

CASES = [
    (6, "y = Add<broadcast=1, axis=1>(x, c)", lambda x, c: x + c[:, None, None]),
    (1, "y = Less<broadcast=1, axis=2>(x, c)", lambda x, c: x < c[:, None]),
    (1, "y = Mul<broadcast=1, consumed_inputs=[0, 0]>(x, c)", lambda x, c: x * c),
    (6, "y = PRelu(x, c)", lambda x, c: np.where(x < 0, x * c[:, None, None], x)),
    (6, "y = Dropout<is_test=1>(x)", lambda x, c: x),
    (4, "y = Reshape<shape=[0, -1]>(x)", lambda x, c: x.reshape(2, 27)),
    (1, "y = Concat(x, x)", lambda x, c: np.concatenate([x, x], 1)),
    (1, 'y = Cast<to="INT32">(x)', lambda x, c: x.astype(np.int32)),
    (1, "y = Pad<paddings=[1, 2]>(c)", lambda x, c: np.pad(c, (1, 2))),
    (1, "y = Elu(x)", lambda x, c: np.where(x < 0, np.expm1(x), x)),
    (1, "y = GlobalLpPool<p=1.0>(x)", lambda x, c: abs(x).sum((2, 3), keepdims=True)),
    (1, "y = Upsample<height_scale=2.0, width_scale=3.0>(x)", lambda x, c: x.repeat(2, 2).repeat(3, 3)),
    (1, "n = Constant<value=float {2}>() y = Tile(x, n, n)", lambda x, c: np.tile(x, (1, 1, 2, 1))),
]


@pytest.mark.parametrize(("opset", "nodes", "formula"), CASES, ids=[x[1] for x in CASES])
def test_old_ops_keep_their_meaning_at_dynamic_sizes(opset, nodes, formula):
    proto = model(f"(float[n,3,3,3] x, float[3] c) => (float[] y) {{ {nodes} }}", opset)
    inputs = random_inputs(proto, n=2)
    np.testing.assert_allclose(run(read(proto, {}), inputs)["y"], formula(**inputs), 1e-5, 1e-6, strict=True)


def test_the_batched_scan_scans_each_item():
    proto = model(
        """(float[b,2] start, float[b,t,2] x) => (float[b,2] y, float[b,t,2] z) {
            y, z = Scan<num_scan_inputs=1, directions=[1], body = step (float[2] s, float[2] v)
                => (float[2] next, float[2] row) { next = Add(s, v) row = Neg(next) }>("", start, x) }""",
        8,
    )
    inputs = random_inputs(proto, b=3, t=4)
    np.testing.assert_equal(farm.compile(proto).run(inputs), run_onnx_runtime(proto, inputs))
