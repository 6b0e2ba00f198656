"""Builds the plan runner and thread pool that every bundle carries."""

from __future__ import annotations

from pathlib import Path
from string import Template

from farm.compiler.codegen.llvm import emit_object
from farm.ir.target import Target
from farm.runtime.abi import Opcode, Stop

# Arm's `yield` takes no time on server cores, so a spinning thread pauses by emptying its pipeline too.
_ISB = "call void @llvm.aarch64.isb(i32 15)"
_ARCHITECTURES = {
    "x86_64": {"SYS_FUTEX": "202", "PAUSE": "call void @llvm.x86.sse2.pause()", "REFETCH": ""},
    "aarch64": {"SYS_FUTEX": "98", "PAUSE": _ISB, "REFETCH": _ISB},
}


def runner_ir(target: Target) -> str:
    template = Template(Path(__file__).with_suffix(".ll").read_text(encoding="utf-8"))
    numbers = {member.name: member.value for member in (*Opcode, *Stop)}
    return template.substitute(numbers, **_ARCHITECTURES[target.architecture])


def build_runner(target: Target) -> bytes:
    return emit_object(runner_ir(target), target)
