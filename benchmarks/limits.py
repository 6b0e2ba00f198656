"""The most that this machine can do: multiply-adds on registers, and reads from memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from farm.compiler.codegen.llvm import emit_object
from farm.runtime.loader import Image
from farm.runtime.memory import address, allocate
from farm.runtime.targets import target_named

CHAINS = 12  # independent ones: enough to hide the latency of an FMA, in sixteen registers
STEPS = 4_000_000
STREAMS = 4
BYTES = 2**29  # far more than a cache holds


def _loop(vector, chains, step):
    """`void loop(data, count)`. `step(n)` computes %new{n} from %old{n}; the last values go to `data`."""

    def each(text):
        return "\n".join(text(n) for n in range(chains))

    return f"""
        define void @loop(ptr %data, i64 %count) nounwind {{
        entry:
          {each(lambda n: f"%at{n} = getelementptr {vector}, ptr %data, i64 {n}")}
          {each(lambda n: f"%first{n} = load {vector}, ptr %at{n}")}
          br label %again
        again:
          %i = phi i64 [0, %entry], [%next, %again]
          {each(lambda n: f"%old{n} = phi {vector} [%first{n}, %entry], [%new{n}, %again]")}
          {each(step)}
          %next = add i64 %i, 1
          %more = icmp ult i64 %next, %count
          br i1 %more, label %again, label %done
        done:
          {each(lambda n: f"store {vector} %new{n}, ptr %at{n}")}
          ret void
        }}"""


class Limits:
    def __init__(self):
        target = target_named("host")
        self._width = target.vector_bytes
        vector = f"<{self._width // 4} x float>"

        def multiply_add(n):
            half = f"{vector} splat (float 0.5)"
            return f"%product{n} = fmul contract {vector} %old{n}, splat (float 0.5)\n" + (
                f"%new{n} = fadd contract {half}, %product{n}"
            )

        def read(n):
            return f"""%start{n} = mul i64 %count, {n}
                %index{n} = add i64 %start{n}, %i
                %place{n} = getelementptr {vector}, ptr %data, i64 %index{n}
                %value{n} = load {vector}, ptr %place{n}
                %new{n} = fadd {vector} %old{n}, %value{n}"""

        loops = [_loop(vector, CHAINS, multiply_add), _loop(vector, STREAMS, read)]
        self._image = Image([emit_object(text, target) for text in loops], target)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._multiply_add, self._read = (signature(self._image.address(n, "loop")) for n in range(2))
        self._memory = allocate(BYTES)
        self._memory.view(np.float32).fill(1)

    def flops_per_second(self, threads):
        flops = threads * STEPS * CHAINS * 2 * (self._width // 4)
        return flops / self._seconds(self._multiply_add, STEPS, threads)

    def bytes_per_second(self, threads):
        count = BYTES // threads // STREAMS // self._width
        return threads * count * STREAMS * self._width / self._seconds(self._read, count, threads)

    def _seconds(self, loop, count, threads):
        share = BYTES // threads // self._width * self._width
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(lambda n: loop(address(self._memory) + n * share, count), range(threads)))
            return time.perf_counter() - start
