"""Models of one node, with seeded operands. An operand is a weight, an `Input`, or None to leave it out."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from farm.errors import FarmError
from farm.formats import read
from farm.workers.generate import generate
from tests.planner.graphs import planned

SIZES = {"b": 2, "s": 5, "p": 3}
RNG = np.random.default_rng(0)


@dataclass
class Input:
    array: np.ndarray
    dims: tuple


def given(draw, *dims, **options):
    """An input, whose dimensions may be sums of the symbols in `SIZES`."""
    shape = [sum(SIZES[x] for x in dim.split("+")) if isinstance(dim, str) else dim for dim in dims]
    return Input(draw(*shape, **options), dims)


def floats(*shape, dtype=np.float32):
    return np.asarray(RNG.normal(0, 1, shape), dtype)


def scales(*shape, dtype=np.float32):
    return np.asarray(RNG.uniform(0.01, 0.03, shape), dtype)


def integers(*shape, low=0, high=256, dtype=np.uint8):
    return np.asarray(RNG.integers(low, high, shape)).astype(dtype)


def int8(*shape):
    """Half the range, because ONNX Runtime's products saturate beyond it on a CPU without VNNI."""
    return integers(*shape, low=-64, high=64, dtype=np.int8)


def int32(*shape, low=0, high=2):
    return integers(*shape, low=low, high=high, dtype=np.int32)


def narrow(name, *shape):
    dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name.upper()))
    count = 1 << int(name[-1])
    low = 0 if name.startswith("u") else -count // 2
    return integers(*shape, low=low, high=low + count, dtype=dtype)


def model_of(nodes, operands, outputs, version=25):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.array.dtype), x.dims)
        for name, x in operands.items()
        if isinstance(x, Input)
    ]
    weights = [
        numpy_helper.from_array(np.asarray(x), name)
        for name, x in operands.items()
        if not isinstance(x, Input)
    ]
    graph = helper.make_graph(nodes, "graph", inputs, [onnx.ValueInfoProto(name=x) for x in outputs], weights)
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    feed = {name: x.array for name, x in operands.items() if isinstance(x, Input)}
    return helper.make_model(graph, opset_imports=opsets, ir_version=11), feed


def single(op, *operands, outputs=("y",), domain="com.microsoft", version=25, **attributes):
    """The model, and the values of its inputs. The node's name is "it"."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    node = helper.make_node(op, names, outputs, "it", domain=domain, **attributes)
    return model_of(
        [node],
        {name: x for name, x in zip(names, operands, strict=True) if name},
        filter(None, outputs),
        version,
    )


def refusal(case, message):
    with pytest.raises(FarmError, match=message) as caught:
        read(case[0], {})
    return caught.value


def kernels(source):
    """The documents of the kernels that a run launches."""
    plan, scopes = planned(source.graph)
    return {generate(scopes[launch.kernel])[0] for launch in plan.main.launches}
