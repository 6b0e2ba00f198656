"""A strict stand-in for NVIDIA's driver, under the real cuda-bindings. Kernels run in the emulator.

A stream does nothing until it is waited for, so a missing wait gives a wrong answer. A call that breaks a
rule prints why and fails. STAND_IN_CAPABILITY (0 for no GPU), STAND_IN_MEMORY and STAND_IN_VERSION describe
the machine. The kernel behind some PTX is looked up in FARM_HOME, unless `KERNELS` has it.
"""

import ctypes
import os
import sqlite3
import threading
import traceback
from collections import Counter
from contextlib import closing
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from itertools import count
from pathlib import Path

from farm.runtime.cuda.abi import ALIGNMENT
from farm.runtime.targets import TARGETS

OUT_OF_MEMORY, NO_DEVICE, INVALID_PTX, ILLEGAL_ADDRESS, UNKNOWN = 2, 100, 218, 700, 999
CONTEXT, MAJOR, MINOR = 0xC0, 75, 76
ERROR_LOG, ERROR_LOG_SIZE = 5, 6
MEMORY_TYPE, ORDINAL, DEFAULT_STREAM = 2, 9, 1
HANDLE = POINTER(c_uint64)

KERNELS = {}  # kernel JSON, by PTX
SOURCES = {}  # LLVM IR, by PTX that another release built
calls, broken = Counter(), []
allocations, streams, modules, functions, captures, graphs = {}, {DEFAULT_STREAM: []}, {}, {}, {}, {}
_exported, _handles, _lock, _process = {}, count(2), threading.RLock(), None


class _Thread(threading.local):
    contexts = 0


thread = _Thread()


def _setting(name, default):
    return int(os.environ.get(f"STAND_IN_{name}", default))


def _export(*types, needs_context=True):
    def register(function):
        def checked(*arguments):
            try:
                with _lock:
                    calls[function.__name__] += 1
                    assert function is cuInit or _process == os.getpid(), "not started in this process"
                    assert thread.contexts or not needs_context, "no context is current on this thread"
                    return function(*arguments) or 0
            except Exception as error:
                traceback.print_exc()
                broken.append(repr(error))
                return UNKNOWN

        _exported[function.__name__.encode()] = CFUNCTYPE(c_int, *types)(checked)
        return function

    return register


def _register(table, handle, value):
    handle[0] = number = next(_handles)
    table[number] = value


def _on_device(start, size=1):
    return any(at <= start and start + size <= at + block.size for at, block in allocations.items())


@_export(c_uint, needs_context=False)
def cuInit(flags):
    global _process
    assert flags == 0
    _process = _process or os.getpid()
    return 0 if _setting("CAPABILITY", 90) else NO_DEVICE


@_export(POINTER(c_int), c_int, needs_context=False)
def cuDeviceGet(device, ordinal):
    assert ordinal == 0
    device[0] = 7


@_export(c_void_p, c_int, c_int, needs_context=False)
def cuDeviceGetName(name, length, device):
    assert device == 7
    ctypes.memmove(name, b"Stand-in\0".ljust(length, b"?"), length)


