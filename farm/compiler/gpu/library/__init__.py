"""C's float64 mathematical functions as LLVM IR, for a GPU, which has no C library.

They are within 4 ulp everywhere and treat zeros, infinities, NaN and subnormals as C does.
The IR names no target: any with a fused multiply-add can run it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import cache

from farm.compiler.codegen.builder import Function, Value
from farm.compiler.gpu.library import angles, erf, exponentials, floats, logarithms
from farm.ir import DType
from farm.ir.target import Target

_BODIES: dict[str, Callable[..., Value]] = {
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "pow": exponentials.power,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": angles.sin,
    "cos": angles.cos,
    "tan": angles.tan,
    "asin": angles.asin,
    "acos": angles.acos,
    "atan": angles.atan,
    "atan2": angles.atan2,
    "erf": erf.erf,
    "fmod": floats.fmod,
}


def definitions(names: Iterable[str], target: Target) -> list[str]:
    """The definition of `@farm_NAME` for each name, in alphabetical order. They call only intrinsics."""
    return [_definition(name, target) for name in sorted(set(names))]


@cache
def _definition(name: str, target: Target) -> str:
    body = _BODIES[name]
    parameters = [f"%{parameter}" for parameter in inspect.signature(body).parameters]
    f = Function(
        f"internal double @farm_{name}({', '.join(f'double {text}' for text in parameters)})", target
    )
    return f.finish(body(*(f.named(text, DType.FLOAT64) for text in parameters)))
