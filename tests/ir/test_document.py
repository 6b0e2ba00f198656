import json

import numpy as np
import pytest

from farm import ops
from farm.errors import FarmError
from farm.ir import DType, Graph, Node, Op, Pattern, Symbol, TensorType, document, parameter
from farm.ir.canonical import canonicalise
from tests.random_graphs import random_graph, static_primitives

VECTOR = TensorType(DType.FLOAT32, (4,))


@pytest.mark.parametrize("seed", range(60))
def test_round_trip(seed):
    graph, arrays = random_graph(seed, symbolic=True, weights=True, aliases=True)
    data = document.encode(graph, labels=True)
    decoded, symbols = document.decode(data)
    assert (str(decoded), symbols) == (str(graph), graph.symbols)
    assert document.encode(decoded, labels=True) == data
    for got, want in zip(
        *(ops.evaluate(static_primitives(g, arrays), arrays) for g in (decoded, graph)), strict=True
    ):
        np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64))


def test_symbols_keep_their_order_when_numbered():
    a, b, c = map(Symbol, "abc")
    x = parameter(TensorType(DType.FLOAT32, (c, a * a + b * c)))
    decoded, symbols = document.decode(document.encode(Graph((x,), (-x,))))
    assert decoded.symbols == symbols


def one_op(name, inputs=(0,), **attributes):
    return {"op_desc": [{"name": name, "inputs": inputs, "attr": attributes}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2 of the graph format"),
        ({"extra": 1}, "not a valid graph document"),
        ({"output_desc": [5]}, "tensor 5 is read before it is defined"),
        ({"symbols": [{"low": 3, "high": 2}]}, "range is empty"),
        ({"symbols": [{"low": 0, "high": 2, "label": "n"}] * 2}, "same name"),
        ({"input_desc": [{"dtype": "float32", "shape": ["s0"]}]}, "is not a dimension"),
        ({"input_desc": [{"dtype": "float32", "shape": [-1]}]}, "negative dimension"),
        ({"input_desc": [{"dtype": "float32", "shape": [1] * 33}]}, "33 axes"),
        ({"input_desc": [{"dtype": "float32", "shape": [2**40] * 2}]}, "too large to address"),
        ({"aliases": [[0, 0], [0, 0]]}, "use a tensor twice"),
        ({"aliases": [[0, 1]]}, "names no output and input"),
        ({**one_op("Cast", dtype="int8"), "aliases": [[0, 0]]}, "cannot write int8"),
        (one_op("Parameter", (), dtype="int8", shape=[]), "neither an input nor a weight"),
        (one_op("Neg", (1,)), "tensor 1 is read before"),
        (one_op("Frobnicate"), "unknown op"),
        (one_op("Reshape"), "needs .'shape'."),
        (one_op("Reshape", shape=4), "not a valid graph document"),
        (one_op("MatMul"), "cannot take 1 operands"),
    ],
)
def test_refusals(change, message):
    x = parameter(VECTOR)
    valid = json.loads(document.encode(Graph((x,), (ops.Neg(x),))))
    with pytest.raises(FarmError, match=message):
        document.decode(json.dumps(valid | change).encode())


def test_verifier_checks_parameters_and_types():
    x = parameter(VECTOR)
    with pytest.raises(FarmError, match="distinct parameters"):
        Graph((x, x), (x,)).verify()
    with pytest.raises(FarmError, match=r"typed float32\[5\], but Neg gives float32\[4\]"):
        Graph((x,), (Node(ops.Neg, (x,), VECTOR.with_shape([5])),)).verify()


def test_a_new_attribute_with_a_default_changes_no_key(monkeypatch):
    def stored(matmul):
        a, b = (parameter(TensorType(DType.FLOAT32, (4, 4))) for _ in "ab")
        graph = Graph((a, b), (matmul(a, b), ops.Exp(matmul(b, a)), matmul(a, a) + b))
        return document.encode(canonicalise(graph)[0])

    old = stored(ops.MatMul())
    monkeypatch.setitem(Op.registry, "MatMul", ops.MatMul)  # to be put back

    class MatMul(ops.MatMul, pattern=Pattern.CONTRACTION):
        saturates: bool = False

    assert stored(MatMul()) == old
    assert document.encode(document.decode(old)[0]) == old
    new = stored(MatMul(saturates=True))
    assert MatMul(saturates=True) in {node.op for node in document.decode(new)[0].nodes}
    monkeypatch.undo()
    with pytest.raises(FarmError, match=r"(?s)saturates.*upgrade"):
        document.decode(new)
