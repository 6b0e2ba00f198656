"""NonMaxSuppression, Unique and RoiAlign, compiled and verified, against ONNX Runtime and NumPy."""

import numpy as np
import pytest

import farm
from farm.formats import read
from tests.formats.evaluation import assert_matches_onnx_runtime, model, run, run_onnx_runtime

F = np.float32


def assert_same(program, proto, inputs, tolerance=0):
    found = program.run(inputs)
    for name, expected in run_onnx_runtime(proto, inputs).items():
        np.testing.assert_allclose(found[name], expected, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    "node",
    ["(b, s)", "(b, s, most)", "<center_point_box=1>(b, s, most, overlap)", "(b, s, most, overlap, least)"],
)
def test_non_max_suppression(node):
    inputs = "float[n,m,4] b, float[n,c,m] s, int64[1] most, float[1] overlap, float[1] least"
    proto = model(f"({inputs}) => (int64[] y) {{ y = NonMaxSuppression{node} }}")
    program, rng = farm.compile(proto, verify=True), np.random.default_rng(0)
    for n, c, m in ((1, 1, 0), (1, 0, 3), (0, 2, 3), (1, 1, 1), (2, 3, 17), (1, 2, 400)):
        # Small whole numbers give equal scores, empty boxes, and overlaps that equal the threshold.
        boxes, scores = F(rng.integers(-1, 12, (n, m, 4))), F(rng.integers(-20, 20, (n, c, m)))
        for most, overlap, least in (
            (2**63 - 1, 0.5, -99),
            (3, 0, 0),
            (50, 0.25, 17),
            (0, 1, 0),
            (9, 0.5, 99),
        ):
            limits = {"most": np.array([most]), "overlap": F([overlap]), "least": F([least])}
            assert_same(program, proto, {"b": boxes, "s": scores, **limits})


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "axis=0", "axis=-2, sorted=0"])
def test_unique(attributes):
    outputs = "float[] y, int64[] first, int64[] inverse, int64[] counts"
    proto = model(
        f"(float[n,m,2] x) => ({outputs}) {{ y, first, inverse, counts = Unique<{attributes}>(x) }}"
    )
    program, rng = farm.compile(proto, verify=True), np.random.default_rng(0)
    for shape in ((1, 1, 2), (90, 2, 2), (2, 90, 2)):
        inputs = {"x": F(rng.integers(-1, 2, shape))}
        assert_same(program, proto, inputs)
        assert_matches_onnx_runtime(read(proto, dict(zip("nm", shape, strict=False))), proto, inputs)
    for shape in ((0, 3, 2), (3, 0, 2)):
        axis = 0 if "axis=0" in attributes else 1 if "axis" in attributes else None
        expected = np.unique(np.zeros(shape, F), True, True, True, axis)
        for found, wanted in zip(program.run({"x": np.zeros(shape, F)}).values(), expected, strict=True):
            np.testing.assert_array_equal(found.ravel(), wanted.ravel())


def test_unique_takes_nans_as_one_value():
    proto = model("(float[6] x) => (float[] y, int64[] counts) { y, a, b, counts = Unique(x) }")
    found = run(read(proto, {}), {"x": F([np.nan, 0.0, np.inf, -np.nan, -0.0, np.nan])})
    np.testing.assert_array_equal(found["y"], [0, np.inf, np.nan])
    np.testing.assert_array_equal(found["counts"], [2, 1, 3])


@pytest.mark.parametrize(
    "attributes",
    [
        "sampling_ratio=0",
        "sampling_ratio=3, spatial_scale=0.5",
        'mode="max", coordinate_transformation_mode="output_half_pixel"',
    ],
)
def test_roi_align(attributes):
    node = f"y = RoiAlign<output_height=2, output_width=3, {attributes}>(x, boxes, images)"
    proto = model(f"(float[2,c,h,w] x, float[n,4] boxes, int64[n] images) => (float[] y) {{ {node} }}")
    program, rng = farm.compile(proto, verify=True), np.random.default_rng(0)
    for shape, count, reach in (
        ((1, 1, 1), 5, 2),
        ((21, 9, 14), 40, 9),
        ((3, 4, 5), 40, 150),
        ((3, 4, 5), 0, 1),
    ):
        corners = np.sort(rng.uniform(-reach, 2 * reach, (count, 2, 2)), 1)
        x, images = rng.standard_normal((2, *shape), F), rng.integers(0, 2, count)
        inputs = {"x": x, "boxes": F(corners.reshape(count, 4)), "images": images}
        assert_same(program, proto, inputs, 1e-4)
        assert_matches_onnx_runtime(read(proto, {}), proto, inputs, 1e-4)
    with pytest.raises(farm.FarmError, match="out of range"):
        program.run({"x": x, "boxes": F([[0, 0, 1, 1]]), "images": np.array([2])})
