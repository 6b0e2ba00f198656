"""A whole kernel as LLVM IR for a GPU: an entry for each schedule, and a header that lists them."""

from __future__ import annotations

from collections.abc import Sequence

from farm.compiler.codegen.arithmetic import Arithmetic
from farm.compiler.codegen.builder import Function, Value
from farm.compiler.codegen.scratch import Layout
from farm.compiler.gpu import library
from farm.compiler.gpu.attention import Attender
from farm.compiler.gpu.block import METADATA, Block
from farm.compiler.gpu.memory import ZEROS, DeviceMemory
from farm.compiler.gpu.products import TensorMultiplier
from farm.compiler.gpu.schedule import (
    Product,
    Rows,
    Schedule,
    Swept,
    TensorAttention,
    TensorProduct,
    Transposition,
    Walk,
    threads_of,
)
from farm.compiler.gpu.tiles import Multiplier, Transposer
from farm.compiler.gpu.walks import emit_rows, emit_swept, emit_walk
from farm.compiler.loops.terms import Buffer, Guard, extent
from farm.errors import FarmError
from farm.ir import Dim, DType, Symbol
from farm.ir.dim_text import dim_text
from farm.ir.dims import product
from farm.ir.target import Target
from farm.runtime.cuda import abi


def emit_module(
    schedules: Sequence[Schedule], arguments: int, symbols: Sequence[Symbol], sizes: Guard, target: Target
) -> tuple[abi.Header, str]:
    parameters = [f"ptr %b{n}" for n in range(arguments)] + [f"i64 %s{n}" for n in range(len(symbols))]
    parameters += ["ptr %scratch", "ptr %status"]
    if len(parameters) > abi.MAX_PARAMETERS:
        problem = (
            f"it has {len(parameters) - 2} tensors and sizes; a GPU takes at most {abi.MAX_PARAMETERS - 2}"
        )
        raise FarmError(problem, hint="split the kernel")
    scratch = Layout({x: n for each in schedules for x, n in _buffers(each).items() if x.argument is None})
    called: set[str] = set()
    entries, texts = [], [ZEROS, METADATA]
    for n, schedule in enumerate(schedules):
        name = f"farm_stage{n}"
        threads = threads_of(schedule)
        attributes = f'nounwind convergent "nvvm.maxntid"="{threads}"'
        if isinstance(schedule, TensorProduct):
            attributes += ' "nvvm.minctasm"="1"'  # so that it may have all the registers that it needs
        f = Function(f"ptx_kernel void @{name}({', '.join(parameters)}) {attributes}", target)
        memory = DeviceMemory(f)
        memory.values.update({symbol: f.named(f"%s{k}", DType.INT64) for k, symbol in enumerate(symbols)})
        for buffer in _buffers(schedule):
            if buffer.argument is None:
                start = memory.index(scratch.offsets[buffer])
                memory.bases[buffer] = f.offset(f.named("%scratch", None), DType.UINT8, start), 0
            else:
                memory.bases[buffer] = f.named(f"%b{buffer.argument}", None), 0

        def function(wanted: str, f: Function = f) -> Value:
            called.add(wanted)
            return f.named(f"@farm_{wanted}", None)

        block = Block(name, threads, memory, Arithmetic(function))
        entries.append(abi.Entry(name, dim_text(_emit(schedule, block)), threads))
        texts += [*block.declarations(), f.finish(None)]
    header = abi.Header(1, tuple(entries), dim_text(scratch.bytes), tuple(map(dim_text, sizes)))
    return header, "\n".join([*texts, *library.definitions(called, target)])


def _buffers(schedule: Schedule) -> dict[Buffer, Dim]:
    """The schedule's buffers that are in global memory, and how many elements each needs there."""
    walks = schedule.walks if isinstance(schedule, Rows | Swept) else [schedule]
    sizes = {x.buffer: x.buffer.size for walk in walks for x in walk.stage.accesses}
    if isinstance(schedule, Swept) and not schedule.is_shared:
        tasks = product(map(extent, schedule.sweep.axes))
        return sizes | {buffer: buffer.size * tasks for buffer in schedule.sweep.private}
    private = schedule.sweep.private if isinstance(schedule, Swept) else getattr(schedule, "private", ())
    return {buffer: size for buffer, size in sizes.items() if buffer not in private}


def _emit(schedule: Schedule, block: Block) -> Dim:
    match schedule:
        case Walk():
            return emit_walk(schedule, block)
        case Rows():
            return emit_rows(schedule, block)
        case Swept():
            return emit_swept(schedule, block)
        case Transposition():
            return Transposer(schedule, block).emit()
        case Product():
            return Multiplier(schedule, block).emit()
        case TensorProduct():
            return TensorMultiplier(schedule, block).emit()
        case TensorAttention():
            return Attender(schedule, block).emit()
