"""Tables of converters. A converter is a small function that writes one of a format's ops with ours."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from farm import ops
from farm.errors import FarmError

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

MAX_LISTED = 5


class Converters(Generic[Result]):
    """Converters by op name. Where the tables that are merged share a name, the last one wins.

    A converter takes its format's context, then the operands. Those with a default are optional.
    """

    def __init__(self, *tables: Converters[Result]) -> None:
        self._functions: dict[str, Callable[..., Result]] = {}
        for table in tables:
            self._functions |= table._functions

    def __contains__(self, op: str) -> bool:
        return op in self._functions

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __getitem__(self, op: str) -> Callable[..., Result]:
        return self._functions[op]

    def add(self, *names: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self._functions |= dict.fromkeys(names, function)
            return function

        return register

    def check_supported(self, uses: Iterable[tuple[str, str]]) -> None:
        """Raise one error that lists every (op, node name) pair whose op has no converter."""
        unknown: dict[str, list[str]] = {}
        for op, node in uses:
            if op not in self._functions:
                unknown.setdefault(op, []).append(node)
        if unknown:
            raise FarmError(
                f"unsupported op{'s' * (len(unknown) > 1)}: {', '.join(unknown)}",
                details=[f"{op}: {quoted(nodes)}" for op, nodes in unknown.items()],
            )

    def convert(self, op: str, context: object, operands: Sequence[object]) -> Result:
        function = self._functions[op]
        code = function.__code__
        named, variadic = code.co_argcount - 1, code.co_flags & inspect.CO_VARARGS
        required = named - len(function.__defaults__ or ())
        if len(operands) < required or (len(operands) > named and not variadic):
            count = (
                f"at least {required}"
                if variadic
                else f"{required} to {named}"
                if named > required
                else named
            )
            raise FarmError(f"the number of operands is {len(operands)}, and must be {count}")
        for position, operand in enumerate(operands):
            if operand is None and not required <= position < named:
                raise FarmError(f"operand {position} is left out, but is not optional")
        return function(context, *operands)


def axes_or_all(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """The axes, sorted and non-negative. An empty list means every axis, as it does in most formats."""
    return ops.axes_of(axes or range(rank), rank)


def quoted(names: Sequence[str]) -> str:
    """The first few of `names`, for a message."""
    rest = len(names) - MAX_LISTED
    return ", ".join(f'"{name}"' for name in names[:MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")
