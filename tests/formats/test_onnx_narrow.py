"""Integers of 2 and 4 bits, and the scales and zero points of the standard quantised ops."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import farm
from farm.formats import read
from tests.formats.evaluation import assert_matches_onnx_runtime, run
from tests.formats.single_ops import (
    floats,
    given,
    int8,
    int32,
    integers,
    kernels,
    model_of,
    narrow,
    refusal,
    scales,
    single,
)

standard, node = partial(single, domain=""), helper.make_node
each_type = pytest.mark.parametrize("type", ["int4", "uint4", "int2", "uint2"])


@each_type
@pytest.mark.parametrize(
    ("shape", "factors", "attributes"),
    [((3, 7), (), {}), ((3, 8), (3,), {"axis": 0}), ((9, 5), (3, 5), {"axis": 0, "block_size": 4})],
)
def test_dequantising_and_quantising(type, shape, factors, attributes):
    scale, zero = scales(*factors) * 30, narrow(type, *factors)
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **attributes),
        node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **attributes),
        node("DequantizeLinear", ["w", "scale", "zero"], ["z"], **attributes),
    ]
    operands = {"x": given(lambda *dims: floats(*dims) * 5, *shape), "w": narrow(type, *shape)}
    proto, feed = model_of(nodes, operands | {"scale": scale, "zero": zero}, "yz")
    assert_matches_onnx_runtime(read(proto, {}), proto, feed)


def test_output_dtype_alone_says_where_to_saturate():
    nodes = [
        node("QuantizeLinear", ["x", "scale"], ["q"], output_dtype=TensorProto.INT4),
        node("Cast", ["q"], ["y"], to=TensorProto.INT8),
    ]
    proto, feed = model_of(nodes, {"x": given(floats, "s", 9), "scale": np.float32(0.125)}, "y")
    np.testing.assert_array_equal(run(read(proto, {}), feed)["y"], np.clip(np.rint(feed["x"] * 8), -8, 7))


def test_a_cast_to_bytes_is_no_longer_narrow():
    nodes = [
        node("Cast", ["n"], ["zero"], to=TensorProto.INT8),
        node("QuantizeLinear", ["x", "scale", "zero"], ["y"]),
    ]
    proto, feed = model_of(nodes, {"x": given(floats, "s", 9), "scale": scales(), "n": narrow("int4")}, "y")
    assert_matches_onnx_runtime(read(proto, {}), proto, feed)


@each_type
@pytest.mark.parametrize("width", [7, 8])
@pytest.mark.parametrize("storage", ["file", "external", "constant"])
def test_a_table_stays_packed_however_it_is_stored(type, width, storage, tmp_path):
    table, path = narrow(type, 9, width), tmp_path / "model.onnx"
    nodes = [node("Gather", ["table", "i"], ["rows"]), node("Cast", ["rows"], ["y"], to=TensorProto.FLOAT)]
    operands = {"i": given(int32, "s", low=-9, high=9), "table": table}
    if storage == "constant":  # whose bytes are in `int32_data`
        code = helper.np_dtype_to_tensor_dtype(table.dtype)
        nodes.append(
            node(
                "Constant",
                [],
                ["table"],
                value=helper.make_tensor("", code, table.shape, operands.pop("table")),
            )
        )
    proto, feed = model_of(nodes, operands, "y")
    onnx.save(proto, path, save_as_external_data=storage == "external", size_threshold=0)
    source = read(path, {})
    assert source.weight(0).nbytes == -(-table.size * int(type[-1]) // 8)
    np.testing.assert_array_equal(run(source, feed)["y"], table.astype(np.float32)[feed["i"]], strict=True)


def test_the_qdq_form_of_four_bits_has_the_kernels_and_the_results_of_matmul_n_bits():
    x, weights, zero, scale = (
        given(floats, "s", 64),
        narrow("uint4", 48, 64),
        narrow("uint4", 48, 2),
        scales(48, 2),
    )
    b, packed_zero = (np.frombuffer(numpy_helper.from_array(v).raw_data, np.uint8) for v in (weights, zero))
    fused, feed = single(
        "MatMulNBits", x, b.reshape(48, 2, 16), scale, packed_zero, K=64, N=48, block_size=32
    )
    nodes = [
        node("DequantizeLinear", ["q", "scale", "zero"], ["w"], axis=0, block_size=32),
        node("MatMul", ["x0", "w"], ["y"]),
    ]
    qdq, _ = model_of(nodes, {"x0": x, "q": weights.T, "scale": scale.T, "zero": zero.T}, "y")
    assert kernels(read(qdq, {})) == kernels(read(fused, {}))
    np.testing.assert_array_equal(*(farm.compile(proto).run(feed)["y"] for proto in (qdq, fused)))


@pytest.mark.parametrize(
    "case",
    [
        standard("DequantizeLinear", given(partial(narrow, "int4"), 4), scales()),
        standard("QuantizeLinear", given(floats, 4), scales(), narrow("int4")),
        standard("Cast", given(floats, 4), to=TensorProto.INT4),
        standard("CastLike", given(floats, 4), narrow("int4", 2)),
    ],
)
def test_a_narrow_input_output_or_cast_is_refused_by_name(case):
    assert "use 8 bits" in refusal(case, "int4").hint


IMAGE, FILTERS, PAIR = given(integers, 1, 2, 5, 5), int8(3, 2, 1, 1), (scales(), integers())


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            standard("DequantizeLinear", narrow("int4", 4, 8), scales(4, 3), block_size=4),
            "does not suit blocks of 4 on axis 1",
        ),
        (
            standard("DequantizeLinear", narrow("int4", 4, 8), scales(4, 2), block_size=-4),
            "must not be negative",
        ),
        (
            standard("DequantizeLinear", narrow("int4", 4, 8), scales(4)),
            r"the scale is a float32\[4\], but with no block_size",
        ),
        (standard("DequantizeLinear", narrow("int4", 4, 8), scales(), int8()), "is int8, but .* are int4"),
        (standard("DequantizeLinear", int8(4, 8), int32()), "a scale must be a float"),
        (standard("QuantizeLinear", floats(4), scales(), int8(), output_dtype=TensorProto.INT4), "are int4"),
        (standard("ConvInteger", IMAGE, FILTERS, integers(), int8(2)), "one number or 3"),
        (
            standard("QLinearConv", IMAGE, *PAIR, FILTERS, scales(3), int8(3), scales(3), integers()),
            "one number",
        ),
        (standard("QLinearConv", IMAGE, *PAIR, FILTERS, int32(3), int8(3), *PAIR), "must be a float"),
        (
            standard("QLinearMatMul", integers(1, 4), scales(4), integers(), integers(4, 2), *PAIR, *PAIR),
            "does not suit",
        ),
    ],
)
def test_bad_scales_and_zero_points_are_refused_with_the_name_of_the_node(case, message):
    assert refusal(case, message).place.startswith('node "it"')
