"""Resize at sizes that only a run knows, and the edges of resizing, pooling and reducing integers."""

import numpy as np
import pytest

import farm
from farm.formats import read
from farm.ir import Pattern
from tests.formats.evaluation import assert_matches_onnx_runtime, model, random_inputs, run, run_onnx_runtime

CONSTANTS = """<float[4] odd = {1, 1, 1.3, 0.7}, float[4] target = {1, 2, 7, 9}, int64[2] box = {7, 9},
    float[4] ratios = {1, 1, 0.7, 1.3}>"""
SHAPE = "s = Shape(x) f = Cast<to=1>(s)"
OPERANDS = {
    "constant scales": ("", ">(x, , odd)"),
    "scales from data": ("", ">(x, , scales)"),
    "sizes from data": ("", ">(x, , , sizes)"),
    "target over shape": (f"{SHAPE} q = Div(target, f)", ">(x, , q)"),
    "floor of a product": (f"{SHAPE} p = Mul(f, ratios) q = Floor(p) n = Cast<to=7>(q)", ">(x, , , n)"),
    "within a box": ("", ', axes=[2, 3], keep_aspect_ratio_policy="not_larger">(x, , , box)'),
    "around a box": ("", ', axes=[2, 3], keep_aspect_ratio_policy="not_smaller">(x, , , box)'),
    "region from data": ("", ', coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , sizes)'),
}
GIVEN = {
    "scales": np.float32([1, 1, 0.6, 1.7]),
    "sizes": np.int64([1, 2, 6, 17]),
    "roi": np.float32([0, 0, 0.2, 0.1, 1, 1, 0.9, 1.2]),
}


def resizing(mode, operands):
    before, rest = OPERANDS[operands]
    inputs = "float[1,2,h,w] x, float[4] scales, int64[4] sizes, float[8] roi"
    return model(f"({inputs}) => (float[] y) {CONSTANTS} {{ {before} y = Resize<{mode}{rest} }}", 19)


def image(h, w):
    return {"x": np.random.default_rng(0).normal(size=(1, 2, h, w)).astype(np.float32), **GIVEN}


@pytest.mark.parametrize("operands", OPERANDS)
@pytest.mark.parametrize("mode", ['mode="nearest"', 'mode="linear"', 'mode="cubic", antialias=1'])
def test_dynamic_equals_fixed_and_onnx_runtime(mode, operands):
    proto = resizing(mode, operands)
    dynamic = read(proto, {})
    for h, w in ((90, 10), (5, 23)):
        fixed = read(proto, {"h": h, "w": w})
        np.testing.assert_equal(run(dynamic, image(h, w)), run(fixed, image(h, w)))
        assert_matches_onnx_runtime(dynamic, proto, image(h, w), 1e-4)


def test_a_run_chooses_the_width_of_the_filter_and_checks_the_scales():
    proto = resizing('mode="linear", antialias=1', "scales from data")
    program, inputs = farm.compile(proto), image(31, 8)
    np.testing.assert_allclose(program.run(inputs)["y"], run_onnx_runtime(proto, inputs)["y"], atol=1e-5)
    with pytest.raises(farm.FarmError):
        program.run(inputs | {"scales": np.float32([1, 1, 0, 1])})


def test_a_simple_scale_gives_a_formula():
    text = "(float[h,w] x) => (float[] y) <float[2] s = {2, 0.5}> { y = Resize(x, , s) }"
    graph = read(model(text), {}).graph
    h, w = graph.inputs[0].shape
    assert (graph.outputs[0].shape, graph.effects) == ((2 * h, w // 2), ())


@pytest.mark.parametrize("mode", ['mode="linear"', 'mode="cubic"', 'mode="linear", antialias=1'])
@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("int8", -127), ("int32", 2**30 + 1)])
def test_a_flat_image_of_integers_stays_flat(mode, dtype, value):
    text = f"({dtype}[15,16] x) => ({dtype}[] y) <int64[2] s = {{7, 37}}> {{ y = Resize<{mode}>(x, , , s) }}"
    y = run(read(model(text, 19), {}), {"x": np.full((15, 16), value, dtype)})["y"]
    np.testing.assert_array_equal(y, np.full((7, 37), value, dtype), strict=True)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("side", ["UPPER", "LOWER"])
def test_ceil_mode_adds_no_window_to_same_padding(op, side):
    node = f'y = {op}<kernel_shape=[5], strides=[2], auto_pad="SAME_{side}", ceil_mode=1>(x)'
    proto = model(f"(float[1,2,n] x) => (float[] y) {{ {node} }}", 19)
    for n in (7, 8):
        assert_matches_onnx_runtime(read(proto, {}), proto, random_inputs(proto, n=n))


@pytest.mark.parametrize(
    ("op", "values", "expected"),
    [("L2", [30_000, 40_000], 50_000), ("LogSum", [2**30] * 4, 22), ("Mean", [2**30] * 4, 2**30)],
)
def test_an_integer_reduction_is_right_if_its_result_fits(op, values, expected):
    source = read(model(f"(int32[n] x) => (int32[] y) {{ y = Reduce{op}(x) }}"), {})
    assert run(source, {"x": np.int32(values)})["y"] == expected


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
def test_a_whole_factor_is_a_view_where_it_only_repeats(coordinates, rounding):
    node = f'y = Resize<coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}">(x, , s)'
    proto = model(f"(float[h,w] x) => (float[] y) <float[2] s = {{2, 3}}> {{ {node} }}")
    source, inputs = read(proto, {}), random_inputs(proto, h=5, w=4)
    assert_matches_onnx_runtime(source, proto, inputs, 0)
    repeats = np.array_equal(run(source, inputs)["y"], inputs["x"].repeat(2, 0).repeat(3, 1))
    if coordinates != "align_corners":
        assert all(x.op.pattern is Pattern.VIEW for x in source.graph.nodes) == repeats
