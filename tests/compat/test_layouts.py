"""Numbers and layouts that released bundles, exports and databases depend on. Only add to these lists."""

import ctypes

from farm.models import tables
from farm.models.cache import records
from farm.runtime import abi


def test_the_opcodes_and_the_statuses_keep_their_numbers():
    opcodes = "RETURN ADD MULTIPLY FLOOR_DIVIDE MINIMUM MAXIMUM RESERVE LAUNCH LOAD JUMP REQUIRE CLOCK"
    assert [abi.Opcode(n).name for n in abi.CONVENTION.reader(1)] == opcodes.split()
    assert [abi.Status(n).name for n in range(4)] == [
        "OK",
        "INDEX_OUT_OF_RANGE",
        "NEEDS_SCRATCH",
        "NEGATIVE_SIZE",
    ]
    stops = ["PAUSED", "NEEDS_MEMORY", "OVERFLOW", "UNMET", "UNKNOWN_OPCODE"]
    assert [abi.Stop(-n).name for n in range(1, 6)] == stops


def test_every_opcode_belongs_to_a_version():
    assert list(abi.CONVENTION.reader(abi.CONVENTION.newest)) == list(abi.Opcode)


def test_the_structures_keep_their_layouts():
    names = [
        "parallel",
        "threads",
        "scratch",
        "scratch_size",
        "scratch_needed",
        "math",
        "pool",
        "code",
        "registers",
        "counter",
    ]
    fields = [getattr(abi.Frame, name) for name in names]
    assert [(x.offset, x.size) for x in fields] == [(8 * n, 8) for n in range(10)]
    assert (ctypes.sizeof(abi.Context), abi.ThreadPool.threads.offset, abi.ThreadPool.functions.offset) == (
        48,
        0,
        8,
    )
    assert (abi.POOL_LINE, abi.POOL_LINES, abi.ENTRY) == (128, 5, "farm_kernel")
    assert abi.POOL_FUNCTIONS == ("syscall", "sched_yield", "clock_gettime")
    math = (
        "exp log tanh erf pow fmod expm1 log1p sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh"
    )
    assert abi.MATH_FUNCTIONS[:20] == tuple(math.split())


def test_an_export_holds_every_column_that_an_import_does_not_compute():
    """`tests/cli/version-1.cache` pins the records. This finds a new column that they would silently lose."""
    computed = {
        tables.graphs: {"hash"},
        tables.kernels: {"hash", "family", "summary"},
        tables.artifacts: {"digest", "size"},
    }
    for record, table in records.TABLES.items():
        assert set(table.c.keys()) - {"seal"} - computed.get(table, set()) == set(record.__struct_fields__)
