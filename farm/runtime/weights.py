"""Preparing a graph's weights for its kernels."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from farm.ir import Array
from farm.runtime.assembler import assemble_routine
from farm.runtime.bundle import tensor_bytes, tensor_view
from farm.runtime.code import Code
from farm.runtime.machine import CpuMachine, Executable
from farm.runtime.memory import address, aligned, allocate
from farm.runtime.plan import Plan, Space
from farm.runtime.targets import Target
from farm.runtime.threads import thread_count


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
        weights = [
            np.ravel(weight(n)).view(np.uint8) if n in read else memory
            for n in range(max(read, default=-1) + 1)
        ]
        bytecode = assemble_routine(plan.init, code.abi, outputs=len(outputs), weights=len(weights))
        executable = Executable(bytecode, code.linked(plan.init.kernels, target), weights)
        CpuMachine(executable, thread_count()).run_main(outputs)
    return [tensor_view(stored.tensor, memory, places[stored.origin]) for stored in plan.weights]
