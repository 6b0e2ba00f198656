"""The C runtime in a process of its own, behind the same interface as Python's."""

import fcntl
import os
import re
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import farm
from farm.ir.types import numpy_dtype
from farm.runtime.interface import TensorInfo

INCLUDE = Path(farm.get_include())
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wformat=2", "-Werror"]
LOAD, LOAD_MEMORY, RUN, NEW_SESSION, STEP, TRUNCATE, RESET, COPY, FORK = range(9)
ALLOCATED, OVER_THE_INPUT = -1, -2


def enumerators(name):
    """In lower case and without the prefix, in their order in farm.h."""
    [body] = re.findall(rf"enum {name} {{(.*?)}}", (INCLUDE / "farm.h").read_text(), re.S)
    return [x.lower() for x in re.findall(r"FARM_(\w+)", body)]


STATUSES, DTYPES = enumerators("farm_status"), [None, *enumerators("farm_dtype")]


def build(executable, source, compiler, *flags):
    """Compile a program with farm.c, unless another process of this test run has."""
    with Path(f"{executable}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not executable.exists():
            sources = [source, INCLUDE / "farm.c"]
            command = [
                compiler,
                *WARNINGS,
                *flags,
                "-I",
                INCLUDE,
                *sources,
                "-lm",
                "-pthread",
                "-o",
                executable,
            ]
            subprocess.run(command, check=True)
    return executable


class CError(farm.FarmError):
    def __init__(self, status, text):
        super().__init__(text)
        self.status = STATUSES[status]

    def __str__(self):
        return self.message


@contextmanager
def serving(*command, **settings):
    """It fails unless the process ends well, which the sanitizers prevent if they have found anything."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | settings, **pipes) as process:
        yield Runtime(process)
    assert process.returncode == 0


class Runtime:
    def __init__(self, process):
        self.process = process

    def load(self, source, threads=0, seed=None):
        """From a path, or from bytes."""
        kind, source = (LOAD_MEMORY, source) if isinstance(source, bytes) else (LOAD, os.fsencode(source))
        self.call(kind, threads, seed is not None, np.uint64(seed or 0).astype(np.int64), source)
        return Program(self)

    def call(self, *arguments):
        for x in arguments:
            self.process.stdin.write(
                struct.pack("q", len(x)) + x if isinstance(x, bytes) else struct.pack("q", x)
            )
        self.process.stdin.flush()
        if (status := self.number(), message := self.bytes().decode()) != (0, ""):
            raise CError(status, message)

    def number(self):
        return struct.unpack("q", self.process.stdout.read(8))[0]

    def bytes(self):
        return self.process.stdout.read(self.number())

    def ports(self):
        ports = {}
        while (rank := self.number()) >= 0:
            name, dtype = self.bytes().decode(), numpy_dtype(self.bytes().decode())
            dims = [(self.number(), self.bytes().decode()) for _ in range(rank)]
            ports[name] = TensorInfo(dtype, tuple(text if size == -1 else size for size, text in dims))
        return ports


class Program:
    def __init__(self, runtime):
        self.runtime, self.handle, self.target = runtime, runtime.number(), runtime.bytes().decode()
        self.inputs, self.outputs = runtime.ports(), runtime.ports()

    def run(self, feeds, *, callers=0, capacity=ALLOCATED, cut=None, session=None):
        """`callers` threads then repeat the run. `capacity` is of the first output. `cut` ends each input."""
        runtime, arrays = self.runtime, [np.asarray(feeds[name]) for name in self.inputs if name in feeds]
        request = [RUN, self.handle] if session is None else [STEP, session]
        request += callers, capacity, len(self.outputs), len(arrays)
        for x in arrays:
            request += DTYPES.index(x.dtype.name), x.ndim, np.int64(x.shape).tobytes(), x.tobytes()[:cut]
        runtime.call(*request)
        results = {}
        for name in self.outputs:
            dtype, shape = numpy_dtype(runtime.bytes().decode()), np.frombuffer(runtime.bytes(), np.int64)
            results[name] = np.frombuffer(runtime.bytes(), dtype).reshape(shape)
        assert [runtime.bytes() for _ in arrays] == [x.tobytes() for x in arrays]
        return results

    def session(self):
        self.runtime.call(NEW_SESSION, self.handle, 0)
        return Session(self, self.runtime.number())


class Session:
    def __init__(self, program, handle):
        self.program, self.handle = program, handle

    def _call(self, request, length=0):
        self.program.runtime.call(request, self.handle, length)
        return self.program.runtime.number()

    @property
    def length(self):
        return self._call(TRUNCATE, -(2**63))  # which the server takes as only a question

    def run(self, feeds, **options):
        return self.program.run(feeds, session=self.handle, **options)

    def truncate(self, length):
        self._call(TRUNCATE, length)

    def reset(self):
        self._call(RESET)

    def copy(self):
        return Session(self.program, self._call(COPY))
