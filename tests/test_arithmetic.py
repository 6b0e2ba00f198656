"""Each liberty of docs/reference/arithmetic.md changes a result by default, and none does with `exact`."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

import farm
from farm.formats import Options, read
from tests.formats.evaluation import assert_matches_onnx_runtime, model, random_inputs
from tests.vision.test_layers import CASES, SIZES, fixed, layer

F = np.float32
SUBNORMAL, HUGE = F(2.0**-130), F(2.0**100)
SUBNORMAL_PRODUCTS = {
    "MatMul": ("y = MatMul(x, w)", (1, 4), (4, 4)),
    "Conv": ("y = Conv(x, w)", (1, 4, 2, 2), (4, 4, 1, 1)),
    "depthwise": ("y = Conv<group=4>(x, w)", (1, 4, 2, 2), (4, 1, 2, 2)),
}


def model_of(nodes, x, result="float", **weights):
    kind = "float" if x.dtype == F else x.dtype
    proto = model(f"({kind}{list(x.shape)} x) => ({result}[] y) {{{nodes}}}", 19)
    proto.graph.initializer.extend(numpy_helper.from_array(np.array(w), name) for name, w in weights.items())
    return proto


def both_ways(proto, x):
    """The result by default, and with `exact`."""
    return (farm.compile(proto, exact=exact, threads=1).run({"x": x})["y"] for exact in (False, True))


def as_written(proto, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, {"x": x})[0]


def winograd():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 64, 16, 16), F), rng.standard_normal((64, 64, 3, 3), F) / 24
    x[0, 0, 5, 5] = np.inf
    return model_of("y = Conv<pads=[1,1,1,1]>(x, w)", x, w=w), x, None


def folded_scale():
    x = F([[1, 1]])
    return model_of("p = MatMul(x, w) y = Mul(p, k)", x, w=F([[2, 2], [-1, -1]]), k=F([1, -np.inf])), x, None


def batch_norm_offset():
    x, one, mean = F([[[1e7 + 1, 1e7 - 3]]]), F([1]), F([1e7])
    proto = model_of("y = BatchNormalization<epsilon=0.0>(x, a, a, m, v)", x, a=one, m=mean, v=F([9]))
    return proto, x, (x - mean) / 3 + 1


def transposed_phases():
    x = np.ones((1, 2, 4, 4), F)
    x[0, 0, 1, 1] = np.inf
    return model_of("y = ConvTranspose<strides=[2,2]>(x, w)", x, w=np.ones((2, 3, 3, 3), F)), x, None


def resize_zero_weights():
    x = F([[1, np.inf, 3, 5]])
    nodes = 'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , s)'
    return model_of(nodes, x, s=[1, 7]), x, F([[1, np.inf, np.inf, np.inf, 3, 4, 5]])


def log_sum_exp():
    x = F([[1, 2], [100, 1]])
    return model_of("e = Exp(x) s = ReduceSum(e, axes) y = Log(s)", x, axes=[1]), x, None


def attention_division():
    """Scores so large that the last bit of one is worth 1."""
    x = F(3 * 2**23 + 2 * np.arange(16)).reshape(8, 1, 2)
    nodes = """s = MatMul(one, x) d = Div(s, three) p = Softmax(d)
        t = Transpose<perm=[0,2,1]>(x) v = Sin(t) y = MatMul(p, v)"""
    return model_of(nodes, x, one=np.ones((8, 1, 1), F), three=F(3)), x, None


def attention_of(scores, x, **weights):
    """Two queries. The elements of `x` are the keys and, through a Sign, the values."""
    nodes = f"{scores} p = Softmax(d) t = Transpose<perm=[0,2,1]>(x) v = Sign(t) y = MatMul(p, v)"
    return model_of(nodes, x, one=np.ones((1, 2, 1), F), **weights), x, None


def merged_scales():
    """The model's scaled keys overflow."""
    scores = "k = Mul(x, large) s = MatMul(one, k) d = Mul(s, small)"
    return attention_of(scores, F([[[1e30, -1]]]), large=F(1e20), small=F(1e-20))


def mask_as_bias():
    scores = "s = MatMul(one, x) d = Where(mask, s, lowest)"
    return attention_of(scores, F([[[1, np.inf, 2]]]), mask=[True, False, True], lowest=F(-np.inf))


