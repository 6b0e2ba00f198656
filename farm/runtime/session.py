"""Sessions: a program's state between runs. The bytecode keeps it, in a machine's registers."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from farm.errors import FarmError
from farm.ir import Array
from farm.runtime.machine import A, Machine

if TYPE_CHECKING:
    from farm.runtime.program import Program


class Session:
    """The state that a program carries from one run to the next. One thread may use it at a time."""

    def __init__(self, program: Program, _machine: Machine | None = None) -> None:
        self._program, self._in_use = program, threading.Lock()
        self._machine = _machine or program._new_machine()

    @property
    def length(self) -> int:
        """How many rows the caches that grow hold: for a language model, the tokens so far."""
        machine = self._machine
        return machine.registers[machine.bytecode.layout.length]

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Take one step, as `Program.run` does. No state goes in or comes out."""
        with self._alone():
            machine = self._machine
            outputs = self._program._run(inputs, out, machine)
            # Python has now handled any signal that came while the kernels ran.
            machine.start(machine.bytecode.entries.commit)
        return outputs

    def reset(self) -> None:
        """Start again, with empty caches and all other state zero."""
        with self._alone():
            self._machine = self._program._new_machine()

    def truncate(self, length: int) -> None:
        """Cut the caches back to their first `length` rows, as if the later tokens had never come."""
        if isinstance(length, bool) or not isinstance(length, int | np.integer) or abs(int(length)) >= 2**63:
            raise FarmError(
                f"the length must be a whole number from 0 to the session's {self.length}, not {length!r}"
            )
        with self._alone():
            self._machine.registers[A] = int(length)
            self._machine.start(self._machine.bytecode.entries.truncate)

    def copy(self) -> Session:
        """An independent session in the same state, for example after a prompt that several share."""
        with self._alone():
            twin = self._machine.twin()
            twin.start(twin.bytecode.entries.copy)
        return Session(self._program, twin)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Session:
        return self.copy()

    def _alone(self) -> threading.Lock:
        """The lock to hold. Only a `with` on the lock itself releases it wherever an interrupt falls."""
        if self._in_use.locked():
            raise FarmError(
                "another thread is using this session", hint="give each thread its own, or a copy"
            )
        return self._in_use
