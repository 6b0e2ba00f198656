"""Runs the LLVM IR of a GPU kernel on this CPU, and refuses what a GPU would, or might.

The IR is the one that the PTX is made from. Its intrinsics become calls into emulator.c, and a check goes
before each load and store. Nothing else changes, so the schedules under test are the GPU's own.
"""

import ctypes
import math
import re
import subprocess
import tempfile
import threading
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from farm.compiler import build, llvm_ir
from farm.compiler.codegen.llvm import emit_object
from farm.ir import document
from farm.ir.dim_text import parse_dim
from farm.ir.dims import substitute
from farm.runtime.abi import Status, status_error
from farm.runtime.cuda.abi import ALIGNMENT, MAX_PARAMETERS, Header
from farm.runtime.loader import Image, undefined_symbols
from farm.runtime.memory import allocate
from farm.runtime.targets import target_named

MAX_THREADS, MAX_BLOCKS, MAX_SHARED = 1024, 2**31 - 1, 48 << 10
# NaNs in one order and huge numbers in the other, so that results that depend on either differ.
_POISON = {False: 0xFF, True: 0x7B}
_INTRINSICS = {
    "read.ptx.sreg.tid.x": "thread_index",
    "read.ptx.sreg.ctaid.x": "block_index",
    "barrier.cta.sync.aligned.all": "barrier",
    "shfl.sync.bfly.i32": "shuffle",
}
_SUMS = ["float"] * 4
# Those that take and give a record of words: the function, its flag, the operands' types and the results'.
_MATRIX_INTRINSICS = {
    "ldmatrix.sync.aligned.m8n8.x4.b16.p3": ("load_matrices", 0, ["ptr"], "i32"),
    "ldmatrix.sync.aligned.m8n8.x4.trans.b16.p3": ("load_matrices", 1, ["ptr"], "i32"),
    "mma.m16n8k16.row.col.bf16": ("multiply_matrices", 0, ["i32"] * 6 + _SUMS, "float"),
    "mma.m16n8k16.row.col.f32.f32": ("multiply_matrices", 1, ["<2 x half>"] * 6 + _SUMS, "float"),
}
_SIZES = {
    "i1": 1,
    "i8": 1,
    "i16": 2,
    "half": 2,
    "bfloat": 2,
    "i32": 4,
    "float": 4,
    "i64": 8,
    "double": 8,
    "ptr": 8,
}
_NAME = r"@([\w.$]+)"
_TYPE = r"\[[^=]*?\](?!\])|<\d+ x \w+>|\w+"
_GLOBAL = re.compile(rf"{_NAME} = .*?addrspace\((\d)\) (?:global|constant) ({_TYPE}) .*?(?:, align (\d+))?$")
_FUNCTION = re.compile(rf"^define ([^@]*){_NAME}\((.*?)^}}", re.MULTILINE | re.DOTALL)
_ACCESS = re.compile(
    rf"(?:%\S+ = load|(store))(?: volatile)? ({_TYPE}).*?, (ptr (?:[%@][\w.$]+|\w.*\)))"
    r"(?:, align (\d+))?(?:, !.*)?$"
)
_TOUCHES_MEMORY = re.compile(r"(?:%\S+ = )?(?:load|store|atomicrmw|cmpxchg) |.*@llvm\.(?:masked|mem)")
_one_launch = threading.Lock()


class Fault(AssertionError):
    """The kernel did something that is an error, or undefined, on a GPU."""


class Kind(IntEnum):
    READ_ONLY = 0
    WRITABLE = 1
    SHARED = 2


class Region(NamedTuple):
    start: int
    size: int
    kind: Kind = Kind.WRITABLE

    @staticmethod
    def of(array, kind=Kind.WRITABLE):
        return Region(array.ctypes.data, array.nbytes, kind)


@cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_suffix(".c"), Path(folder) / "emulator.so"
        subprocess.run(
            ["cc", "-O2", "-fcf-protection=none", "-shared", "-fPIC", source, "-o", path], check=True
        )
        library = ctypes.CDLL(path)
    library.launch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int] * 5
    library.launch.restype = ctypes.c_char_p
    return library


def _pointer(address):
    return f"inttoptr (i64 {address} to ptr)"


@cache
def _callee(name):
    return _pointer(ctypes.cast(_library()[name], ctypes.c_void_p).value)


