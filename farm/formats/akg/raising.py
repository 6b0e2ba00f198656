"""Raising: translating a graph of our ops back into MindSpore's, for `farm convert`.

Most nodes become one op. A graph that writes `w - g * 0.5` over its input `w` becomes:

    Mul(g, constant = 0.5) -> Mul        a constant is an operand with a value, and not an op
    Sub(w, Mul) -> new
    Assign(w, new) -> assigned           an alias becomes an Assign, after all other ops

A node that MindSpore has no op for is an error. The caller may then expand composite ops and try again.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farm import ops
from farm.errors import FarmError
from farm.formats.akg.document import GraphKernel, Operation, Tensor
from farm.ir import Dim, DType, Graph, Node, Op
from farm.ir.dims import substitute
from farm.ir.document import positional_symbols

_RENAMED = {
    "Rem": "Mod",
    "Acos": "ACos",
    "And": "BitwiseAnd",
    "Or": "BitwiseOr",
    "Xor": "BitwiseXor",
    "Not": "Invert",
}
_LOGICAL = (ops.And, ops.Or, ops.Xor, ops.Not)
_SCANS = {ops.Combine.ADD: "CumSum", ops.Combine.MULTIPLY: "CumProd"}


class Names:
    """Makes names unique, by adding a number to one that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 0)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}.{self._uses[wanted]}"
        self._uses[name] = 0
        return name


def raise_graph(graph: Graph, parameter_names: Sequence[str], output_names: Sequence[str]) -> GraphKernel:
    """Describe `graph` in MindSpore's ops. Its weights become ordinary inputs."""
    writer = _Writer(graph, Names((*parameter_names, *output_names)))
    inputs = [writer.input(node, name) for node, name in zip(graph.parameters, parameter_names, strict=True)]
    targets = dict(graph.aliases)
    names = [writer.names.fresh("new") if n in targets else name for n, name in enumerate(output_names)]
    output_named = dict(zip(graph.outputs, names, strict=True))
    for node in graph.nodes:
        writer.add(node, output_named.get(node))
    results = [writer.output(node, name) for node, name in zip(graph.outputs, names, strict=True)]
    # The stores come last, so every op has read the old values.
    for output, target in graph.aliases:
        destination = graph.inputs[target]
        fake = writer.tensor(destination, writer.names.fresh("assigned"))
        results[output] = writer.emit("Assign", [writer.tensors[destination], results[output]], {}, fake)
    return GraphKernel(results, [[x] for x in inputs], writer.operations, version=1)


class _Writer:
    def __init__(self, graph: Graph, names: Names) -> None:
        self.symbols, self.names = positional_symbols(graph), names
        self.tensors: dict[Node, Tensor] = {}
        self.operations: list[Operation] = []

    def tensor(self, node: Node, name: str) -> Tensor:
        tensor = Tensor(name, node.dtype.value, _shape(node), "DefaultFormat")
        if -1 in tensor.shape:
            tensor.symbolic_shape = [str(substitute(dim, self.symbols)) for dim in node.shape]
        return tensor

    def input(self, node: Node, name: str) -> Tensor:
        self.tensors[node], port = self.tensor(node, name), self.tensor(node, name)
        if port.symbolic_shape:
            port.range = [ops.dim_range(dim) for dim in node.shape]
        return port

    def output(self, node: Node, name: str) -> Tensor:
        """The tensor for an output. If its value is a constant or has another name, a Reshape renames it."""
        if (value := self.tensors[node]).tensor_name == name and value.value is None:
            return value
        return self.emit("Reshape", [value], {"shape": _shape(node)}, self.tensor(node, name))

    def emit(self, op: str, operands: list[Tensor], attributes: Mapping[str, Any], result: Tensor) -> Tensor:
        self.operations.append(Operation(op, [result], [[x] for x in operands], dict(attributes)))
        return result

    def add(self, node: Node, name: str | None) -> None:
        if isinstance(node.op, ops.Constant):
            self.tensors[node] = self._constant(node, node.op.value)
        else:
            op, operands, attributes = _mindspore_op(node)
            result = self.tensor(node, name or self.names.fresh(node.name or op))
            self.tensors[node] = self.emit(op, [self.tensors[x] for x in operands], attributes, result)

    def _constant(self, node: Node, value: float) -> Tensor:
        tensor = self.tensor(node, self.names.fresh("constant"))
        if math.isfinite(value):
            tensor.value = bool(value) if node.dtype is DType.BOOL else value
            return tensor
        # JSON cannot spell infinity or NaN, so they are written as a division by zero.
        dividend = 0.0 if math.isnan(value) else math.copysign(1, value)
        return self.emit("RealDiv", [self._constant(node, dividend), self._constant(node, 0.0)], {}, tensor)


