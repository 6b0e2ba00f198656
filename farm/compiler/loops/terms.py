"""Terms: the scalar formulas that a stage's loops evaluate, and the buffers that they read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from farm import ops
from farm.ir import Dim, DType, Op, Symbol
from farm.ir.dims import at_most, symbols_of
from farm.ir.lazy import cached_property
from farm.ir.target import DotProduct

# A guard is a condition, which holds where every one of its expressions is at least zero.
Guard: TypeAlias = tuple[Dim, ...]


class Axis(Symbol):
    """A loop's counter, as opposed to a dimension of the kernel."""

    typical = 0  # an extent that depends on a loop is taken at its first trip


def axis(name: str, extent: Dim) -> Symbol:
    return Axis(name, 0, extent - 1)


def extent(axis: Symbol) -> Dim:
    assert axis.high is not None
    return axis.high + 1


def unproved(conditions: Iterable[Dim]) -> Guard:
    return tuple(dict.fromkeys(condition for condition in conditions if not at_most(0, condition)))


@dataclass(frozen=True)
class Buffer:
    """One of the kernel's arguments or, with no `argument` position, part of its scratch memory."""

    name: str
    dtype: DType
    size: Dim
    argument: int | None = None
    overwrites: Buffer | None = None  # of an output that is written in place: the input under it
    panel_rows: Dim = 0  # of an input that holds a packed matrix
    is_by_panel: bool = (
        False  # of a temporary: it holds decoded panels, of which only a few need exist at once
    )

    @property
    def memory(self) -> str:
        """A name that is equal for buffers at one address."""
        return (self.overwrites or self).name


def _operator(op: Op) -> Callable[[Term, Term | float], Term]:
    return lambda left, right: apply(op, left, left.like(right))


@dataclass(frozen=True, eq=False)
class Term:
    """One scalar, as a function of loop axes. Terms share subterms, and compare by identity."""

    dtype: DType
    args: tuple[Term, ...] = field(default=(), kw_only=True)
    dims: tuple[Dim, ...] = field(default=(), kw_only=True)
    binds: tuple[Symbol, ...] = field(default=(), kw_only=True)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The term's free symbols."""
        found = dict.fromkeys([*symbols_of(self.dims), *(s for arg in self.args for s in arg.symbols)])
        return tuple(symbol for symbol in found if symbol not in self.binds)

    def like(self, value: Term | float) -> Term:
        """A number as a constant of this term's dtype."""
        return value if isinstance(value, Term) else Number(self.dtype, value)

    __add__, __sub__, __mul__ = _operator(ops.Add), _operator(ops.Sub), _operator(ops.Mul)
    __truediv__, __lshift__, __rshift__ = (
        _operator(ops.Div),
        _operator(ops.ShiftLeft),
        _operator(ops.ShiftRight),
    )
    __and__, __or__, __xor__ = _operator(ops.And), _operator(ops.Or), _operator(ops.Xor)
    __lt__ = _operator(ops.Less)

    def __gt__(self, other: Term | float) -> Term:
        return self.like(other) < self

    def __invert__(self) -> Term:
        return apply(ops.Not, self)


@dataclass(frozen=True, eq=False)
class Number(Term):
    value: float


class Position(Term):
    """The value of `dims[0]`."""


class Inside(Term):
    """Whether the guard `dims` holds."""


@dataclass(frozen=True, eq=False)
class Load(Term):
    """The element at `dims[0]`, or zero where the guard `dims[1:]` fails."""

    buffer: Buffer
    width: int = 1  # with more, it is a word of so many neighbouring elements, and aligned

    @property
    def position(self) -> Dim:
        """The offset, counted in what it loads."""
        return self.offset // self.width

    @property
    def offset(self) -> Dim:
        return self.dims[0]

    @property
    def guard(self) -> Guard:
        return self.dims[1:]


class Larger(Op):
    """A maximum in one instruction, which may lose a NaN. It exists only inside the compiler."""


class Decay(Op):
    """`Exp` of a float32 that is not positive, and 0 where that would be subnormal. It is internal too."""


@dataclass(frozen=True, eq=False)
class Apply(Term):
    op: Op


@dataclass(frozen=True, eq=False)
class Dot(Term):
    """The int32 sum of the dot products of some pairs of words: `args` is left, right, left, right..."""

    instruction: DotProduct
    bits: int  # of each of the right operand's values


class Lookup(Term):
    """`args[1]`, with the value of `args[0]` bound to a symbol: how data gets into an index."""


class Checked(Term):
    """`args[1]`; the kernel reports an index out of range if `args[0]` is true."""


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    """`args[0]`, combined over the axes that it binds, which take `dims` steps each."""

    combine: Op
    is_matmul: bool = False

    @property
    def identity(self) -> float:
        return ops.identity(ops.Maximum if self.combine == Larger() else self.combine, self.dtype)


@dataclass(frozen=True, eq=False)
class Attend(Term):
    """An element of attention's result, for a target with tensor cores. `args` are the op's operands.

    It binds the axis of the `dims[0]` keys, and the axis along which they are multiplied by a query.
    """

    op: ops.Attention


@dataclass(frozen=True)
class Store:
    """If `value` is a `Lookup`, then `offset` may use the symbol that it binds."""

    buffer: Buffer
    offset: Dim
    value: Term
    width: int = 1  # as a load's

    @property
    def position(self) -> Dim:
        return self.offset // self.width


def apply(op: Op, *args: Term) -> Term:
    if isinstance(op, ops.Cast | ops.BitCast):
        return Apply(op.dtype.computed, op, args=args)
    compares = op in (ops.Equal, ops.Less, ops.LessEqual)
    return Apply(DType.BOOL if compares else args[-1].dtype, op, args=args)


def subterms(roots: Iterable[Term]) -> list[Term]:
    """Every term under `roots`, arguments first. Recursion is safe, as `materialise` limits the depth."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for arg in term.args:
                visit(arg)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)
