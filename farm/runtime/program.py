"""Programs: loaded bundles."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from farm.errors import FarmError, GpuUnavailable, located
from farm.ir import Array
from farm.ir.lazy import cached_property
from farm.runtime.bundle import Bundle
from farm.runtime.bytecode import Bytecode
from farm.runtime.interface import ArrayPort, Interface, TensorInfo
from farm.runtime.machine import CpuMachine, Executable, Machine
from farm.runtime.memory import on_huge_pages
from farm.runtime.seeds import RunKeys
from farm.runtime.session import Session
from farm.runtime.targets import TARGETS, VARIANTS, Target, baseline_of, best_target, target_named
from farm.runtime.threads import thread_count

if TYPE_CHECKING:
    from farm.runtime.cuda.executable import GpuExecutable


class Program:
    """A compiled graph with its weights. `farm.compile` and `farm.load` make one."""

    def __init__(self, bundle: Bundle, threads: int | None = None, seed: int | None = None) -> None:
        self._bundle, self._keys, self._threads = bundle, RunKeys(seed), thread_count(threads)
        self._has_state = bool(bundle.signature.state)
        # A run pops a machine and puts it back. Both steps are atomic, so a fork has no lock to copy.
        self._idle: list[tuple[Machine, Interface]] = []
        self._uploading = threading.Lock()  # a GPU may have no room for the weights twice

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        """The `dtype` and `shape` of each input, by name, in the source's order."""
        return {port.name: ArrayPort(port).info for port in self._bundle.bytecode.inputs}

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        """The `dtype` and `shape` of each output, by name, in the source's order."""
        return {port.name: ArrayPort(port).info for port in self._bundle.bytecode.outputs}

    @property
    def target(self) -> str:
        """The name of the target that it runs with. It is an error if this machine runs none of them."""
        return baseline_of(self._target).name

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Compute the outputs, which are the caller's to keep. Several threads may call this at once.

        `out` gives arrays to write some of the outputs into. An input that the graph assigns to is updated in
        place and returned. If it is read-only, it stays as it is, and a new array is returned. On a GPU, the
        inputs and `out` may also be tensors that are there already.
        """
        if self._has_state:
            raise FarmError("the program has state", hint="call program.session(), and run that")
        return self._run(inputs, out, None)

    def session(self) -> Session:
        """A new session, whose state is zeros. Sessions share the weights, and can run at once."""
        return Session(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a bundle that `farm.load` reads."""
        self._bundle.write(path)

    def _run(self, inputs: Any, out: Any, session: Machine | None) -> dict[str, Array]:
        """A session's machine borrows the working memory of an idle one."""
        if self._bundle.file:
            self._bundle.file.check()
        idle, interface = taken = self._take_machine()
        is_reusable = False  # not after an interrupt, which may have fallen inside a request
        if session:
            session.take_working_memory(idle)
        try:
            results = interface.run(session or idle, inputs, out)
            is_reusable = True
        except FarmError:
            is_reusable = True
            raise
        finally:
            if session:
                idle.take_working_memory(session)
            if is_reusable:
                self._idle.append(taken)
        return results

    @cached_property
    def _target(self) -> Target:
        """The target or variant, chosen on first use, so that a program for another machine can be saved."""
        return _choose_target(self._bundle.code)

    @cached_property
    def _bytecode(self) -> Bytecode:
        if not self._target.is_gpu:
            return self._bundle.bytecode
        from farm.runtime.assembler import assemble

        return assemble(self._bundle.plan, self._bundle.signature, self._bundle.abi, for_gpu=True)

    def _take_machine(self) -> tuple[Machine, Interface]:
        try:
            return self._idle.pop()
        except IndexError:
            pass  # so that an error in making a machine is not chained to this one
        if not self._target.is_gpu:
            return self._new_machine(), Interface(self._bundle, self._bytecode, self._keys)
        from farm.runtime.cuda.arrays import GpuInterface

        return self._new_machine(), GpuInterface(self._bundle, self._bytecode, self._keys)

    def _new_machine(self) -> Machine:
        if not self._target.is_gpu:
            return CpuMachine(self._executable, self._threads)
        from farm.runtime.cuda.device import device
        from farm.runtime.cuda.machine import GpuMachine

        with device().current(), self._uploading:  # a forked child is refused before it waits
            return GpuMachine(self._bytecode, self._gpu_executable)

    @cached_property
    def _executable(self) -> Executable:
        return Executable(self._bytecode, self._bundle.linked(self._target), self._bundle.weights)

    @cached_property
    def _gpu_executable(self) -> GpuExecutable:
        from farm.runtime.cuda.executable import GpuExecutable

        bundle = self._bundle
        return GpuExecutable(bundle.plan, bundle.code[self._target.name].kernels, bundle.weights)


def _choose_target(names: Collection[str]) -> Target:
    """A GPU if this machine has one that runs the code, or else the CPU."""
    gpus = {name: TARGETS[name] for name in names if name in TARGETS and TARGETS[name].is_gpu}
    if not gpus:
        return best_target(names)
    from farm.runtime.cuda.device import device

    try:
        with device().current():  # a GPU in exclusive use refuses only now
            return device().best_target(gpus.values())
    except GpuUnavailable as refusal:
        try:
            return best_target(names)
        except FarmError as on_cpu:
            refusal.details += [on_cpu.message, *on_cpu.details]
        refusal.hint = refusal.hint or "to run it on this CPU, build it with --target host"
        raise


def _named_target(name: str, names: Collection[str]) -> Target:
    if name == "host":
        return best_target(names)
    if name not in names:
        raise FarmError(f'the code is built for {", ".join(names)}, and not for "{name}"')
    target = VARIANTS.get(name) or target_named(name)
    if not target.is_gpu:
        try:
            return best_target([name])
        except FarmError as error:
            if len(names) > 1:
                error.hint = "name no target, and the best one that this machine runs is taken"
            raise
    from farm.runtime.cuda.device import device

    return device().best_target([target])


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    target: str | None = None,
    seed: int | None = None,
) -> Program:
    """Load a bundle, to run with `target`, or else with the best of its targets that this machine supports.

    A named target runs as it is, without its variants.
    `threads` defaults to FARM_THREADS, and then to the CPUs that this process may use.
    `seed` makes the random ops give the same sequence of runs each time.
    """
    bundle = Bundle.read(path)
    with located(source=os.fspath(path)):
        chosen = _choose_target(bundle.code) if target is None else _named_target(target, bundle.code)
    program = Program(bundle if chosen.is_gpu else placed_for_cpu(bundle), threads, seed)
    program._target = chosen
    return program


def placed_for_cpu(bundle: Bundle) -> Bundle:
    """A mapped bundle, with its weights on huge pages if it has state, as each step streams all of them."""
    weights = on_huge_pages(bundle.weights) if bundle.signature.state else bundle.weights
    return bundle if weights is bundle.weights else replace(bundle, weights=weights, file=None)
