"""Where a kernel's temporaries lie in its scratch memory."""

from __future__ import annotations

from farm.compiler.loops.terms import Buffer
from farm.ir import Dim
from farm.ir.dims import ceil_divide
from farm.runtime import abi


class Layout:
    """Buffers laid end to end."""

    def __init__(self, sizes: dict[Buffer, Dim]) -> None:
        self.offsets: dict[Buffer, Dim] = {}
        self.bytes: Dim = 0
        for buffer, size in sizes.items():
            self.offsets[buffer] = self.bytes
            # One spare line, so that buffers of equal size do not compete for the same cache sets.
            lines = ceil_divide(size * buffer.dtype.size, abi.SCRATCH_ALIGNMENT) + 1
            self.bytes += lines * abi.SCRATCH_ALIGNMENT
