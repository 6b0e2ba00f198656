"""Bytecode: all that a program does around its kernels, as code for the runner's register machine.

It checks sizes, grows memory, keeps a session's state and launches the kernels. A loader, whether this
package or farm.c, only fills in addresses and serves `Request`s. docs/reference/bundles.md is the contract.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, TypeAlias

import msgspec


class Register(IntEnum):
    """The first registers. Up to `COUNTER`, they are the runner's `abi.Frame`."""

    PARALLEL = 0
    THREADS = 1
    SCRATCH = 2
    SCRATCH_SIZE = 3
    SCRATCH_NEEDED = 4
    MATH = 5
    POOL = 6
    CODE = 7
    REGISTERS = 8
    COUNTER = 9
    REQUEST = 10
    A = 11  # a request's operands and results
    B = 12
    C = 13


class Request(IntEnum):
    """What the code asks of its loader when it returns. The loader then resumes at the next instruction."""

    DONE = 0
    OUTPUT = 1  # the shape of output A is known: set its address
    SEED = 2  # A = a seed for the random ops, and B = the number of this run
    ALLOCATE = 3  # A = the address of A bytes of working memory
    ALLOCATE_STATE = 4  # A = the address of A zero bytes, which the session owns
    FREE = 5  # the block at A, of either kind, unless A is 0
    COPY = 6  # C bytes from B to A
    # Only the code for a GPU, which is never stored, makes these two:
    RUN_PLAN = 7  # run the plan on the arguments, and update the symbols among them
    FIND_CELL = 8  # A = the address of the plan's cell A


class Cause(IntEnum):
    INPUT = 0  # the code at `Entries.explain` may add a line to the message
    DATA = 1
    STATE = 2
    SPOILT = 3  # the session must be reset


class Tally(NamedTuple):
    """What timed code adds up for a kernel. Each kernel's registers follow the `Register`s, in turn."""

    calls: int
    nanoseconds: int
    flops: int
    traffic: int


Text: TypeAlias = tuple[str | int, ...]  # a number stands for the value of that register


class _Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class Fault(_Record, frozen=True):
    """Why the code stopped, if it did so after the previous fault's `last` instruction and by this one's."""

    last: int
    cause: Cause
    place: str
    message: Text  # empty for a launch, whose status says what is wrong
    detail: Text
    hint: str


class Port(_Record, frozen=True):
    """An input or an output, as the user knows it."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a size that varies is its name, or a formula over such names
    address: int  # a register
    sizes: int  # the register that has the rank. The size of each axis of `shape` follows.


class Entries(_Record, frozen=True):
    """The instructions at which a loader may start."""

    run: int
    commit: int  # of a session's step, which until then has changed nothing that the next would notice
    explain: int
    truncate: int  # to the length in A
    copy: int  # makes a copy of a session's registers independent of the original
    main: int  # the part of `run` after its checks, for a caller that sets the arguments itself


class Layout(_Record, frozen=True):
    """Numbers of registers."""

    working: int  # those below it describe working memory, which a session only borrows
    weights: int  # the first of the weights' addresses
    kernels: int  # the first of the kernels' addresses
    arguments: int  # the plan's symbols, and then the addresses of its inputs and outputs
    length: int  # a session's


class Bytecode(_Record, frozen=True):
    code: bytes
    registers: bytes  # their first values
    entries: Entries
    layout: Layout
    has_state: bool
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    faults: tuple[Fault, ...]
