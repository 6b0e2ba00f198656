"""The ops that ONNX Runtime's optimiser and quantisers write, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from farm.formats import read
from farm.ir import document
from tests.formats.evaluation import assert_matches_onnx_runtime, run, run_onnx_runtime
from tests.formats.single_ops import (
    SIZES,
    Input,
    floats,
    given,
    int8,
    int32,
    integers,
    kernels,
    narrow,
    refusal,
    scales,
    single,
)

X, BYTES = given(floats, "b", "s", 12), given(integers, "b", "s", 12)
IMAGE, BYTE_IMAGE = given(floats, "b", 4, "s", 6), given(integers, "b", 4, "s", 6)
IDS, MASK = given(int32, "b", "s", high=9), Input(np.int32([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0]]), ("b", "s"))
LONG_MASK = Input(np.int32([[1] * 8, [0, 0, *[1] * 6]]), ("b", "p+s"))
QKV, PAST = (floats(12, 36) / 3, floats(36)), given(floats, 2, "b", 3, "p", 4)
OTHER, HEADS = given(floats, "b", "p", 12), given(floats, "b", 3, "p", 4)
POSITIONS = given(integers, "b", "s", high=9, dtype=np.int64)
SUM = {"outputs": ("y", "", "", "sum")}


def pair(dtype=np.uint8):
    """A scale and a zero point."""
    return scales(), integers(low=100, high=127, dtype=dtype)


def n_bits(bits=4, block=32, k=72, zero=None, flat=False, dtype=np.float32, bias=False, **attributes):
    count = -(-k // block)
    zeros = {"packed": integers(5, -(-count * bits // 8)), "float": floats(5, count, dtype=dtype)}.get(zero)
    factors = (x.ravel() if flat and x is not None else x for x in (scales(5, count, dtype=dtype), zeros))
    operands = given(floats, "b", "s", k, dtype=dtype), integers(5, count, block * bits // 8), *factors
    rest = (None, floats(5, dtype=dtype)) if bias else ()
    return single("MatMulNBits", *operands, *rest, K=k, N=5, bits=bits, block_size=block, **attributes)


def gather(data, counts, zero=None, **attributes):
    indices = given(int32, "b", "s", low=-7, high=7)
    return single("GatherBlockQuantized", data, indices, scales(*counts), zero, block_size=16, **attributes)


def lstm(ways, factors, *rest, **attributes):
    weights = int8(ways, 12, 16), int8(ways, 4, 16)
    optional = (*rest, *[None] * (5 - len(rest)))
    pairs = [x for _ in weights for x in (scales(*factors), np.zeros(factors, np.int8))]
    x, outputs = given(floats, "s", "b", 12), ("y", "h", "c")
    return single(
        "DynamicQuantizeLSTM", x, *weights, *optional, *pairs, hidden_size=4, outputs=outputs, **attributes
    )


CASES = [
    *(single(op, X) for op in ("Gelu", "FastGelu", "QuickGelu")),
    *(single(op, X, floats(12)) for op in ("BiasGelu", "FastGelu")),
    single("BiasGelu", X, floats(12), version=11),
    single("SkipLayerNormalization", X, X, floats(12), floats(12), version=11),
    single("QuickGelu", X, alpha=1.0),
    single("FusedMatMul", X, OTHER, transB=1, alpha=0.25),
    single("FusedMatMul", X, floats(5, 3), transA=1),
    single("FusedMatMul", IMAGE, given(floats, "b", 4, "s", 6), transBatchA=1, transBatchB=1, transB=1),
    *(
        single(
            "FusedGemm", given(floats, "s", 12), floats(3, 12), floats(3), transB=1, activation=name, **more
        )
        for name, more in (
            ("Relu", {}),
            ("LeakyRelu", {"activation_alpha": 0.3}),
            ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.4}),
            ("Selu", {"activation_alpha": 1.5, "activation_gamma": 1.2}),
        )
    ),
    single(
        "FusedConv",
        IMAGE,
        floats(6, 2, 3, 3),
        floats(6),
        group=2,
        activation="Clip",
        activation_params=[-1.0, 2.0],
    ),
    single("FusedConv", IMAGE, floats(4, 4, 3, 3), None, IMAGE, pads=[1] * 4, activation="Relu"),
    single(
        "SkipLayerNormalization", X, given(floats, "b", "s", 12), floats(12), floats(12), floats(12), **SUM
    ),
    single("SkipLayerNormalization", X, given(floats, "s", 12), floats(12), epsilon=0.1),
    single("SkipSimplifiedLayerNormalization", X, given(floats, 1, "s", 12), floats(12), floats(12), **SUM),
    single("SimplifiedLayerNormalization", X, floats(12), domain="", epsilon=0.1),
    single(
        "EmbedLayerNormalization",
        IDS,
        MASK,
        floats(9, 12),
        floats(7, 12),
        floats(2, 12),
        floats(12),
        floats(12),
        MASK,
        outputs=("y", "lengths", "sum"),
    ),
    single(
        "EmbedLayerNormalization",
        IDS,
        None,
        floats(9, 12),
        floats(7, 12),
        None,
        floats(12),
        floats(12),
        None,
        given(int32, 1, "s", high=7),
        outputs=("y", "lengths"),
    ),
    single(
        "QEmbedLayerNormalization",
        IDS,
        MASK,
        integers(9, 12),
        integers(7, 12),
        integers(2, 12),
        integers(12),
        integers(12),
        MASK,
        *(scales() for _ in range(5)),
        *(integers() for _ in range(5)),
        outputs=("y", "lengths"),
    ),
    *(
        single("Attention", X, *QKV, mask, num_heads=3, unidirectional=causal)
        for mask in (None, MASK, Input(np.int32([5, 2]), ("b",)), given(int32, "b", "s", "s"))
        for causal in (0, 1)
        if not (causal and mask and len(mask.dims) == 3)
    ),
    single(
        "Attention",
        given(floats, 2, "s", 12),
        *QKV,
        np.int32([5, 4, 0, 2]),
        num_heads=3,
        mask_filter_value=-2.0,
    ),
    single("Attention", X, *QKV, MASK, None, given(floats, 1, 3, "s", "s"), num_heads=3, scale=0.3),
    single("Attention", X, *QKV, num_heads=3, qkv_hidden_sizes=[9, 9, 18]),
    single("Attention", X, *QKV, LONG_MASK, PAST, num_heads=3, unidirectional=1, outputs=("y", "present")),
    single(
        "QAttention",
        BYTES,
        int8(12, 36),
        floats(36),
        scales(),
        scales(),
        MASK,
        pair()[1],
        int8(),
        num_heads=3,
    ),
    single(
        "QAttention",
        BYTES,
        int8(12, 36),
        floats(36),
        scales(),
        scales(36),
        None,
        pair()[1],
        int8(36) // 8,
        PAST,
        num_heads=3,
        unidirectional=1,
        outputs=("y", "present"),
    ),
    single("MultiHeadAttention", X, OTHER, given(floats, "b", "p", 6), floats(30), num_heads=3),
    single("MultiHeadAttention", X, HEADS, given(floats, "b", 3, "p", 4), floats(36), num_heads=3),
    single("MultiHeadAttention", X, X, X, None, MASK, given(floats, "b", 1, "s", "s"), num_heads=3),
    single(
        "MultiHeadAttention",
        X,
        X,
        X,
        floats(36),
        LONG_MASK,
        None,
        HEADS,
        HEADS,
        num_heads=3,
        unidirectional=1,
        outputs=("y", "keys", "values"),
    ),
    *(
        single("RotaryEmbedding", x, positions, floats(9, 2), floats(9, 2), interleaved=interleaved, **more)
        for interleaved in (0, 1)
        for x, positions, more in (
            (X, POSITIONS, {}),
            (IMAGE, np.int64([3]), {"rotary_embedding_dim": 4, "num_heads": 4}),
            (X, POSITIONS, {"rotary_embedding_dim": 4, "num_heads": 2}),
        )
    ),
    single("DynamicQuantizeMatMul", X, int8(12, 7), scales(7), int8(7), floats(7)),
    single("DynamicQuantizeMatMul", X, integers(12, 7), scales()),
    single("MatMulIntegerToFloat", BYTES, int8(12, 7), scales(), scales(7), integers(), int8(7), floats(7)),
    single("MatMulIntegerToFloat", BYTES, integers(12, 7), scales(1), scales()),
    single("MatMulIntegerToFloat", BYTES, integers(12, 7), scales(), scales(1, 7)),
    single("MatMulIntegerToFloat", BYTES, integers(12, 7), given(scales, "b", "s", 1), scales(7)),
    single(
        "QGemm",
        given(integers, "s", 12),
        *pair(),
        int8(7, 12),
        scales(7),
        int8(7),
        int32(7, high=999),
        transB=1,
        alpha=0.5,
    ),
    single("DequantizeLinear", BYTES, scales(12), integers(12), axis=2),
    *(n_bits(bits, zero=zero) for bits in (2, 4, 8) for zero in (None, "packed")),
    *(n_bits(zero=zero, flat=True, bias=True, block=16) for zero in ("packed", "float")),
    *(n_bits(bits, k=k, zero="packed", accuracy_level=4) for bits in (4, 8) for k in (64, 72)),
    n_bits(accuracy_level=1),
    *(gather(integers(7, 6 * bits), (7, 3), bits=bits) for bits in (2, 4, 8)),
    gather(integers(7, 24), (7, 3), integers(7, 2)),
    gather(narrow("int4", 7, 37), (7, 3), narrow("int4", 7, 3)),
    gather(narrow("uint4", 20, 8), (2, 8), quantize_axis=0, gather_axis=1),
    gather(narrow("uint4", 20, 8), (2, 8), narrow("uint4", 2, 8), quantize_axis=0),
    lstm(1, (1,)),
    lstm(
        2,
        (2, 16),
        floats(2, 32),
        None,
        given(floats, 2, "b", 4),
        given(floats, 2, "b", 4),
        direction="bidirectional",
    ),
]

# These round their results, and ONNX Runtime breaks some ties the other way.
QUANTISING = [
    single("QuantizeLinear", X, *pair()),
    single("QuantizeLinear", X, scales(12) / 99, integers(12, dtype=np.int16), axis=-1),
    *(single(op, BYTES, *pair(), integers(12), *pair(), *pair()) for op in ("QLinearAdd", "QLinearMul")),
    single("QLinearAdd", given(int8, "s"), scales(), int8(), int8(1), scales(), int8(), scales() * 3, int8()),
    single("QLinearSigmoid", BYTES, *pair(), np.float32(1 / 256), np.uint8(0)),
    single("QLinearLeakyRelu", given(int8, "s", 12), scales(), int8(), scales(), int8(), alpha=0.2),
    *(
        single("QLinearSoftmax", BYTES, *pair(), np.float32(1 / 256), np.uint8(0), axis=1, opset=opset)
        for opset in (11, 13)
    ),
    single("QLinearConcat", *pair(), BYTES, *pair(), given(integers, "b", "p", 12), *pair(), axis=-2),
    single("QLinearWhere", floats(12) > 0, BYTES, *pair(), integers(12), *pair(), *pair()),
    *(
        single(op, BYTE_IMAGE, *pair(), *pair(), channels_last=last, **more)
        for last in (0, 1)
        for op, more in (
            ("QLinearGlobalAveragePool", {}),
            ("QLinearAveragePool", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}),
            (
                "QLinearAveragePool",
                {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
            ),
        )
    ),
    single(
        "QGemm",
        given(integers, 12, "s"),
        *pair(),
        int8(12, 7),
        scales(),
        int8(),
        int32(1, 7, high=999),
        scales() * 9,
        integers(),
        transA=1,
    ),
]


def op_name(case):
    return case[0].graph.node[0].op_type


def fixed_and_dynamic(proto):
    used = {dim.dim_param for x in proto.graph.input for dim in x.type.tensor_type.shape.dim}
    return read(proto, {}), read(proto, {name: size for name, size in SIZES.items() if name in used})


@pytest.mark.parametrize("case", CASES, ids=op_name)
def test_op_matches_onnx_runtime(case):
    for source in fixed_and_dynamic(case[0]):
        assert_matches_onnx_runtime(source, *case)


@pytest.mark.parametrize("case", QUANTISING, ids=op_name)
def test_a_quantised_result_is_within_a_step_of_onnx_runtime(case):
    proto, feed = case
    expected = run_onnx_runtime(proto, feed)["y"]
    for source in fixed_and_dynamic(proto):
        result = run(source, feed)["y"]
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        steps = np.abs(result.astype(int) - expected)
        assert steps.max() <= 1 and steps.mean() < 0.05


def test_float16_weights_in_blocks_are_multiplied_in_float32():
    proto, feed = n_bits(dtype=np.float16, zero="packed", bias=True)
    assert_matches_onnx_runtime(read(proto, {}), proto, feed, np.finfo(np.float16).eps)


TABLES = floats(9, 2), floats(9, 2)
BLOCKS = {"K": 32, "N": 5, "block_size": 16}
WIDE, PACKED = given(floats, "s", 32), integers(5, 2, 8)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("MatMulNBits", WIDE, PACKED, scales(5, 2), bits=3, **BLOCKS), '"bits" is 3'),
        (single("MatMulNBits", WIDE, PACKED, scales(5, 2), K=32, N=5, block_size=24), '"block_size" is 24'),
        (
            single("MatMulNBits", WIDE, PACKED, scales(5, 2), K=32, N=5, block_size=32),
            "bits=4 and block_size=32, is a uint8",
        ),
        (single("MatMulNBits", WIDE, int8(5, 2, 8), scales(5, 2), **BLOCKS), '"B" must be packed in uint8'),
        (single("MatMulNBits", WIDE, PACKED, scales(2, 5), **BLOCKS), r'"scales" .* shape \[5, 2\]'),
        (single("MatMulNBits", WIDE, PACKED, int32(5, 2), **BLOCKS), "floats of one type"),
        (single("MatMulNBits", WIDE, PACKED, scales(5, 2), integers(5, 2), **BLOCKS), '"zero_points" is a'),
        (single("MatMulNBits", X, PACKED, scales(5, 2), accuracy_level=4, **BLOCKS), "inner dimensions"),
        (gather(integers(7, 24), (7, 2)), '"scales" is a'),
        (gather(integers(), ()), "axis 0 is out of range"),
        (gather(narrow("int4", 7, 32), (7, 2), int8(7, 2)), "the zero point is int8, but .* are int4"),
        (gather(narrow("int4", 7, 32), (7, 2), bits=8), "the data has 4"),
        (single("QLinearAdd", BYTES, scales(12), integers(), BYTES, *pair(), *pair()), "must be one number"),
        (single("QLinearAdd", BYTES, *pair(np.int8), BYTES, *pair(), *pair()), "the zero point is int8"),
        (single("QLinearSigmoid", BYTES, *pair(), int32(), integers()), "a scale must be a float"),
        (single("QLinearConcat", *pair(), BYTES, scales(), axis=0), "a zero point after each"),
        (single("DynamicQuantizeMatMul", X, int8(12, 7), scales(12)), "does not suit"),
        (single("QAttention", BYTES, int8(12, 36), floats(36), scales(), scales(12), num_heads=3), "or 36"),
        (lstm(1, (1, 4)), "one number or 16"),
        (single("Attention", X, *QKV, num_heads=5), "do not divide into 5"),
    ],
    ids=lambda x: "" if isinstance(x, str) else op_name(x),
)
def test_bad_operands_are_refused_with_the_name_of_the_node(case, message):
    assert refusal(case, message).place == f'node "it" ({op_name(case)})'


@pytest.mark.parametrize(
    ("case", "name", "hint"),
    [
        (single("Attention", X, *QKV, num_heads=3, do_rotary=1), "do_rotary", "as it was exported"),
        (
            single("Attention", X, *QKV, None, None, None, int32(1), num_heads=3),
            "past_sequence_length",
            "exported",
        ),
        (single("MultiHeadAttention", X, X, X, num_heads=3, outputs=("y", "", "", "z")), "qk", "exported"),
        (single("MultiHeadAttention", given(floats, "b", "s", 3, 3, 4), num_heads=3), "packed", "exported"),
        (single("RotaryEmbedding", X, POSITIONS, *TABLES, scale=2.0), "scale", "tables"),
        (single("BiasGelu", X, floats(12), invented=1), "invented", "exported"),
        (single("MatMulNBits", WIDE, PACKED, scales(5, 2), None, int32(32), **BLOCKS), "g_idx", "act_order"),
        (single("SparseAttention", X), "SparseAttention", "exported"),
        (
            single("ReorderInput", IMAGE, domain="com.microsoft.nchwc"),
            "nchwc.ReorderInput",
            "ORT_ENABLE_EXTENDED",
        ),
    ],
    ids=lambda x: "" if isinstance(x, str) else op_name(x),
)
def test_what_we_lack_is_refused_by_name_with_what_to_submit(case, name, hint):
    assert hint in refusal(case, name).hint


def test_no_scale_or_zero_point_is_part_of_a_graph():
    """So requantising builds nothing. The values are all equal, and zero, to tempt any folding or merging."""
    for proto, _ in (*CASES, *QUANTISING):
        other = onnx.ModelProto.FromString(proto.SerializeToString())
        for tensor in other.graph.initializer:
            array = numpy_helper.to_array(tensor)
            is_asymmetric = array.dtype.kind == "i" and array.size > 1 and array.any()  # and must stay so
            fill = array.dtype.kind == "f" or is_asymmetric
            tensor.CopyFrom(numpy_helper.from_array(np.full_like(array, fill), tensor.name))
        assert document.encode(read(other, {}).graph) == document.encode(read(proto, {}).graph)


def test_optimised_minilm_shares_most_kernels_with_the_original(minilm, tmp_path):
    from onnxruntime.transformers.optimizer import FusionOptions, optimize_model

    path, dims = tmp_path / "optimised.onnx", {"batch_size": 1, "sequence_length": 16}
    options = FusionOptions("bert")
    options.enable_shape_inference = False  # it needs sympy
    optimised = optimize_model(str(minilm), "bert", 12, 384, options, opt_level=0)
    assert optimised.get_fused_operator_statistics()["Attention"] == 6
    optimised.save_model_to_file(str(path))
    plain, fused = (kernels(read(x, dims)) for x in (minilm, path))
    assert len(fused - plain) <= 2 < len(fused & plain)  # the embedding and the mask differ