def _wrapper(name):
    function, flag, operands, result = _MATRIX_INTRINSICS[name]
    record, parameters = f"{{{', '.join([result] * 4)}}}", [f"{x} %p{n}" for n, x in enumerate(operands)]
    lines = [
        f"define internal {record} @{name}(i32 %line, {', '.join(parameters)}) {{",
        "%all = alloca [10 x i32]",
    ]
    for n, parameter in enumerate(parameters):
        lines += [f"%at{n} = getelementptr i32, ptr %all, i64 {n}", f"store {parameter}, ptr %at{n}, align 4"]
    lines.append(f"call void {_callee(function)}(i32 %line, i32 {flag}, ptr %all)")
    return "\n".join([*lines, f"%result = load {record}, ptr %all", f"ret {record} %result", "}"])


def _size_of(type_text):
    words = re.findall(r"\w+", type_text)
    return math.prod(map(int, words[:-1:2])) * _SIZES[words[-1]]


def device_bytes(size, alignment=ALIGNMENT):
    """Bytes that are aligned as promised and no better, with a gap between them and any others."""
    gap = 4096 + alignment % 64
    return allocate(size + 2 * gap)[gap:][:size]


class Module:
    """The entries of one module of IR, compiled for this CPU."""

    def __init__(self, ir):
        self._lines = [line.strip() for line in ir.splitlines()]
        self._shared, tables = {}, {}
        for name, space, type_text, alignment in (x.groups() for x in map(_GLOBAL.match, self._lines) if x):
            if space == "3":
                self._shared[name] = device_bytes(_size_of(type_text), int(alignment or 1))
            else:
                tables[name] = _size_of(type_text)
        functions = _FUNCTION.findall("\n".join(self._lines))
        self._uses = {name: set(re.findall(_NAME, rest)) for _, name, rest in functions}
        self._types = {
            name: re.findall(r"(?:^|, )(ptr|i64) ", rest.partition("\n")[0])
            for head, name, rest in functions
            if "ptx_kernel" in head
        }
        lines = [self._for_host(line, number) for number, line in enumerate(self._lines, 1)]
        lines += (_wrapper(name) for name in _MATRIX_INTRINSICS if name in ir)
        host = target_named("host")
        code = emit_object("\n".join([*lines, *map(self._launcher, self._types)]), host)
        assert not undefined_symbols(code), f"the emulator lacks {undefined_symbols(code)}"
        self._image = Image([code], host)
        self._tables = [Region(self._image.address(0, x), size, Kind.READ_ONLY) for x, size in tables.items()]

    def _for_host(self, line, number):
        def symbol(match):
            name = match[1]
            if name.startswith("llvm.nvvm."):
                name = name.removeprefix("llvm.nvvm.")
                return f"@{name}" if name in _MATRIX_INTRINSICS else _callee(_INTRINSICS[name])
            return _pointer(self._shared[name].ctypes.data) if name in self._shared else match[0]

        if line.startswith("@"):
            shared = _GLOBAL.match(line)[1] in self._shared
            return "" if shared else re.sub(r"= .*?addrspace\(\d\)", "= internal", line)
        line = re.sub(r" addrspace\(\d\)| ptx_kernel", "", line).replace("addrspacecast", "bitcast")
        line = re.sub(r"(@llvm\.nvvm\.[\w.]+\()(\)?)", rf"\1i32 {number}, \2", line).replace(", )", ")")
        if _TOUCHES_MEMORY.match(line):
            access = _ACCESS.match(line)
            assert access, f"the emulator cannot check `{line}`"
            store, type_text, pointer, alignment = access.groups()
            size = _size_of(type_text)
            facts = f"i32 {number}, {pointer}, i64 {size}, i64 {alignment or size}, i32 {int(bool(store))}"
            line = f"call void {_callee('check_access')}({facts})\n{line}"
        return re.sub(_NAME, symbol, line)

    def _launcher(self, name):
        lines, arguments = [f"define void @{name}.launch(ptr %all) {{"], []
        for n, kind in enumerate(self._types[name]):
            lines += [f"%at{n} = getelementptr i64, ptr %all, i64 {n}", f"%p{n} = load {kind}, ptr %at{n}"]
            arguments.append(f"{kind} %p{n}")
        return "\n".join([*lines, f"call void @{name}({', '.join(arguments)})", "ret void", "}"])

    def _shared_by(self, name):
        reached = {name}
        while more := set().union(*(self._uses.get(x, ()) for x in reached)) - reached:
            reached |= more
        return [Region.of(array, Kind.SHARED) for x, array in self._shared.items() if x in reached]

    def launch(self, name, blocks, threads, parameters, regions, *, backwards=False):
        """Run one entry. `parameters` are 8-byte integers, and `regions` the global memory it may reach."""
        shared = self._shared_by(name)
        for what, found, low, high in (
            ("blocks", blocks, 1, MAX_BLOCKS),
            ("threads", threads, 1, MAX_THREADS),
            ("bytes of shared memory", sum(region.size for region in shared), 0, MAX_SHARED),
            (
                "parameters",
                len(parameters),
                len(self._types[name]),
                min(len(self._types[name]), MAX_PARAMETERS),
            ),
        ):
            if not low <= found <= high:
                raise Fault(f"{name}: {found} {what}, but it may have from {low} to {high}")
        values = np.array([value % 2**64 for value in parameters], np.uint64)
        table = np.array([*shared, *regions, *self._tables], np.uint64)
        pointers = self._image.address(0, f"{name}.launch"), values.ctypes.data, table.ctypes.data
        with _one_launch:
            fault = _library().launch(*pointers, len(table), blocks, threads, backwards, _POISON[backwards])
            line = ctypes.c_int.in_dll(_library(), "fault_line").value
        if fault:
            raise Fault(f"{name}: {fault.decode()}\nline {line}: {self._lines[line - 1]}")

    def call(self, header, inputs, outputs, sizes):
        """Run all of a kernel, forwards and then backwards. `sizes` has its symbols' values, in order."""
        (status, results), (other, again) = (
            self._run(header, inputs, outputs, sizes, backwards) for backwards in (False, True)
        )
        if status != other:
            raise Fault("the status depends on the order of threads, or on unwritten memory")
        if status != Status.OK:
            raise status_error(status)
        for n, (output, first, second) in enumerate(zip(outputs, results, again, strict=True)):
            if not np.array_equal(first, second):
                place = np.flatnonzero(first != second)[0] // output.itemsize
                raise Fault(f"output {n}[{place}] depends on the order of threads, or on unwritten memory")
            output[...] = first.view(output.dtype).reshape(output.shape)

    def _run(self, header, inputs, outputs, sizes, backwards):
        def value(text):
            return substitute(parse_dim(text, {symbol.name: symbol for symbol in sizes}), sizes)

        if any(value(size) < 0 for size in header.sizes):
            return Status.NEGATIVE_SIZE, []
        copies = {id(array): device_bytes(array.nbytes) for array in (*inputs, *outputs)}
        scratch, status = device_bytes(value(header.scratch)), device_bytes(4, 4).view(np.int32)
        written = [copies[id(array)] for array in outputs]
        for memory in (*written, scratch):
            memory.fill(_POISON[backwards])
        for array in inputs:
            copies[id(array)].view(array.dtype)[:] = array.reshape(-1)
        status[0] = Status.OK
        regions = [Region.of(memory) for memory in (*written, scratch, status)]
        regions += [
            Region.of(copies[id(x)], Kind.READ_ONLY) for x in inputs if all(x is not y for y in outputs)
        ]
        buffers = [copies[id(array)].ctypes.data for array in (*inputs, *outputs)]
        parameters = [*buffers, *sizes.values(), scratch.ctypes.data, status.ctypes.data]
        for entry in header.entries:
            if blocks := value(entry.blocks):
                self.launch(entry.name, blocks, entry.threads, parameters, regions, backwards=backwards)
        return int(status[0]), written


class EmulatedKernel:
    """Kernel JSON, built for a GPU and ready to be called here."""

    def __init__(self, kernel, target):
        self.artifact = build(kernel, target)
        self._module = Module(llvm_ir(kernel, target))
        _, self._symbols = document.decode(kernel)

    def __call__(self, inputs, outputs, dims=()):
        """Fill `outputs`. One that aliases an input is that same array."""
        self._module.call(
            Header.of(self.artifact), inputs, outputs, dict(zip(self._symbols, dims, strict=True))
        )


def call_kernel(kernel, target, inputs, outputs, dims=()):
    EmulatedKernel(kernel, target)(inputs, outputs, dims)
