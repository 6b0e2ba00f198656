"""Bytecode that gives the symbols their values from the inputs' shapes, and refuses shapes that misfit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from farm.ir import Symbol
from farm.ir.dim_text import parse_dim
from farm.ir.dims import as_multiple
from farm.ir.reasons import Reason
from farm.runtime.assembler.builder import Builder, Operand, Value, Words, filled, listed
from farm.runtime.assembler.tensors import Named, Tensors
from farm.runtime.bytecode import Cause


class Known(NamedTuple):
    """What a session knows of a symbol."""

    value: Value
    is_set: Operand  # 0 or 1


class _Axis(NamedTuple):
    tensor: Named
    number: int
    size: Value

    def refuse(self, problem: Words, hint: str = "") -> None:
        message = [f"axis {self.number} is ", self.size, ", but ", *problem]
        self.size.code.blame(Cause.INPUT, f'input "{self.tensor.name}"', message, hint=hint)


def require_in_range(code: Builder, symbol: Symbol, value: Operand) -> None:
    code.ordered(symbol.low, value, *([] if symbol.high is None else [code.dim(symbol.high)]))


def check_inputs(
    code: Builder, tensors: Tensors, shapes: Sequence[Sequence[Value]], known: Mapping[Symbol, Known]
) -> None:
    """A symbol takes its value from the first axis that is a multiple of it, and other axes must agree.

    One that only the run can tell starts as 0.
    """
    sources: dict[Symbol, tuple[_Axis, int]] = {}
    dependent = []
    for tensor, shape in zip(tensors.inputs, shapes, strict=True):
        _check_fixed_sizes(code, tensors, tensor, shape)
        for number, (dim, size) in enumerate(zip(tensor.shape, shape, strict=True)):
            axis, multiple = _Axis(tensor, number, size), as_multiple(dim)
            is_source = multiple and sources.setdefault(multiple[0], (axis, multiple[1])) == (axis, 1)
            if not (is_source or isinstance(dim, int)):
                dependent.append((axis, dim))

    for symbol in tensors.symbols.values():
        if symbol not in sources:
            code.set(code.symbols[symbol], known[symbol].value if symbol in known else 0)
            continue
        axis, factor = sources[symbol]
        code.set(value := code.symbols[symbol], axis.size // factor)
        if symbol in known:
            with code.if_equal(known[symbol].is_set, 1):
                code.equal(value, known[symbol].value)
                problem: Words = [f"the session's {tensors.text(symbol)} is ", known[symbol].value]
                axis.refuse(problem, hint="reset the session, or start another")
        require_in_range(code, symbol, value)
        axis.refuse([tensors.limits(symbol)])

    def origin(symbol: Symbol) -> Words:
        if symbol not in sources:
            return ["the session's length of ", code.symbols[symbol]]
        axis, _ = sources[symbol]
        return [f'axis {axis.number} of input "{axis.tensor.name}"']

    for axis, dim in dependent:
        code.equal(axis.size, expected := code.dim(dim))
        _, *origins = chain.from_iterable((" and ", *origin(symbol)) for symbol in dim.symbols)
        axis.refuse([f"{tensors.text(dim)} is ", expected, ", from ", *origins])


def _check_fixed_sizes(code: Builder, tensors: Tensors, tensor: Named, shape: Sequence[Value]) -> None:
    if fixed := [(dim, size) for dim, size in zip(tensor.shape, shape, strict=True) if isinstance(dim, int)]:
        for dim, size in fixed:
            code.equal(size, dim)
        expected = ", ".join(str(tensors.text(dim)) for dim in tensor.shape)
        message = [f"expected shape [{expected}], but got ", *listed(shape)]
        code.blame(Cause.INPUT, f'input "{tensor.name}"', message)


def explain(code: Builder, reasons: Sequence[Reason], shapes: Mapping[str, Sequence[Value]]) -> None:
    """Stop for the first node that cannot take the inputs' sizes."""
    for reason in reasons:
        if all(axis < len(shapes.get(name, ())) for name, axis in reason.axes):
            symbols = {f"a{n}": Symbol(f"a{n}", 0) for n in range(len(reason.axes))}
            code.symbols |= zip(symbols.values(), (shapes[x][axis] for x, axis in reason.axes), strict=True)
            code.forget()
            dims = [code.dim(parse_dim(text, symbols)) for text in reason.dims]
            code.equal(dims[0], dims[1])
            code.blame(Cause.DATA, f'node "{reason.node}"', filled(reason.problem, dims))
