"""The verify job: running an artifact against the NumPy reference."""

from __future__ import annotations

import hashlib

import numpy as np

from farm import ops
from farm.errors import FarmError, GpuUnavailable
from farm.ir import Array, Graph, document
from farm.ir.target import Target
from farm.runtime.call import call_kernel
from farm.workers.verify.budget import excerpts
from farm.workers.verify.samples import samples
from farm.workers.verify.tolerance import compare

GARBAGE = 0x7B  # repeated, it is a huge number in every type
GUARD_BYTES = 256


def verify(kernel: bytes, artifact: bytes, target: Target) -> str | None:
    """None if the artifact passes, or else what differed. This machine must be able to run the target."""
    return Verifier(kernel, target).fault(artifact)


class Verifier:
    """Verifies many artifacts of one kernel. Results that have passed once are not compared again."""

    def __init__(self, kernel: bytes, target: Target) -> None:
        self._graph, _ = document.decode(kernel)
        self._target = target
        self._passed: set[tuple[object, ...]] = set()

    def fault(self, artifact: bytes) -> str | None:
        """Raises `Unverifiable` if there is no sample to run it on."""
        for values, graph, inputs in samples(self._graph):
            if fault := self._check(graph, list(values.values()), inputs, artifact):
                return f"with {values}: {fault}" if values else fault
        return None

    def _check(self, graph: Graph, dims: list[int], inputs: list[Array], artifact: bytes) -> str | None:
        sizes = ops.static(*(node.type.bytes for node in graph.outputs))
        blocks = [np.full(size + GUARD_BYTES, GARBAGE, np.uint8) for size in sizes]
        outputs: list[Array] = [
            np.ndarray(ops.static(*node.shape), node.dtype.numpy, block)
            for node, block in zip(graph.outputs, blocks, strict=True)
        ]
        arguments = list(inputs)
        for output, overwritten in graph.aliases:
            outputs[output][...] = inputs[overwritten]
            arguments[overwritten] = outputs[output]
        try:
            call_kernel(artifact, self._target, arguments, outputs, dims)
        except GpuUnavailable:  # record no verdict: it would outlast the machine's trouble
            raise
        except FarmError as error:
            return f"the kernel failed on valid inputs: {error}"
        for n, block in enumerate(blocks):
            if np.any(block[-GUARD_BYTES:] != GARBAGE):
                return f"output {n}: the kernel wrote past its end"
        results = (*dims, *(hashlib.sha256(block.data).digest() for block in blocks))
        for excerpt, parts in excerpts(graph) if results not in self._passed else ():
            found = [np.asarray(x[part]) for x, part in zip(outputs, parts, strict=True)]
            if fault := compare(excerpt, inputs, found):
                return fault if excerpt is graph else f"from {[x.start for x in parts[0]]} on, {fault}"
        self._passed.add(results)
        return None
