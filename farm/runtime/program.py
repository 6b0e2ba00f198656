"""Programs: loaded bundles."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from farm.errors import FarmError, GpuUnavailable, located
from farm.ir import Array
from farm.ir.dims import evaluate
from farm.ir.lazy import cached_property
from farm.runtime.bundle import Bundle, Code, tensor_bytes, tensor_view
from farm.runtime.executable import Executable, Workspace
from farm.runtime.interface import Interface, Port, Sizes, TensorInfo
from farm.runtime.memory import ForeignArray, Recycler, address, aligned, allocate, on_huge_pages
from farm.runtime.plan import Plan, Space
from farm.runtime.seeds import RunKeys
from farm.runtime.targets import TARGETS, VARIANTS, Target, baseline_of, best_target, target_named
from farm.runtime.threads import thread_count

if TYPE_CHECKING:
    from farm.runtime.cuda.executable import GpuExecutable
    from farm.runtime.cuda.workspace import GpuWorkspace
    from farm.runtime.session import Session

_PENDING = np.empty(0)  # stands for an output until the run has told its shape


class Program:
    """A compiled graph with its weights. `farm.compile` and `farm.load` make one."""

    _clock: int | None = None  # what times each launch, in a profile

    def __init__(self, bundle: Bundle, threads: int | None = None, seed: int | None = None) -> None:
        self._bundle = bundle
        self._keys, self._is_random = RunKeys(seed), bundle.signature.is_random
        self._threads = thread_count(threads)
        self._interface = Interface(bundle.plan, bundle.signature)
        self._results = [*self._interface.outputs, *(port for _, port in self._interface.replaced)]
        # A run pops a workspace and puts it back. Both steps are atomic, so a fork has no lock to copy.
        self._idle: list[tuple[Workspace | GpuWorkspace, list[Recycler]]] = []
        self._uploading = threading.Lock()  # a GPU may have no room for the weights twice

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        """The `dtype` and `shape` of each input, by name, in the source's order."""
        return {port.name: self._interface.describe(port) for port in self._interface.inputs}

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        """The `dtype` and `shape` of each output, by name, in the source's order."""
        return {port.name: self._interface.describe(port) for port in self._interface.outputs}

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
        if self._bundle.signature.state:
            raise FarmError("the program has state", hint="call program.session(), and run that")
        inputs, out = self._viewed(inputs, out)
        try:
            given = self._interface.arrays(inputs)
            sizes = self._interface.sizes(given, {})
        except FarmError as error:
            error.details += self._interface.reasons(inputs) if error.place else ()
            raise
        destinations = {} if out is None else self._interface.destinations(out, given)
        return self._execute(given, sizes, destinations)[0]

    def session(self) -> Session:
        """A new session, whose state is zeros. Sessions share the weights, and can run at once."""
        from farm.runtime.session import Session

        return Session(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a bundle that `farm.load` reads."""
        self._bundle.write(path)

    def _viewed(self, inputs: Any, out: Any) -> tuple[Any, Any]:
        """On a GPU, the tensors that are there already are used where they lie."""
        if not self._target.is_gpu:
            return inputs, out
        from farm.runtime.cuda.arrays import viewed

        return viewed(inputs, "input"), viewed(out, "out")

    def _execute(
        self,
        given: Sequence[Array],
        sizes: Sizes,
        destinations: Mapping[int, Array],
        replaced: Sequence[Array] = (),
        held: Sequence[int] = (),
        starting: Callable[[], None] | None = None,
    ) -> tuple[dict[str, Array], list[Array]]:
        """The outputs, and the next values of the `replaced` state. `held` has the other state's addresses.

        `starting` is called once the arguments have passed their checks.
        """
        interface, ports = self._interface, self._results
        if self._bundle.file:
            self._bundle.file.check()
        staged = interface.staged(given)
        if self._is_random:
            staged.append(self._keys.draw())
        workspace, recyclers = self._take_workspace()
        aliases, cells = interface.aliases, interface.cells

        def new(n: int) -> Array:
            return _new_output(ports[n], sizes, recyclers[n], destinations.get(n))

        results = [
            staged[aliases[n]] if n in aliases else _PENDING if n in cells else new(n)
            for n in range(len(ports))
        ]
        copies = {n: new(n) for n in destinations if n in aliases}
        carrier = [0] if interface.growth else []
        inputs = [*map(address, staged), *map(address, replaced), *held, *carrier]
        if starting:
            starting()
        workspace.run([*sizes.values(), *inputs, *map(address, results), *held])
        if cells or interface.ranks:
            sizes = dict(zip(sizes, workspace.sizes(len(sizes)), strict=True))
            for n, cell in cells.items():
                results[n] = new(n)
                workspace.read(cell, results[n])
        if isinstance(workspace, Workspace) and workspace.has_been_too_large():
            workspace = self._new_workspace()
        self._idle.append((workspace, recyclers))
        for n, rank in interface.ranks.items():
            results[n] = results[n].reshape(results[n].shape[results[n].ndim - evaluate(rank, sizes) :])
        for output, position in aliases.items():
            if results[output] is not given[position] and given[position].flags.writeable:
                np.copyto(given[position], results[output])
                results[output] = given[position]
        for output, copy in copies.items():
            np.copyto(copy, results[output])
            results[output] = copy
        named = {
            port.name: result.owner if isinstance(result, ForeignArray) else result
            for port, result in zip(interface.outputs, results, strict=False)
        }
        return named, results[len(interface.outputs) :]

    @cached_property
    def _target(self) -> Target:
        """The target or variant, chosen on first use, so that a program for another machine can be saved."""
        return _choose_target(self._bundle.code)

    def _take_workspace(self) -> tuple[Workspace | GpuWorkspace, list[Recycler]]:
        try:
            return self._idle.pop()
        except IndexError:  # which is no part of any error in making one
            recyclers = [Recycler(port.dtype) for port in self._results]
        return self._new_workspace(), recyclers

    def _new_workspace(self) -> Workspace | GpuWorkspace:
        if not self._target.is_gpu:
            return Workspace(self._executable, self._threads)
        from farm.runtime.cuda.device import device
        from farm.runtime.cuda.workspace import GpuWorkspace

        with device().current(), self._uploading:  # a forked child is refused before it waits
            return GpuWorkspace(self._gpu_executable)

    @cached_property
    def _gpu_executable(self) -> GpuExecutable:
        from farm.runtime.cuda.executable import GpuExecutable

        bundle = self._bundle
        kernels = bundle.code[self._target.name].kernels
        return GpuExecutable(bundle.plan, kernels, bundle.weights, self._interface.symbols)

    @cached_property
    def _executable(self) -> Executable:
        plan, target = self._bundle.plan, self._target
        return Executable(
            plan.main,
            target,
            self._bundle.code_for(target),
            symbols=self._interface.symbols,
            inputs=len(plan.inputs),
            outputs=len(plan.outputs),
            weights=dict(enumerate(self._bundle.weights)),
            clock=self._clock,
        )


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


def _new_output(port: Port, sizes: Sizes, recycler: Recycler, destination: Array | None) -> Array:
    shape = [evaluate(dim, sizes) for dim in port.shape]
    if destination is not None:
        if list(destination.shape) != shape:
            problem = f"expected shape {shape}, but got {list(destination.shape)}"
            raise FarmError(problem, place=f'out "{port.name}"')
        return destination
    try:
        if shape and min(shape) < 0:
            raise FarmError("the inputs are too small")
        return recycler.empty(shape)
    except (FarmError, ValueError) as error:  # NumPy limits the axes even of an empty array
        raise FarmError(f"its shape would be {shape}: {error}", place=f'output "{port.name}"') from None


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


def initialise(plan: Plan, weight: Callable[[int], Array], target: Target, code: Code) -> list[Array]:
    """The weights that a bundle stores, made from the graph's own. `code` is for `plan.init`."""
    tensors = {stored.origin: stored.tensor for stored in plan.weights}
    *offsets, size = accumulate((aligned(tensor_bytes(tensor)) for tensor in tensors.values()), initial=0)
    memory = allocate(size)
    places = dict(zip(tensors, offsets, strict=True))
    for origin, tensor in tensors.items():
        if origin.space is Space.WEIGHT:
            view = tensor_view(tensor, memory, places[origin])
            np.copyto(view, weight(origin.index).reshape(view.shape), casting="equiv")
    if launches := plan.init.launches:
        read = {buffer.index for x in launches for buffer in x.inputs if buffer.space is Space.WEIGHT}
        results = {x.index: address(memory) + place for x, place in places.items() if x.space is Space.OUTPUT}
        outputs = [results.get(n, 0) for n in range(max(results, default=-1) + 1)]
        # As bytes, which need no copy to be aligned: fresh memory costs more than preparing them does.
        weights = {index: np.ravel(weight(index)).view(np.uint8) for index in sorted(read)}
        init = Executable(
            plan.init, target, code, symbols={}, inputs=0, outputs=len(outputs), weights=weights
        )
        Workspace(init, thread_count()).run(outputs)
    return [tensor_view(stored.tensor, memory, places[stored.origin]) for stored in plan.weights]
