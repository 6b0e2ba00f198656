"""GroupQueryAttention against ONNX Runtime, and ONNX's own Attention against ONNX's reference."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import farm
from farm.formats import read
from tests.formats.evaluation import run, run_onnx_runtime
from tests.formats.single_ops import Input, floats, refusal, single

HEADS, SHARED, SIZE = 4, 2, 32
EXTRAS = "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"


def grouped(
    lengths=(6, 6), new=6, past=0, *, packed=False, rotated=0, dtype=np.float32, given=(), **attributes
):
    """`lengths` are the sequences' own after the step, and `past` is the rows that the pasts have."""
    batch, total = len(lengths), max(*lengths, new)

    def tokens(heads):
        return Input(floats(batch, new, heads * SIZE, dtype=dtype), ("b", "s", heads * SIZE))

    def cache():
        return Input(floats(batch, SHARED, past, SIZE, dtype=dtype), ("b", SHARED, "p", SIZE))

    angles = floats(48, rotated // 2)
    optional = {
        "positions": Input(np.arange(batch * new).reshape(batch, new)[:, ::-1] * 2, ("b", "s")),
        "bias": Input(floats(batch, 1, new, total, dtype=dtype), ("b", 1, "s", "t")),
        "biases": Input(floats(1, HEADS, new, total, dtype=dtype), (1, HEADS, "s", "t")),
        "sink": floats(HEADS, dtype=dtype),
    }
    operands = [
        *((tokens(HEADS + 2 * SHARED), None, None) if packed else map(tokens, (HEADS, SHARED, SHARED))),
        *((None, None) if past is None else (cache(), cache())),
        Input(np.int32(lengths) - 1, ("b",)),
        Input(np.array(total, np.int32), ()),
        *(f(angles).astype(dtype) if rotated else None for f in (np.cos, np.sin)),
        optional["positions"] if "positions" in given else None,
        next((optional[name] for name in ("bias", "biases") if name in given), None),
        optional["sink"] if "sink" in given else None,
        *(floats(1) if name in given else None for name in EXTRAS),
    ]
    while operands[-1] is None:
        operands.pop()
    attributes = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": int(rotated > 0)} | attributes
    return single("GroupQueryAttention", *operands, outputs=("y", "keys", "values"), **attributes)


STEP = {"lengths": (9, 5), "new": 1, "past": 8}
GROUPED = {
    "prompt": {},
    "no past": {"past": None},
    "packed": {"packed": True, "scale": 0.3},
    "right padding": {"lengths": (12, 3, 1), "new": 12, "rotated": 32},
    "step": STEP | {"packed": True, "rotated": 32},
    "second prompt": {"lengths": (21,), "new": 11, "past": 10, "rotated": 32},
    "long past": STEP | {"past": 20, "rotated": 32},
    "prompt into a long past": {"past": 20},
    "interleaved": STEP | {"rotated": 32, "rotary_interleaved": 1},
    "partial": {"rotated": 16},
    "partial and interleaved": {"rotated": 16, "rotary_interleaved": 1, "packed": True},
    "positions": STEP | {"rotated": 32, "given": ["positions"]},
    "positions in a second prompt": {
        "lengths": (9,),
        "new": 3,
        "past": 6,
        "rotated": 32,
        "given": ["positions"],
    },
    "positions in a prompt": {"rotated": 32, "given": ["positions"]},
    "window": {"lengths": (12, 7), "new": 12, "local_window_size": 3},
    "window in a step": STEP | {"local_window_size": 6},
    "window of one": {"local_window_size": 1},
    "softcap": {"softcap": 1.5},
    "sink": STEP | {"given": ["sink"]},
    "smooth": {"smooth_softmax": 1},
    "bias": {"given": ["bias"], "softcap": 2.0},
    "biases": STEP | {"given": ["biases"]},
    "float16": STEP | {"dtype": np.float16, "rotated": 32},
    "float16 prompt": {"lengths": (12, 5), "new": 12, "dtype": np.float16, "given": ["sink", "bias"]},
}
COMPILED = [
    ("window", False),
    ("positions in a prompt", False),
    ("long past", True),
    ("float16 prompt", True),
]


def sizes_of(model, feed):
    named = (zip(x.type.tensor_type.shape.dim, feed[x.name].shape, strict=True) for x in model.graph.input)
    return {dim.dim_param: size for dims in named for dim, size in dims if dim.dim_param}


def assert_same_grouped(results, model, feed):
    """The outputs at padding, and the rows past each sequence's length, may be anything."""
    expected, lengths = run_onnx_runtime(model, feed), feed["x5"] + 1
    for name, result in results.items():
        assert (result.shape, result.dtype) == (expected[name].shape, expected[name].dtype)
        tolerance = 4e-3 if result.dtype == np.float16 else 1e-5
        for found, wanted, length in zip(result, expected[name], lengths, strict=True):
            np.testing.assert_allclose(found[..., :length, :], wanted[..., :length, :], 0, tolerance)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("name", GROUPED)
def test_grouped_attention_is_read_as_onnx_runtime_runs_it(name, is_fixed):
    model, feed = grouped(**GROUPED[name])
    assert_same_grouped(run(read(model, sizes_of(model, feed) if is_fixed else {}), feed), model, feed)


@pytest.mark.parametrize(("name", "is_fixed"), COMPILED)
def test_grouped_attention_is_compiled(name, is_fixed):
    model, feed = grouped(**GROUPED[name])
    program = farm.compile(model, dims=sizes_of(model, feed) if is_fixed else {})
    assert_same_grouped(program.run(feed), model, feed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"given": [name]}, name) for name in EXTRAS),
        ({"causal": 0}, "causal"),
        ({"sliding_window_cache": 1}, "sliding_window_cache"),
        ({"qk_output": 1}, "qk_output"),
        ({"kv_cache_bit_width": 8}, "kv_cache_bit_width"),
        ({"kv_num_heads": 3}, "4 query heads cannot share 3"),
        ({"do_rotary": 1}, "cos_cache"),
        ({"rotated": 64}, "cannot rotate 64 elements of a head of 32"),
    ],
)
def test_grouped_attention_refuses_by_name(options, message):
    assert 'node "it"' in str(refusal(grouped(**options), message))


