import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

import farm
from farm.formats import read
from farm.ir.document import encode
from tests.formats.evaluation import model

QUANTISED = {
    "static": """q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis=1>(w, columns)  y = MatMul(a, b)""",
    "blocked": "b = DequantizeLinear<axis=0, block_size=16>(w, blocks)  y = MatMul(x, b)",
    "dynamic": """q, qs, qz = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, qz, wz)
        both = Mul(qs, ws)  f = Cast<to=1>(i)  y = Mul(f, both)""",
    "constant scales": """both = Mul(s, ws)  q = QuantizeLinear(x, s, z)  i = MatMulInteger(q, w, z, wz)
        f = Cast<to=1>(i)  y = Mul(f, both)""",
    "operator": """q = QuantizeLinear(x, s, z)  r = QLinearMatMul(q, s, z, w, ws, wz, ys, z)
        y = DequantizeLinear(r, ys, z)""",
    "convolution": """q = QuantizeLinear(x, s, z)  two = Constant<value_ints=[2]>()  image = Unsqueeze(q, two)
        r = QLinearConv(image, s, z, filters, ws, wz, ys, z)  y = DequantizeLinear(r, ys, z)""",
}


def quantised(body, seed):
    rng = np.random.default_rng(seed)
    proto = model(f"(float[n,40] x) => (float[] y) {{ {body} }}", opset=21)
    scales = {"s": (), "ws": (), "columns": (24,), "blocks": (3, 24)}
    values = {name: np.float32(rng.uniform(0.01, 0.03, shape)) for name, shape in scales.items()} | {
        "ys": np.float32(rng.uniform(0.1, 0.2)),
        "z": np.uint8(rng.integers(100, 150)),
        "wz": np.int8(rng.integers(-5, 5)),
        "w": rng.integers(-60, 60, (40, 24), np.int8),
        "filters": rng.integers(-60, 60, (24, 40, 1), np.int8),
    }
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in values.items())
    return proto


@pytest.mark.parametrize("kind", QUANTISED)
def test_quantised_models_match_onnx_runtime(kind):
    proto, options = quantised(QUANTISED[kind], 0), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    program, session = farm.compile(proto), onnxruntime.InferenceSession(proto.SerializeToString(), options)
    for rows in (1, 19):
        inputs = {"x": np.random.default_rng(rows).normal(0, 2, (rows, 40)).astype(np.float32)}
        np.testing.assert_allclose(program.run(inputs)["y"], session.run(None, inputs)[0], atol=2e-5)


@pytest.mark.parametrize("kind", QUANTISED)
def test_a_requantised_model_is_the_same_graph(kind):
    first, second = (encode(read(quantised(QUANTISED[kind], seed), {}).graph) for seed in (0, 1))
    assert first == second


def test_zero_points_that_are_all_zero_are_the_same_as_none():
    def kernels(zero):
        proto = quantised(
            QUANTISED["static"].replace("columns)", "columns, zeros)" if zero.size else "columns)"), 0
        )
        proto.graph.initializer.append(numpy_helper.from_array(zero, "zeros"))
        return encode(read(proto, {}).graph)

    assert kernels(np.zeros(24, np.int8)) == kernels(np.int8([])) != kernels(np.arange(24, dtype=np.int8))


def test_a_qdq_sum_that_is_too_long_for_int32_does_not_wrap():
    proto = model(
        """(uint8[1,40000] x) => (float[] y) { s = Constant<value_float=0.5>()
            a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  y = MatMul(a, b) }"""
    )
    full = np.full((1, 40000), 255, np.uint8)
    proto.graph.initializer.append(numpy_helper.from_array(full.T, "w"))
    np.testing.assert_allclose(farm.compile(proto).run({"x": full})["y"], 40000 * 127.5**2, rtol=1e-3)


def test_float16_arithmetic_rounds_at_every_op():
    proto = model(
        "(float16[n] a, float16[n] b) => (float16[n] y) { p = Mul(a, b) s = Add(p, a) y = Div(s, b) }"
    )
    a, b = np.random.default_rng(0).uniform(0.5, 9, (2, 1000)).astype(np.float16)
    np.testing.assert_array_equal(farm.compile(proto).run({"a": a, "b": b})["y"], (a * b + a) / b)


def test_a_float16_softmax_may_be_longer_than_the_largest_float16():
    program = farm.compile(model("(float16[n] x) => (float16[n] y) { y = Softmax(x) }"))
    np.testing.assert_array_equal(program.run({"x": np.zeros(2**17, np.float16)})["y"], np.float16(2**-17))


def test_a_float_remainder_of_zero_has_the_divisors_sign():
    a, b = np.float32([0, -0.0, 4, -4, 5, -5]), np.float32([-2, 2, -2, 2, -2, 2])
    program = farm.compile(model("(float[6] a, float[6] b) => (float[6] y) { y = Mod(a, b) }", opset=28))
    assert program.run({"a": a, "b": b})["y"].tobytes() == np.mod(a, b).tobytes()
