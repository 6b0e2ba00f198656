"""Plans: the instructions that call the kernels. They are stored in the database and in bundles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import msgspec

from farm.ir import DType, Symbol
from farm.ir.reasons import Reason
from farm.ir.state import RANDOM_KEY, State
from farm.versions import Format, read_json

# A number, or an expression over `s0`, `s1`...: the symbols of the graph's document, in order.
DimText: TypeAlias = int | str
_NAMES_SHOWN = 4


class Space(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    ARENA = "arena"
    CELL = "cell"  # memory of its own, which grows while the routine runs


class Buffer(msgspec.Struct, frozen=True, array_like=True):
    """Memory without a shape, so that a reshape costs no instruction."""

    space: Space
    index: int
    offset: DimText = 0  # in bytes, and only into a cell


class _Tagged(msgspec.Struct, frozen=True, tag=str.lower, tag_field="op"):
    pass


def _place(nodes: tuple[str, ...]) -> str:
    """The start of a message about these nodes."""
    names = ", ".join(f'"{name}"' for name in nodes[:_NAMES_SHOWN])
    rest = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
    return f"{'node' if len(nodes) == 1 else 'nodes'} {names}{rest}" if nodes else ""


class Launch(_Tagged, frozen=True):
    kernel: str  # a scope's hash as the scheduler writes it, and a kernel's once the plan is linked
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]  # one that the kernel writes in place is its input's buffer again
    dims: tuple[DimText, ...]
    nodes: tuple[str, ...]  # the user's names, for messages and profiles
    flops: DimText = 0  # for profiles, as `farm.ops.cost` counts them
    traffic: DimText = 0
    # True if a target's variants speed the kernel up. Other launches are stored without the field.
    has_variants: bool | msgspec.UnsetType = msgspec.UNSET

    @property
    def place(self) -> str:
        return _place(self.nodes)


class Reserve(_Tagged, frozen=True):
    """Grow a cell, keeping its contents, until `size` bytes follow the buffer's offset."""

    buffer: Buffer
    size: DimText


class Swap(_Tagged, frozen=True):
    """Two cells exchange their memory."""

    first: int
    second: int


class Load(_Tagged, frozen=True):
    """Read an int64, which dimensions can then call `SYMBOL`."""

    SYMBOL: ClassVar[str] = "loaded"
    buffer: Buffer


LOADED = Symbol(Load.SYMBOL, -(2**63))


class Limit(NamedTuple):
    """`smaller` must be at most `larger`. If not, the message is `problem`, filled with `shown`."""

    smaller: DimText
    larger: DimText
    problem: str
    shown: tuple[DimText, ...]


class Require(_Tagged, frozen=True):
    """Fail unless a size is within these limits."""

    size: DimText
    low: DimText
    high: DimText | None
    nodes: tuple[str, ...]
    problem: str | msgspec.UnsetType = msgspec.UNSET  # a message, in which "{}" stands for the size
    shown: tuple[DimText, ...] | msgspec.UnsetType = msgspec.UNSET  # or else for each of these

    @property
    def place(self) -> str:
        return _place(self.nodes)

    def limits(self) -> Iterator[Limit]:
        for is_upper, bound in ((False, self.low), (True, self.high)):
            if bound is not None:
                side = "most" if is_upper else "least"
                plain = f"a size that the data gives is {{}}, but must be at {side} {{}}"
                shown = (self.shown or (self.size,)) if self.problem else (self.size, bound)
                pair = (self.size, bound) if is_upper else (bound, self.size)
                yield Limit(*pair, self.problem or plain, shown)


class Assign(_Tagged, frozen=True):
    """Give symbols new values, all at once."""

    values: dict[str, DimText]


class Label(_Tagged, frozen=True):
    number: int


class Jump(_Tagged, frozen=True):
    label: int
    unless: tuple[Buffer, int] | None = None  # the int64 in this buffer has this value


Instruction: TypeAlias = Launch | Reserve | Swap | Load | Require | Assign | Label | Jump


class Routine(msgspec.Struct, frozen=True):
    """Instructions, and the size in bytes of each slot of the arena. Slots lie end to end."""

    instructions: tuple[Instruction, ...] = ()
    arena: tuple[DimText, ...] = ()

    @property
    def launches(self) -> list[Launch]:
        return [x for x in self.instructions if isinstance(x, Launch)]

    @property
    def kernels(self) -> list[str]:
        """Each once, in the order of their first launches."""
        return list(dict.fromkeys(launch.kernel for launch in self.launches))


class Tensor(msgspec.Struct, frozen=True):
    dtype: DType
    shape: tuple[DimText, ...]


class Result(msgspec.Struct, frozen=True):
    """Where an output is after a run: in the output of its own position, over an input, or in a cell."""

    tensor: Tensor
    buffer: Buffer


class StoredWeight(msgspec.Struct, frozen=True):
    """A weight of `main`: one of the graph's own (WEIGHT) as it is, or an OUTPUT of `init`."""

    tensor: Tensor
    origin: Buffer


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    """`init` runs once, on the client: its WEIGHT buffers are the graph's weights, and it has no symbols.

    `main` runs for each request: its WEIGHT buffers are `weights`, which the bundle stores.
    """

    version: Literal[1]
    symbols: tuple[tuple[int, int | None], ...]  # the exact range of each
    inputs: tuple[Tensor, ...]
    outputs: tuple[Result, ...]
    weights: tuple[StoredWeight, ...]
    init: Routine
    main: Routine
    requires: tuple[str, ...] = ()  # features of `FORMAT`; `version` is then `FORMAT.version_for(requires)`

    def named_symbols(self) -> dict[str, Symbol]:
        return {f"s{n}": Symbol(f"s{n}", *limits) for n, limits in enumerate(self.symbols)}


FORMAT: Format[Callable[[bytes], Plan]] = Format("plan format", {1: msgspec.json.Decoder(Plan).decode})


def read_plan(data: bytes) -> Plan:
    """Decode a stored plan of any version that this release reads."""
    return read_json(FORMAT, data)


class Signature(msgspec.Struct, frozen=True):
    """The user's names for a plan's symbols, inputs and outputs, by position."""

    symbols: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    complex_names: tuple[str, ...] = ()  # complex64 to the user, and pairs of float32 in the plan
    unused_inputs: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET  # a caller may still pass these
    state: State | msgspec.UnsetType = msgspec.UNSET
    reasons: tuple[Reason, ...] | msgspec.UnsetType = msgspec.UNSET  # for messages about the inputs' sizes
    # For each output whose number of axes varies: that number. The plan pads its shape with leading 1s.
    ranks: dict[str, DimText] | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_random(self) -> bool:
        return RANDOM_KEY in self.inputs