def test_lengths_that_disagree_are_errors_at_run_time():
    model, feed = grouped(**STEP, rotated=32)
    program = farm.compile(model)
    for wrong, message in (
        ({"x5": np.int32([9, 4])}, '"seqlens_k" disagrees with the length for 1 of'),
        ({"x5": np.int32([-1, -7])}, '"seqlens_k" disagrees with the length for 2 of'),
        ({"x6": np.array(0, np.int32)}, "1 new tokens"),
        ({"x6": np.array(-3, np.int32)}, "-3"),
        ({"x6": np.array(49, np.int32)}, "49 tokens, but the model's tables of positions end at 48"),
        ({"x5": np.int32([19, 4]), "x6": np.array(20, np.int32)}, "past"),
    ):
        with pytest.raises(farm.FarmError, match=message):
            program.run(feed | wrong)
    assert_same_grouped(program.run(feed), model, feed)


def standard(new=5, keys=7, past=None, *, merged=False, mask=None, lengths=None, shared=2, **attributes):
    """`mask` is a dtype and a shape. In that, "t" counts the past and the keys, and "m" is 2 fewer."""
    sizes = {"b": 2, "s": new, "k": keys, "p": past, "t": keys + (past or 0), "m": keys + (past or 0) - 2}

    def tensor(*dims):
        return Input(floats(*(sizes.get(dim, dim) for dim in dims)), dims)

    def heads(count, length, size):
        return tensor("b", length, count * size) if merged else tensor("b", count, length, size)

    operands = [heads(4, "s", 8), heads(shared, "k", 8), heads(shared, "k", 6), None, None, None, None]
    if mask:
        x = operands[3] = tensor(*mask[1:])
        if mask[0] is bool:
            x.array = x.array > -0.5
            x.array[..., 0, :] &= x.array.shape[-2] == 1  # a query that sees nothing
    if past is not None:
        operands[4:6] = (tensor("b", shared, "p", size) for size in (8, 6))
    if lengths:
        operands[6] = Input(np.int64(lengths), ("b",))
    if merged:
        attributes |= {"q_num_heads": 4, "kv_num_heads": shared}
    outputs = ("y",) if past is None else ("y", "keys", "values")
    version = 25 if any("window" in name for name in attributes) else 24
    return single("Attention", *operands, outputs=outputs, domain="", version=version, **attributes)


STANDARD = {
    "plain": {"shared": 4},
    "merged": {"merged": True, "scale": 0.2, "shared": 1},
    "causal": {"new": 11, "keys": 11, "is_causal": 1},
    "causal with more keys": {"is_causal": 1},
    "causal with a past": {"keys": 5, "past": 9, "is_causal": 1, "merged": True},
    "an empty past": {"keys": 5, "past": 0, "is_causal": 1},
    "booleans": {"mask": (bool, "s", "k")},
    "padding": {"mask": (bool, "b", 1, 1, "k"), "new": 11},
    "floats and a past": {"mask": (float, "b", 4, "s", "t"), "past": 3, "softcap": 1.5},
    "booleans and causal": {"mask": (bool, "b", 1, "s", "t"), "keys": 5, "past": 3, "is_causal": 1},
    "lengths": {"lengths": (7, 3)},
    "causal lengths": {"lengths": (7, 3), "is_causal": 1},
    "a short mask": {"lengths": (5, 3), "mask": (float, "s", "m")},
    "left window": {"new": 11, "keys": 11, "past": 4, "is_causal": 1, "left_window_size": 2},
    "both windows": {"new": 11, "keys": 6, "left_window_size": 1, "right_window_size": 2},
}


def expected_of(model, feed):
    names = [x.name for x in model.graph.output]
    return dict(zip(names, ReferenceEvaluator(model).run(None, feed), strict=True))


def assert_same(results, expected):
    assert list(results) == list(expected)
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", STANDARD)
def test_standard_attention_is_read_at_dynamic_shapes(name):
    model, feed = standard(**STANDARD[name])
    assert_same(run(read(model, {}), feed), expected_of(model, feed))


@pytest.mark.parametrize("name", ["causal lengths", "booleans and causal", "both windows"])
def test_standard_attention_is_compiled_at_dynamic_shapes(name):
    model, feed = standard(**STANDARD[name])
    program = farm.compile(model)
    assert_same(program.run(feed), expected_of(model, feed))
    _, feed = standard(**STANDARD[name] | {"new": 40, "keys": 300})
    assert_same(program.run(feed), expected_of(model, feed))