@_export(POINTER(c_int), c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(value, attribute, device):
    assert device == 7
    value[0] = divmod(_setting("CAPABILITY", 90), 10)[(MAJOR, MINOR).index(attribute)]


@_export(HANDLE, c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(context, device):
    assert device == 7
    if _setting("BUSY", 0):
        return 46  # CUDA_ERROR_DEVICE_UNAVAILABLE
    context[0] = CONTEXT
    return 0


@_export(c_uint64, needs_context=False)
def cuCtxPushCurrent(context):
    assert context == CONTEXT
    thread.contexts += 1


@_export(HANDLE)
def cuCtxPopCurrent(context):
    context[0] = CONTEXT
    thread.contexts -= 1


def _memory():
    total = _setting("MEMORY", 1 << 30)
    return total - sum(block.size for block in allocations.values()), total


@_export(POINTER(c_size_t), POINTER(c_size_t))
def cuMemGetInfo(free, total):
    free[0], total[0] = _memory()


@_export(HANDLE, c_size_t)
def cuMemAlloc(pointer, size):
    from tests.gpu.emulator import device_bytes

    assert size > 0
    if size > _memory()[0]:
        return OUT_OF_MEMORY
    block = device_bytes(size)
    block.fill(0xFF)
    pointer[0] = block.ctypes.data
    allocations[pointer[0]] = block
    return 0


@_export(c_uint64)
def cuMemFree(pointer):
    size = allocations.pop(pointer).size
    used = [at for queue in streams.values() for _, addresses in queue for at in addresses]
    assert not any(pointer <= at < pointer + size for at in used), "a stream is using this memory"


@_export(HANDLE, c_uint)
def cuStreamCreate(stream, flags):
    assert flags in (0, 1)
    _register(streams, stream, [])


@_export(c_uint64)
def cuStreamDestroy(stream):
    assert not streams.pop(stream), "work was never waited for"


@_export(c_uint64)
def cuStreamSynchronize(stream):
    from tests.gpu.emulator import Fault

    queue, streams[stream] = streams[stream], []
    try:
        for work, _ in queue:
            work()
    except Fault:
        traceback.print_exc()
        return ILLEGAL_ADDRESS
    return 0


@_export(c_uint64, c_uint64, c_size_t, c_uint64)
def cuMemcpyAsync(destination, source, size, stream):
    sides = [_on_device(at) for at in (source, destination)]
    assert any(sides) and sides == [_on_device(at, size) for at in (source, destination)], "wrong memory"
    assert stream not in captures
    calls["copy {} to {}".format(*("device" if side else "host" for side in sides))] += 1
    streams[stream].append((lambda: ctypes.memmove(destination, source, size), (destination, source)))


@_export(c_uint, POINTER(c_int), POINTER(POINTER(c_int)), c_uint64, needs_context=False)
def cuPointerGetAttributes(length, attributes, values, pointer):
    known = {MEMORY_TYPE: 2, ORDINAL: 0} if _on_device(pointer) else {MEMORY_TYPE: 0, ORDINAL: -2}
    for n in range(length):
        values[n][0] = known[attributes[n]]


@_export(c_uint64, c_int)
def cuStreamBeginCapture(stream, mode):
    assert stream not in captures
    captures[stream] = []


@_export(c_uint64, HANDLE)
def cuStreamEndCapture(stream, graph):
    _register(graphs, graph, captures.pop(stream))


@_export(HANDLE, c_uint64, c_uint64)
def cuGraphInstantiateWithFlags(executable, graph, flags):
    _register(graphs, executable, graphs[graph])


@_export(c_uint64)
def cuGraphDestroy(graph):
    del graphs[graph]


@_export(c_uint64)
def cuGraphExecDestroy(executable):
    del graphs[executable]


@_export(c_uint64, c_uint64)
def cuGraphLaunch(executable, stream):
    streams[stream] += graphs[executable]


def _stored_kernel(ptx):
    query = "SELECT document FROM kernels JOIN artifacts ON hash = kernel WHERE code = ?"
    with closing(sqlite3.connect(Path(os.environ["FARM_HOME"]) / "farm.db")) as database:
        return database.execute(query, [ptx]).fetchone()[0]


@_export(HANDLE, c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p))
def cuModuleLoadDataEx(module, ptx, length, options, values):
    from farm.compiler import llvm_ir
    from tests.gpu.emulator import Module

    target = next((x for x in TARGETS.values() if f".target {x.cpu}\n".encode() in ptx), None)
    if target is None or target.capability > _setting("CAPABILITY", 90):
        given = dict(zip(options[:length], values[:length], strict=True))
        log = b"ptxas fatal : no target that this GPU runs\n"[: given[ERROR_LOG_SIZE] - 1] + b"\0"
        ctypes.memmove(given[ERROR_LOG], log, len(log))
        return INVALID_PTX
    source = SOURCES.get(ptx) or llvm_ir(KERNELS.get(ptx) or _stored_kernel(ptx), target)
    return _register(modules, module, Module(source))


@_export(c_uint64)
def cuModuleUnload(module):
    del modules[module]


@_export(HANDLE, c_uint64, c_char_p)
def cuModuleGetFunction(function, module, name):
    _register(functions, function, (module, name.decode(), modules[module]._types[name.decode()]))


@_export(c_uint64, *[c_uint] * 7, c_uint64, POINTER(HANDLE), c_void_p)
def cuLaunchKernel(function, blocks, rows, layers, threads, height, depth, shared, stream, parameters, extra):
    from tests.gpu.emulator import Region

    assert (rows, layers, height, depth, shared, extra) == (1, 1, 1, 1, 0, None)
    module, name, types = functions[function]
    values = [parameters[n][0] for n in range(len(types))]
    *buffers, status = [value for value, kind in zip(values, types, strict=True) if kind == "ptr"]
    assert _on_device(status, 4) and not any(x % ALIGNMENT for x in buffers), "a bad pointer"

    def work():
        modules[module].launch(name, blocks, threads, values, list(map(Region.of, allocations.values())))

    captures.get(stream, streams[stream]).append((work, [*buffers, status]))


@CFUNCTYPE(c_void_p, c_char_p)
def _find(name):
    return ctypes.cast(_exported.get(name), c_void_p).value


c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "find_function").value = ctypes.cast(_find, c_void_p).value
