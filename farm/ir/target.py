"""What a compiler may ask about the machine that it builds for. `farm.runtime.targets` lists the targets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class DotProduct:
    """An instruction that sums the products of `depth` neighbouring integers in each 32-bit lane.

    With a depth of 4, the left operand is int8 and the right one unsigned. With less, they have any sign.
    """

    depth: int
    intrinsics: tuple[str, ...] = ()  # LLVM's names for 4, 8 and 16 lanes, as far as they exist
    bits: int = 8  # the most that the right operand may have, for the sums to be exact
    accumulates: bool = False  # it takes the running total as its first operand
    is_signed: bool = False  # it takes the right operand as signed, so one of 8 bits must be offset by 128
    # It leaves two 16-bit sums in each lane, which these intrinsics then add.
    widened_by: tuple[str, ...] = ()


PORTABLE = DotProduct(depth=1)  # a multiplication and an addition


@dataclass(frozen=True, kw_only=True)
class Target:
    """Code asks what a target can do, and never which one it is."""

    name: str
    backend: Literal["cpu", "gpu"]  # the package of `farm.compiler` that builds for it

    # In LLVM's spelling.
    triple: str
    cpu: str
    features: tuple[str, ...] = ()  # beyond those that `cpu` implies

    # What a machine must have to run the code.
    needs: tuple[str, ...] = ()  # CPU features, as NumPy spells them, or AVXVNNI
    capability: int = 0  # of a GPU: 80 is compute capability 8.0

    vector_bytes: int
    registers: int  # vector registers
    converts_float16: bool = True
    # A load or a store can skip some lanes, or take an address for each. If not, we emit one access per lane.
    has_masks: bool = True
    # Arithmetic can take an operand from memory. If not, each constant and broadcast holds a register.
    has_memory_operands: bool = True
    multiplies_by_lane: bool = False  # a vector can be multiplied by one lane of another
    has_nan_minimum: bool = False  # one instruction gives a minimum or a maximum that propagates NaN
    selects_bytes: bool = True  # LLVM can choose between two vectors of bytes, lane by lane
    has_tensor_cores: bool = False  # a warp multiplies matrices of 16-bit floats in one instruction
    dot_products: tuple[DotProduct, ...] = (PORTABLE,)  # best first, and the last takes any operands

    # Of a variant: the target that it adds a CPU extension to. It holds only the kernels that gain.
    baseline: str | None = None

    @property
    def is_gpu(self) -> bool:
        return self.backend == "gpu"

    @property
    def architecture(self) -> str:
        """As `uname` spells it."""
        return self.triple.partition("-")[0]
