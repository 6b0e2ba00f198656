import numpy as np
import pytest
from onnx import helper

from farm import FarmError, onnx_backend
from tests.formats.evaluation import model

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SUM = "(float[2,3] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims=0>(x, axes) }"


def test_an_axis_input_is_compiled_in_each_time_it_changes():
    prepared, axes = onnx_backend.prepare(model(SUM)), np.zeros(1, np.int64)
    for axis in (0, 1, 1, 0):
        axes[0] = axis
        np.testing.assert_array_equal(prepared.run([X, axes])[0], X.sum(axis), strict=True)


def test_inputs_and_outputs_go_by_position_or_by_name():
    proto = model("(float[n,3] x) => (float[] y, float[] z) { y = Neg(x) z = Mul(x, x) }")
    for inputs in (X, [X], {"x": X}):
        outputs = onnx_backend.run_model(proto, inputs)
        np.testing.assert_array_equal(outputs[0], -X)
        np.testing.assert_array_equal(outputs["z"], X * X)


def test_one_node_runs_alone():
    [y] = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "top"], ["y"]), [X, np.float32(2)])
    np.testing.assert_array_equal(y, np.minimum(X, 2))


def test_misuse_is_refused():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:0")
    with pytest.raises(FarmError, match='"CUDA" is not supported'):
        onnx_backend.prepare(model(SUM), "CUDA")
    with pytest.raises(FarmError, match="takes 2 inputs, not 1"):
        onnx_backend.run_model(model(SUM), [X])
    with pytest.raises(FarmError, match='input "axes": it is missing'):
        onnx_backend.run_model(model(SUM), {"x": X})
    with pytest.raises(FarmError, match="unsupported op: ImageDecoder"):
        onnx_backend.prepare(model("(float[2] x) => (float[2] y) { y = ImageDecoder(x) }"))
