"""The calling convention of every CPU kernel, and of the runner that launches them.

    int32 farm_kernel(void **buffers, const int64 *dims, Context *context);

`buffers` holds the kernel's inputs and then its outputs, dense and row-major, at any
address; an output that aliases an input is passed the same pointer. `dims` holds the values of the
kernel's symbols. The result is a `Status`. For each parallel loop the kernel calls

    int32 context->parallel(Context *context, Task task, void *data, int64 count);
    int32 task(void *data, int64 index, int64 thread);

which must run `task` once for each index below `count`, giving tasks that run at the same time
different `thread`s below `context->threads`, and return the bitwise or of their statuses.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum

from farm.errors import FarmError
from farm.versions import Format

ENTRY = "farm_kernel"
RUNNER_ENTRIES = ("farm_run", "farm_parallel", "farm_worker", "farm_join")  # release 0.1 lacks the last
SCRATCH_ALIGNMENT = 64

# `Context.math` points to these functions of the C library, over doubles. Only append to the list.
MATH_FUNCTIONS = (
    *("exp", "log", "tanh", "erf", "pow", "fmod", "expm1", "log1p", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
)
POOL_FUNCTIONS = ("syscall", "sched_yield", "clock_gettime")
OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num")
POOL_LINE = 128  # two cache lines, since CPUs fetch them in pairs
POOL_LINES = 5


class Status(IntEnum):
    OK = 0
    INDEX_OUT_OF_RANGE = 1
    # Nothing was done: call again with `scratch_needed` bytes. So an artifact needs no metadata.
    NEEDS_SCRATCH = 2
    NEGATIVE_SIZE = 3  # nothing was done: these values of the symbols make a dimension negative


def too_large() -> FarmError:
    return FarmError("at these sizes, a tensor is too large to address")


def status_error(status: int) -> FarmError:
    if status == Status.INDEX_OUT_OF_RANGE:
        return FarmError("an index is out of range")
    if status == Status.NEGATIVE_SIZE:
        return FarmError("the inputs are too small: a dimension would be negative")
    return FarmError(f"a kernel failed with the unknown status {status}")


class Context(ctypes.Structure):
    """Every field is 8 bytes. A caller may keep fields of its own after these."""

    _fields_ = (
        ("parallel", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("scratch", ctypes.c_void_p),
        ("scratch_size", ctypes.c_int64),
        ("scratch_needed", ctypes.c_int64),
        ("math", ctypes.c_void_p),
    )


class Frame(Context):
    """The state of one run of a plan. The runner, one more artifact for each target, exports

        int32 farm_run(Frame *frame);    runs `code` from `counter` on, and gives a `Status` or a `Stop`
        int32 farm_parallel(...);        what `Context.parallel` points to
        void *farm_worker(ThreadPool *pool);   the body of each of the pool's threads but the caller's

    When `farm_run` returns, `counter` is at the instruction to blame, or to resume from.
    """

    _fields_ = (  # type: ignore[assignment]  # ctypes puts these after the base's
        ("pool", ctypes.c_void_p),
        ("code", ctypes.c_void_p),
        ("registers", ctypes.c_void_p),
        ("counter", ctypes.c_int64),
    )


class ThreadPool(ctypes.Structure):
    """The head of a pool. The rest, `POOL_LINE * (POOL_LINES + threads)` bytes in all, starts as zeros.

    A runner that exports `farm_join` can instead borrow OpenMP's threads, if `openmp` is filled in.
    """

    _fields_ = (
        ("threads", ctypes.c_int64),
        ("functions", ctypes.c_void_p * len(POOL_FUNCTIONS)),
        ("workers", ctypes.c_int64),
        ("openmp", ctypes.c_void_p * len(OPENMP_FUNCTIONS)),
    )


class Opcode(IntEnum):
    """An instruction is four int64s: an opcode, and the numbers of the int64 registers a, b and c.

    Bundles carry their own runners, so never renumber an opcode. A new one needs a version of `CONVENTION`.
    """

    RETURN = 0  # with a `bytecode.Request`
    ADD = 1  # a = b + c, and likewise for the next four
    MULTIPLY = 2
    FLOOR_DIVIDE = 3
    MINIMUM = 4
    MAXIMUM = 5
    RESERVE = 6  # stop unless b is at least c; only release 0.1's assembler writes it
    LAUNCH = 7  # call the kernel a, with the buffers in the registers from b on and the dims from c on
    LOAD = 8  # a = the int64 at the address b + c
    JUMP = 9  # go to the instruction whose number is in a, unless b equals c
    REQUIRE = 10  # stop unless b is at most c
    CLOCK = 11  # a = the nanoseconds on the POSIX clock whose id is b


class Stop(IntEnum):
    """The runner's own reasons to return early."""

    PAUSED = -1  # so that Python can handle signals
    NEEDS_MEMORY = -2
    OVERFLOW = -3
    UNMET = -4
    UNKNOWN_OPCODE = -5


# The opcodes that each version's runner has. A version only adds opcodes, so code of a newer version also
# follows every older one. The runner of release 0.1 takes an unknown opcode for a successful return, so the
# assembler checks this table and does not rely on `Stop.UNKNOWN_OPCODE`.
CONVENTION = Format("calling convention", {1: range(Opcode.CLOCK + 1)})
