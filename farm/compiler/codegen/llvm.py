"""LLVM IR text to machine code: the only module that imports llvmlite."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from farm.ir.target import Target


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def _module(text: str, target: Target) -> Any:
    module = llvm.parse_assembly(text)
    module.triple = target.triple
    module.data_layout = str(_machine(target).target_data)
    module.verify()  # bad IR raises here, but would abort the process later
    return module


def emit_object(text: str, target: Target) -> bytes:
    """A position-independent ELF object. No middle-end pass runs: the IR is already what we want."""
    with _module(text, target) as module:
        return bytes(_machine(target).emit_object(module))


def emit_assembly(text: str, target: Target) -> str:
    """The same code as `emit_object` gives, as text."""
    with _module(text, target) as module:
        return str(_machine(target).emit_assembly(module))
