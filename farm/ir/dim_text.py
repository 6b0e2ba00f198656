"""Reading a dimension from text: what `str` gives, or a formula that an exporter wrote."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce

from farm.errors import FarmError
from farm.ir.dims import Dim, at_most, ceil_divide, maximum, minimum, terms_of, total

MAX_LENGTH = 100_000
MAX_TERMS = 64  # that a product may expand to; a sum costs only as much as its text

_SIGNS = {ast.Add: 1, ast.Sub: -1}
_FUNCTIONS = {"min": minimum, "max": maximum}
_ROUNDINGS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floor": operator.floordiv,
    "ceil": ceil_divide,
    "ceiling": ceil_divide,
}


def dim_text(dim: Dim) -> int | str:
    """A dimension as a JSON value. Its symbols must be named like identifiers."""
    return dim if isinstance(dim, int) else str(dim)


def parse_dim(text: int | str, symbols: Mapping[str, Dim]) -> Dim:
    """The inverse of `dim_text`; `symbols` gives what each name stands for."""
    if isinstance(text, int):
        return text
    if text in symbols:
        return symbols[text]
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError
        return _integer(ast.parse(text, mode="eval").body, symbols)
    except (SyntaxError, ValueError, RecursionError, ZeroDivisionError):
        raise FarmError(f"{text[:80]!r} is not a dimension over the symbols {list(symbols)}") from None


def _integer(tree: ast.expr, symbols: Mapping[str, Dim]) -> Dim:
    match tree:
        case ast.Constant(value=int(value)):
            return int(value)
        case ast.Name(id=name) if name in symbols:
            return symbols[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_integer(operand, symbols)
        case ast.Call(func=ast.Name(id=name), args=[_, _, *_] as operands) if name.lower() in _FUNCTIONS:
            return reduce(_FUNCTIONS[name.lower()], [_integer(x, symbols) for x in operands])
        case ast.Call(func=ast.Name(id=name), args=[operand]) if name in _ROUNDINGS:
            return _ROUNDINGS[name](*_fraction(operand, symbols))
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return _times(_integer(left, symbols), _integer(right, symbols))
        case ast.BinOp(left=left, op=ast.FloorDiv(), right=right):
            return _integer(left, symbols) // _integer(right, symbols)
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            terms = []
            while isinstance(tree, ast.BinOp) and type(tree.op) in _SIGNS:  # a long sum needs no recursion
                terms.append(_integer(tree.right, symbols) * _SIGNS[type(tree.op)])
                tree = tree.left
            return total([_integer(tree, symbols), *terms])
    raise ValueError


def _fraction(tree: ast.expr, symbols: Mapping[str, Dim]) -> tuple[Dim, Dim]:
    """A numerator, and a denominator that is not negative."""
    if not isinstance(tree, ast.BinOp) or isinstance(tree.op, ast.FloorDiv):
        return _integer(tree, symbols), 1
    (a, b), (c, d) = _fraction(tree.left, symbols), _fraction(tree.right, symbols)
    match tree.op:
        case ast.Add() | ast.Sub():
            return _times(a, d) + _times(c, b) * _SIGNS[type(tree.op)], _times(b, d)
        case ast.Mult():
            return _times(a, c), _times(b, d)
        case ast.Div() if c != 0 and at_most(0, c):
            return _times(a, d), _times(b, c)
    raise ValueError


def _times(a: Dim, b: Dim) -> Dim:
    if len(terms_of(a)) * len(terms_of(b)) > MAX_TERMS:
        raise ValueError
    return a * b
