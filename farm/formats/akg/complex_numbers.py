"""complex64, which a graph holds as float32 with a last axis of 2: the same bytes."""

from __future__ import annotations

from collections.abc import Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats.akg.call import Call, Table, at_least_1d
from farm.formats.akg.document import Tensor
from farm.formats.converters import Converters
from farm.ir import Node, broadcast_shapes

CONVERTERS: Table = Converters()

# Whether the operands are complex, and whether the result is.
_KINDS = {"Complex": (False, True), "CReal": (True, False), "CImag": (True, False)}
# These ops treat the real and imaginary parts alike, so their ordinary converters work.
_PARTWISE = ("Add", "TensorAdd", "AddN", "Sub", "Neg", "Reshape", "BroadcastTo", "Assign", "InplaceAssign")


def check_use(op: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Check that the op is given complex tensors exactly where it expects them. Graph types cannot tell."""
    partwise = op in _PARTWISE and any(tensor.is_complex for tensor in operands)
    for tensors, expected in zip((operands, results), _KINDS.get(op, (partwise, partwise)), strict=True):
        for tensor in tensors:
            if tensor.is_complex != expected:
                kind = "complex64" if expected else "real"
                raise FarmError(f'"{tensor.tensor_name}" is {tensor.data_type}, and must be {kind}')


@CONVERTERS.add("Complex")
def join(call: Call, real: Node, imaginary: Node) -> Node:
    shape = broadcast_shapes(at_least_1d(real).shape, imaginary.shape)
    parts = (ops.reshape(ops.broadcast(x, shape), (*shape, 1)) for x in (real, imaginary))
    return ops.concatenate(len(shape), *parts)


@CONVERTERS.add("CReal", "CImag")
def part(call: Call, x: Node) -> Node:
    return ops.reshape(ops.cut(x, {x.rank - 1: (int(call.name == "CImag"), 1, 1)}), x.shape[:-1])