def hidden_keys():
    """The last score outweighs its mask."""
    bias = F([[0, 0, -1e30]] * 2)
    return attention_of("s = MatMul(one, x) d = Add(s, bias)", F([[[-1, -2, 1e35]]]), bias=bias)


def integer_products():
    """The dequantised input overflows, and the integers do not."""
    x = np.uint8([[200, 100, 50, 25]])
    nodes = "a = DequantizeLinear(x, large) b = DequantizeLinear(w, small) y = MatMul(a, b)"
    return model_of(nodes, x, w=np.ones((4, 4), np.int8), large=F(1e37), small=F(1e-30)), x, None


def reciprocal_scale():
    """Every other quotient is near a tie."""
    x, scale = np.arange(256, dtype=np.uint8), F(0.37)
    nodes = "a = DequantizeLinear(x, half) y = QuantizeLinear(a, scale)"
    expected = np.rint(x * (scale / 2) / scale).astype(np.uint8)
    return model_of(nodes, x, "uint8", half=scale / 2, scale=scale), x, expected


@pytest.mark.parametrize(
    "liberty",
    [
        *(winograd, folded_scale, batch_norm_offset, transposed_phases, resize_zero_weights),
        *(log_sum_exp, attention_division, merged_scales, mask_as_bias, hidden_keys),
        *(integer_products, reciprocal_scale),
    ],
)
def test_a_liberty_is_taken_only_without_exact(liberty):
    proto, x, expected = liberty()
    expected = as_written(proto, x) if expected is None else expected
    default, exact = both_ways(proto, x)
    np.testing.assert_allclose(exact, expected, rtol=1e-4, atol=1e-4, strict=True)
    assert not np.allclose(default, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", SUBNORMAL_PRODUCTS)
def test_subnormal_weights_are_zero_without_exact(name):
    nodes, shape, weight_shape = SUBNORMAL_PRODUCTS[name]
    x, w = np.full(shape, HUGE), np.full(weight_shape, SUBNORMAL)
    w.flat[0] = smallest = np.finfo(F).smallest_normal
    default, exact = both_ways(model_of(nodes, x, w=w), x)
    assert set(default.flat) == {0, HUGE * smallest}
    assert set(exact.flat) == {HUGE * 4 * SUBNORMAL, HUGE * (smallest + 3 * SUBNORMAL)}


def test_a_liberty_is_off_inside_a_branch_too():
    x = np.full((1, 4), HUGE)
    nodes = """s = ReduceSum<keepdims=0>(x) c = Less(zero, s)
        y = If(c) <then_branch = yes () => (float[] a) {a = MatMul(x, w)},
                   else_branch = no () => (float[] b) {b = Neg(x)}>"""
    default, exact = both_ways(model_of(nodes, x, zero=F(0), w=np.full((4, 4), SUBNORMAL)), x)
    assert (set(default.flat), set(exact.flat)) == ({0}, {HUGE * 4 * SUBNORMAL})


def test_a_box_outside_the_image_reads_no_pixel():
    x = np.full((1, 1, 3, 3), np.inf, F)
    proto = model_of("y = RoiAlign<sampling_ratio=1>(x, box, n)", x, box=F([[9, 9, 12, 12]]), n=[0])
    assert farm.compile(proto).run({"x": x})["y"].item() == 0


READ_OTHERWISE = ("ConvTranspose", "BatchNormalization", "exclude_outside")


@pytest.mark.parametrize(
    "case", [x for x in CASES if any(op in x[1] for op in READ_OTHERWISE)], ids=lambda x: x[1]
)
def test_layers_that_exact_reads_otherwise_match_onnx_runtime(case):
    proto, sizes = layer(*case), SIZES[0]
    for dims in (fixed(proto, sizes), {}):
        source = read(proto, dims, Options(exact=True))
        assert_matches_onnx_runtime(source, proto, random_inputs(proto, **sizes), 1e-4)


def test_one_exact_build_of_a_transposed_convolution_runs_at_every_size():
    nodes = "y = ConvTranspose<strides=[2,3], dilations=[2,1], pads=[1,0,0,2], group=2>(x, a)"
    proto = layer("image", nodes, (6, 3, 3, 2))
    program = farm.compile(proto, exact=True)
    for sizes in SIZES:
        inputs = random_inputs(proto, **sizes)
        np.testing.assert_allclose(program.run(inputs)["y"], as_written(proto, inputs["x"]), atol=1e-5)