def _shape(node: Node) -> list[int]:
    return [dim if isinstance(dim, int) else -1 for dim in node.shape] or [1]


def _fixed(op: Op, dims: Iterable[Dim]) -> list[int]:
    sizes = list(dims)
    if unknown := [dim for dim in sizes if not isinstance(dim, int)]:
        raise FarmError(f"MindSpore has no {op.name} by the unknown size {unknown[0]}")
    return list(ops.static(*sizes))


def _mindspore_op(node: Node) -> tuple[str, Sequence[Node], dict[str, Any]]:
    """MindSpore's op for a node, with its operands and attributes."""
    operands = node.inputs
    match op := node.op:
        case ops.Function() if op in _LOGICAL and node.dtype is DType.BOOL:
            return f"Logical{op.name}", operands, {}
        case ops.Function() if op == ops.Div and node.dtype.is_float:
            return "RealDiv", operands, {}
        case ops.Function() | ops.Select() | ops.Sigmoid() | ops.GeLU(approximate=True):
            return _RENAMED.get(op.name, op.name), operands, {}
        case ops.Cast():
            return "Cast", operands, {"dst_type": node.dtype.value}
        case ops.Reshape():
            return "Reshape", operands, {"shape": _shape(node)}
        case ops.Broadcast():
            return "BroadcastTo", operands, {"shape": _shape(node)}
        case ops.Transpose():
            return "Transpose", operands, {"perm": list(op.permutation)}
        case ops.Slice() if set(op.steps) == {1} and -1 in _shape(node):
            return "Slice", operands, {"begin": _fixed(op, op.starts), "size": _shape(node)}
        case ops.Slice():
            return "StridedSlice", operands, _strided(op)
        case ops.Pad() if isinstance(fill := operands[1].op, ops.Constant) and math.isfinite(fill.value):
            widths = {"head": _fixed(op, op.before), "tail": _fixed(op, op.after)}
            return "PadAkg", operands[:1], {**widths, "pad_val": fill.value}
        case ops.Concat():
            return "Concat", operands, {"axis": op.axis}
        case ops.Gather():
            checked = {"check_indices": True} if op.out_of_range is ops.OutOfRange.ERROR else {}
            return "Gather", operands, {"axis": op.axis, **checked}
        case ops.Reduction():
            return (
                op.name,
                operands,
                {"axis": list(op.axes), "keep_dims": op.keep_dims, "skip_mode": not op.axes},
            )
        case ops.Softmax():
            return op.name, operands, {"axis": list(op.axes)}
        case ops.MatMul():
            name = "MatMul" if node.rank == 2 else "BatchMatMul"
            return name, operands, {"transpose_a": False, "transpose_b": False, "dst_type": node.dtype.value}
        case ops.Scan() if op.combine in _SCANS:
            return _SCANS[op.combine], operands, {"axis": op.axis, "exclusive": False, "reverse": False}
    raise FarmError(f"MindSpore has no op for {op}")


def _strided(op: ops.Slice) -> dict[str, Any]:
    begin = _fixed(op, op.starts)
    end = [
        start + step * count for start, step, count in zip(begin, op.steps, _fixed(op, op.shape), strict=True)
    ]
    # A negative end would count from the axis's end; the mask says to run to the edge.
    masks = dict.fromkeys(("begin_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    masks["end_mask"] = sum(1 << axis for axis, stop in enumerate(end) if stop < 0)
    return {"begin": begin, "end": end, "strides": list(op.steps), **masks}
