"""LLVM IR text to machine code: the only module that imports llvmlite.

It imports little else, so that a process which only runs LLVM starts quickly.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from farm.ir.target import Target


class Request(NamedTuple):
    text: str
    triple: str
    cpu: str
    features: str
    as_assembly: bool


@cache
def binding() -> Any:
    """LLVM, which is loaded only by a process that uses it."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    target = binding().Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")


def run_llvm(request: Request) -> bytes:
    """No middle-end pass runs: the IR is already what we want. A bug in LLVM aborts the process."""
    machine = _machine(request.triple, request.cpu, request.features)
    with binding().parse_assembly(request.text) as module:
        module.triple = request.triple
        module.data_layout = str(machine.target_data)
        module.verify()  # bad IR raises here, but would abort the process later
        return bytes(
            machine.emit_assembly(module).encode() if request.as_assembly else machine.emit_object(module)
        )


# A caller that must outlive an abort sets this to a function that asks another process.
translator: ContextVar[Callable[[Request], bytes]] = ContextVar("translator", default=run_llvm)


def _translate(text: str, target: Target, *, as_assembly: bool) -> bytes:
    features = ",".join(f"+{feature}" for feature in target.features)
    return translator.get()(Request(text, target.triple, target.cpu, features, as_assembly))


def emit_object(text: str, target: Target) -> bytes:
    """A position-independent ELF object."""
    return _translate(text, target, as_assembly=False)


def emit_assembly(text: str, target: Target) -> str:
    """The same code as `emit_object` gives, as text."""
    return _translate(text, target, as_assembly=True).decode()
