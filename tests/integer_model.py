"""A model with one kernel that gains from a target's variants, and one that does not."""

import numpy as np
import onnx.parser

_rng = np.random.default_rng(0)
X = _rng.integers(0, 256, (7, 67), np.uint8)
_WEIGHTS = _rng.integers(-128, 128, (67, 41), np.int8)


def integer_model(path):
    """Writes it, and gives its output `y` for the input `X`."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]> g (uint8[7, 67] x) => (int32[7, 41] y) {
            product = MatMulInteger(x, w)
            axis = Constant<value = int64 {0}>()
            y = CumSum(product, axis)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(_WEIGHTS, "w"))
    onnx.save(model, path)
    return (X.astype(np.int64) @ _WEIGHTS).cumsum(axis=0)
