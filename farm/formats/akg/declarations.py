"""Converting a composite op from its declaration.

The steps are the same for all: convert the operands from their device layouts, run the op's checks, build the
results, convert them to their declared layouts, and record any in-place writes.
"""

from __future__ import annotations

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from farm import ops
from farm.errors import FarmError
from farm.formats.akg.call import Call, at_least_1d, fill_unstated
from farm.ir import Node, Pattern

DEFAULT = "DefaultFormat"
_PLAIN = (None, DEFAULT, "ND", "NCHW", "NCDHW")
# A tensor in one of these formats is used as stored, and attributes refer to its stored axes. It is
# converted only if the file also gives its `ori_shape`.
_TRANSPOSED = ("NHWC", "HWCN", "NDHWC", "ChannelLast")


@dataclass(frozen=True)
class Use:
    """A call, with its operands by name and converted from their device layouts."""

    call: Call
    operands: dict[str, Node]
    formats: dict[str, str]  # `DEFAULT` unless an operand is still transposed
    is_converted: bool  # whether the first operand was converted from a device layout

    @property
    def first(self) -> Node:
        """The first operand, whose axes the attributes refer to."""
        return at_least_1d(next(iter(self.operands.values())))


Check: TypeAlias = Callable[[Use], None]
Build: TypeAlias = Callable[[Use], Sequence[Node]]


@dataclass(frozen=True)
class Declaration:
    operands: str  # their names, in order
    build: Build
    checks: Sequence[Check] = ()
    assigns: str = ""  # for each output in turn, the operand that it is also written to, or "-"
    assigns_if: str = ""  # if given, `assigns` applies only when this attribute is true
    is_elementwise: bool = False

    def convert(self, call: Call, operands: Sequence[Node]) -> Sequence[Node]:
        names = self.operands.split()
        if len(operands) != len(names):
            raise FarmError(f"the number of operands is {len(operands)}, and must be {len(names)}")
        layouts = set() if self.is_elementwise and _stored_alike(call, operands) else _layouts(call)
        use = Use(call, {}, {}, bool(operands) and call.formats[0] in layouts)
        for n, (name, x, format) in enumerate(zip(names, operands, call.formats, strict=True)):
            is_laid_out = format in layouts and x.rank
            use.operands[name] = ops.from_device(x, str(format), call.logical_shape(n)) if is_laid_out else x
            use.formats[name] = _label(format, layouts)
        for check in self.checks:
            check(use)
        results = self.build(use)
        assigns = self.assigns.split() if not self.assigns_if or call.attribute(self.assigns_if, bool) else []
        # An op that writes its results in place may declare only its first output.
        if len(call.results) not in (len(results), 1 if assigns else None):
            raise FarmError(f"it names {len(call.results)} outputs, but gives {len(results)}")

        def stored(x: Node, format: str | None) -> Node:
            return ops.to_device(x, str(format)) if format in layouts else x

        for name, result in zip(assigns, results, strict=False):
            if name != "-":
                call.assign(n := names.index(name), stored(result, call.formats[n]))
        outputs = [stored(x, format) for x, format in zip(results, call.result_formats, strict=False)]
        for n, (x, declared) in enumerate(zip(outputs, call.results, strict=True)):
            if not x.type.size == declared.size == 1:  # `[]` and `[1]` are both scalars
                problem = f"output {n} is {x.type}, but is declared as {declared}"
                ops.check_shape(x.type, fill_unstated(declared.shape, x.shape), problem)
        given, label = use.formats[names[0]], _label(call.result_formats[0], layouts)
        if given != label and results[0].shape == use.first.shape and use.first.rank > 2:
            raise FarmError(f"output 0 is {given}, but is declared as {call.result_formats[0]}")
        return outputs


def _layouts(call: Call) -> set[str | None]:
    """The formats in this call whose tensors must be converted."""
    described = {format for format, shape in zip(call.formats, call.original_shapes, strict=True) if shape}
    labels = {*_PLAIN, *(format for format in _TRANSPOSED if format not in described)}
    return {*call.formats, *call.result_formats} - labels


def _label(format: str | None, layouts: set[str | None]) -> str:
    return format if format in _TRANSPOSED and format not in layouts else DEFAULT


def _stored_alike(call: Call, operands: Sequence[Node]) -> bool:
    """Whether all non-scalar operands and the results share a layout, so that none needs converting."""
    tensors = [
        (x.shape, format) for x, format in zip(operands, call.formats, strict=True) if x.type.size != 1
    ]
    return len(set(tensors)) == 1 and set(call.result_formats) == {tensors[0][1]}


def composite(
    op: type[ops.Composite],
    *checks: Check,
    operands: str = "",
    assigns: str = "",
    assigns_if: str = "",
    **attributes: Callable[[Use], Any],
) -> Declaration:
    """Declare a MindSpore op that maps onto the composite `op`.

    By default it takes the same operands as `op`, and must have an attribute for each of `op`'s fields.
    `operands` gives another list of operands, and `attributes` gives functions that compute fields.
    """

    hints = typing.get_type_hints(op)
    fields = {name: hint for name, hint in hints.items() if typing.get_origin(hint) is not typing.ClassVar}

    def build(use: Use) -> Sequence[Node]:
        values = {
            name: attributes[name](use) if name in attributes else use.call.attribute(name, hint)
            for name, hint in fields.items()
            if name != "output"
        }
        inputs = [use.operands[name] for name in op.operands]
        if "output" not in fields:
            return [op(**values)(*inputs)]
        return [op(**values | {"output": n})(*inputs) for n in range(len(op.results))]

    names = operands or " ".join(op.operands)
    return Declaration(names, build, checks, assigns, assigns_if, op.pattern is Pattern.ELEMENTWISE)


def same_formats(use: Use) -> None:
    formats = {name: format for name, format in use.formats.items() if use.operands[name].type.size != 1}
    if len(set(formats.values())) > 1:
        listed = ", ".join(f"{name} is {format}" for name, format in formats.items())
        raise FarmError(f"its operands must all have the same format, but {listed}")


def supported_formats(*supported: str) -> Check:
    """A check of the first operand's format. A layout that has been converted counts as `DEFAULT`."""

    def check(use: Use) -> None:
        name, format = next(iter(use.formats.items()))
        if format not in supported:
            raise FarmError(f"the format of {name} is {format}, and must be {' or '.join(supported)}")

    return check
