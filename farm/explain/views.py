"""A kernel at each step on its way to machine code. None is stored: the compiler gives the same each time."""

from __future__ import annotations

import msgspec

from farm.compiler import backend_of, llvm_ir
from farm.compiler.codegen.llvm import emit_assembly
from farm.protocol.explanations import View
from farm.runtime.targets import Target


def render(kernel: bytes, view: View, target: Target, schedule: str) -> str:
    match view:
        case "json":
            return msgspec.json.format(kernel).decode()
        case "schedule":
            title = f"tuned for {target.name}: {schedule}" if schedule else f"the default for {target.name}"
            return f"{title}\n{backend_of(target).describe(kernel, target, schedule)}"
        case "ir":
            return llvm_ir(kernel, target, schedule)
        case "assembly":
            return emit_assembly(llvm_ir(kernel, target, schedule), target)
