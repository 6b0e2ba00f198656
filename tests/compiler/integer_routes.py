"""Running every target's dot products on this CPU: an instruction that it lacks is written out in LLVM IR.

The code around the instruction is the target's own, so its tiles and its operands are what is tested.
"""

import re

from farm.compiler import llvm_ir
from farm.compiler.codegen.llvm import emit_object
from farm.runtime.call import call_kernel
from farm.runtime.targets import TARGETS, VARIANTS, missing_features
from tests.compiler.kernels import HOST

ROUTES = [x for x in (*TARGETS.values(), *VARIANTS.values()) if not x.is_gpu]
_CALL = re.compile(r"call <(\d+) x (i\d+)> @llvm\.((?:x86|aarch64)\.[\w.]+)\(")
# From Intel's and Arm's manuals: each operand's element and extension, and whether there is a total.
_SEMANTICS = {
    "vpdpbusd": (8, "zext", "sext", True),
    "sdot": (8, "sext", "sext", True),
    "pmadd.ub.sw": (8, "zext", "sext", False),
    "pmaddubs.w": (8, "zext", "sext", False),
    "pmadd.wd": (16, "sext", "sext", False),
    "pmaddw.d": (16, "sext", "sext", False),
}


def _definition(lanes, element, name):
    bits, first, second, has_total = next(x for key, x in _SEMANTICS.items() if key in name)
    depth, lanes = int(element[1:]) // bits, int(lanes)
    result, sums = f"<{lanes} x {element}>", f"<{lanes} x i32>"
    operand, wide = (f"<{lanes * depth} x i{n}>" for n in (bits, 32))
    total = f"{result} %total, " * has_total
    lines = [
        f"define internal {result} @written.{name}({total}{operand} %a, {operand} %b) {{",
        f"%x = {first} {operand} %a to {wide}",
        f"%y = {second} {operand} %b to {wide}",
        f"%products = mul {wide} %x, %y",
        f"%sum0 = add {sums} zeroinitializer, {'%total' if has_total else 'zeroinitializer'}",
    ]
    for n in range(depth):
        picks = ", ".join(f"i32 {lane * depth + n}" for lane in range(lanes))
        lines.append(f"%part{n} = shufflevector {wide} %products, {wide} poison, {sums} <{picks}>")
        lines.append(f"%sum{n + 1} = add {sums} %sum{n}, %part{n}")
    if element == "i32":
        return "\n".join([*lines, f"ret {result} %sum{depth}", "}"])
    lines.append(f"%low = call {sums} @llvm.smax({sums} %sum{depth}, {sums} splat (i32 -32768))")
    lines.append(f"%saturated = call {sums} @llvm.smin({sums} %low, {sums} splat (i32 32767))")
    return "\n".join([*lines, f"%short = trunc {sums} %saturated to {result}", f"ret {result} %short", "}"])


def on_route(target):
    """A function that runs a kernel as built for the target, as `tests.planner.interpreter` calls one."""

    def call(kernel, inputs, outputs, dims):
        text = llvm_ir(kernel, target)
        if missing_features(target):
            emit_object(text, target)  # the real instructions must at least be selected
            written = [_definition(*found) for found in set(_CALL.findall(text))]
            text = "\n".join([_CALL.sub(r"call <\1 x \2> @written.\3(", text), *written])
        machine = HOST if missing_features(target) else target
        call_kernel(emit_object(text, machine), HOST, inputs, outputs, dims)

    return call
