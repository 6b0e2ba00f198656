"""Picking, placing, sorting and sampling against ONNX Runtime and NumPy, with symbolic dimensions."""

import numpy as np
import pytest

import farm
from farm import onnx_backend
from farm.errors import FarmError
from farm.formats import read
from tests.formats.evaluation import assert_matches_onnx_runtime, model, random_inputs, run

INPUTS = """float[n,m,4] x, float[m,4] w, float[n,3,3] square, float[n,m,2] wave, int64[n,m,4] i,
    int64[n,2] pairs, float[n,4] rows, float[n,2,m,5] image, float[n,4,3,2] grid"""
CONSTANTS = """int64[1] two = {2}, int64[4] pads = {2, -1, 1, 2}, int64[2] axes = {1, -1}, float half = {0.5},
    int64 i2 = {2}, int64 i6 = {6}, float[2] values = {3, 7}, int64[1] last = {-1}"""
EQUATIONS = ("abc,bc->ab", "abc,dc", "...c,bc->...b", "abc,Bd->dca", "abc,bc->")
CASES = [
    *(f'y = Pad<mode="{mode}">(x, pads, half, axes)' for mode in ("constant", "edge", "reflect", "wrap")),
    *(f'y = ScatterElements<axis=1, reduction="{how}">(x, i, x)' for how in ("none", "add", "mul", "min")),
    *(f'y = Einsum<equation="{equation}">(x, w)' for equation in EQUATIONS),
    'y = Einsum<equation="abc,bd,aee->dce">(x, w, square)',
    'y = ScatterND<reduction="add">(x, pairs, rows)',
    "y = GatherND(x, pairs)",
    "y = GatherND<batch_dims=1>(x, pairs)",
    "y = OneHot<axis=1>(i, i2, values)",
    "y = EyeLike<k=1>(w)",
    "y = Hardmax<axis=1>(x)",
    "a = ArgMin<axis=1, select_last_index=1, keepdims=0>(i) y = Cast<to=1>(a)",
    "y, a = TopK<axis=1>(x, two)",
    "k = Shape<start=1, end=2>(x) v, a = TopK<axis=1, largest=0>(i, k) y = Cast<to=1>(a)",
    "a = Abs(pairs) l = ReduceMax<keepdims=0>(a, last) y = ReverseSequence<batch_axis=0, time_axis=1>(x, l)",
    *(
        f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(image, grid)'
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
        for corners in (0, 1)
    ),
    *(
        f"b = ArgMax<axis=1, keepdims=0>(pairs) y = RoiAlign<sampling_ratio=2, {more}>(image, rows, b)"
        for more in (
            "output_width=3, spatial_scale=1.5",
            'coordinate_transformation_mode="output_half_pixel"',
        )
    ),
    "y = Det(square)",
    "y = DFT(wave, i6)",
    "y = DFT<inverse=1>(wave, i6)",
    *(
        f'c = Concat<axis=1>({"image, " * 3}image) y = DepthToSpace<blocksize=2, mode="{how}">(c)'
        for how in ("DCR", "CRD")
    ),
    "y = STFT<onesided=0>(wave, i2, , i2)",
]


@pytest.mark.parametrize("body", CASES)
def test_op_matches_onnx_runtime(body):
    proto = model(f"({INPUTS}) => (float[] y) <{CONSTANTS}> {{ {body} }}", 20)
    dynamic = read(proto, {})
    for sizes in ({"n": 3, "m": 3}, {"n": 4, "m": 11}):
        for source in (dynamic, read(proto, sizes)):
            assert_matches_onnx_runtime(source, proto, random_inputs(proto, **sizes))


