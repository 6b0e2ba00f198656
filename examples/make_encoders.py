"""Writes a small transformer encoder twice, with different weights, and an input for it."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, HEADS, LAYERS = 1000, 4, 2


def encoder(seed, width=128):
    rng = np.random.default_rng(seed)
    nodes, constants = [], []

    def node(op, *inputs, **attributes):
        name = f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def constant(array):
        constants.append(numpy_helper.from_array(np.asarray(array), f"constant_{len(constants)}"))
        return constants[-1].name

    def weight(*shape):
        return constant(rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32))

    def dense(x, before, after):
        return node("Add", node("MatMul", x, weight(before, after)), weight(after))

    def heads(x, permutation):
        split = node("Reshape", dense(x, width, width), constant([0, 0, HEADS, -1]))
        return node("Transpose", split, perm=permutation)

    def add_and_normalise(x, update):
        return node("LayerNormalization", node("Add", x, update), weight(width), weight(width))

    x = node("Gather", weight(VOCABULARY, width), "ids")
    for _ in range(LAYERS):
        scores = node("MatMul", heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
        attention = node("Softmax", node("Mul", scores, constant(np.float32((width / HEADS) ** -0.5))))
        mixed = node("Transpose", node("MatMul", attention, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = add_and_normalise(x, dense(node("Reshape", mixed, constant([0, 0, width])), width, width))
        x = add_and_normalise(x, dense(node("Gelu", dense(x, width, 4 * width)), 4 * width, width))
    nodes.append(helper.make_node("Identity", [x], ["states"]))

    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, [1, "length"])
    states = helper.make_tensor_value_info("states", TensorProto.FLOAT, [1, "length", width])
    graph = helper.make_graph(nodes, "encoder", [ids], [states], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "models")
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(encoder(seed=0), folder / "base.onnx")
    onnx.save(encoder(seed=1), folder / "tuned.onnx")
    np.save(folder / "ids.npy", np.arange(64)[None])