@pytest.mark.parametrize(("largest", "k"), [(1, 1), (1, 8), (0, 8), (0, 20), (1, 70)])
def test_top_k_is_stable_and_puts_nan_above_numbers(largest, k):
    body = f"<int64[1] k = {{{k}}}> {{ v, i = TopK<largest={largest}>(x, k) }}"
    proto, rng = model(f"(float[n,m] x) => (float[] v, int64[] i) {body}"), np.random.default_rng(0)
    for shape in ((30, k), (0, 80), (3, 700)):
        x = rng.choice(np.float32([np.nan, np.inf, -np.inf, *range(20)]), shape)
        keys = np.nan_to_num(x, nan=99, posinf=50, neginf=-50)
        order = np.argsort(-keys if largest else keys, kind="stable")[:, :k]
        found = run(read(proto, {"m": shape[1]}), {"x": x})
        np.testing.assert_array_equal(found["i"], order)
        np.testing.assert_array_equal(found["v"], np.take_along_axis(x, order, 1))


@pytest.mark.parametrize("body", ["y = GatherND(x, i)", "y = ScatterND(x, i, u)"])
def test_a_compiled_index_does_not_reach_the_next_row(body):
    program = onnx_backend.prepare(
        model(f"(float[3,3] x, int64[1,2] i, float[1] u) => (float[] y) {{ {body} }}")
    )
    for index in ([0, 3], [1, -4], [3, 0]):
        with pytest.raises(FarmError, match="out of range"):
            program.run([np.zeros((3, 3), np.float32), np.array([index]), np.ones(1, np.float32)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = Einsum<equation="ab,bc">(x, w)', "one letter for each axis"),
        ('y = Einsum<equation="ab->aa">(w)', "repeats a letter"),
        ('y = Pad<mode="mirror">(x, pads, half, axes)', "must be one of"),
        ("y = Pad(x, pads)", "not two for each"),
        ("y = DFT(wave)", "1 to 4096"),
        ("k = Add(two, two) y, a = TopK(square, k)", "more elements than"),
    ],
)
def test_refusal(body, message):
    with pytest.raises(FarmError, match=message):
        read(model(f"({INPUTS}) => (float[] y) <{CONSTANTS}> {{ {body} }}", 20), {})


def test_a_dimension_that_must_divide_is_checked_when_run():
    body = """<int64[3] s = {0, 3, -1}>
        { a = SpaceToDepth<blocksize=2>(x) t = Flatten<axis=3>(a) y = Reshape(t, s) }"""
    proto = model(f"(float[1,1,h,w] x) => (float[] y) {body}")
    source, program = read(proto, {"h": (1, 9)}), farm.compile(proto, dims={"h": (1, 9)})
    for h, w in ((2, 6), (8, 18)):
        inputs = random_inputs(proto, h=h, w=w)
        assert_matches_onnx_runtime(source, proto, inputs)
        np.testing.assert_array_equal(program.run(inputs)["y"], run(source, inputs)["y"])
    for h, w, message in ((3, 6, "does not divide"), (2, 8, "cannot reshape"), (10, 6, "axis 2 is 10")):
        with pytest.raises(FarmError, match=message):
            program.run(random_inputs(proto, h=h, w=w))


@pytest.mark.parametrize(
    "text",
    [
        """(float[n,4,h,w] x, float[6,2,3,1] f, float[n,12,h,w] o, float[6] b, float[n,6,h,w] m)
            => (float[] y) { y = DeformConv<group=2, offset_group=2, pads=[1,0,1,0]>(x, f, o, b, m) }""",
        """(float[n,6,h,w] x) => (float[] y) <int64[3] flat = {0, 6, -1}, int64[2] block = {3, 1}>
            { c = Reshape(x, flat) s = Shape<start=2>(x) y = Col2Im<pads=[1,0,1,0]>(c, s, block) }""",
        """(float[n,h,w] x, float[n,2,w] u, int64[n] i) => (float[] y)
            { s = Abs(i) y = TensorScatter<mode="circular">(x, u, s) }""",
    ],
    ids=["DeformConv", "Col2Im", "TensorScatter"],
)
def test_op_matches_onnx_runtime_at_several_sizes(text):
    proto = model(text, 24)
    source = read(proto, {})
    for sizes in ({"n": 1, "h": 3, "w": 2}, {"n": 3, "h": 5, "w": 7}):
        assert_matches_onnx_runtime(source, proto, random_inputs(proto, **sizes))
