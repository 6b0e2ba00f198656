"""The most that this machine can do: multiply-adds and dot products on registers, and reads from memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from farm.compiler.codegen.llvm import emit_object
from farm.runtime.loader import Image
from farm.runtime.memory import address, allocate
from farm.runtime.targets import VARIANTS, missing_features, target_named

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


def _best_variant(target):
    runnable = (x for x in VARIANTS.values() if x.baseline == target.name and not missing_features(x))
    return next(runnable, target)


def _dot_loop(dot, lanes):
    """The loop, and the instructions in it. Each chain's total is also an operand, so nothing is hoisted."""
    words, halves = f"<{lanes} x i32>", f"<{2 * lanes} x i16>"
    element = f"i{32 // dot.depth}"
    operands = f"<{dot.depth * lanes} x {element}>"
    first, second = (
        x[min((lanes // 4).bit_length(), len(x)) - 1] if x else "" for x in (dot.intrinsics, dot.widened_by)
    )

    def step(n):
        pair = f"{operands} %x{n}, {operands} splat ({element} 3)"
        add = f"%new{n} = add {words} %old{n}, %sum{n}"
        if dot.accumulates:
            lines = [f"%new{n} = call {words} @llvm.{first}({words} %old{n}, {pair})"]
        elif second:
            widen = f"%sum{n} = call {words} @llvm.{second}({halves} %half{n}, {halves} splat (i16 1))"
            lines = [f"%half{n} = call {halves} @llvm.{first}({pair})", widen, add]
        elif first:
            lines = [f"%sum{n} = call {words} @llvm.{first}({pair})", add]
        else:
            lines = [f"%sum{n} = mul {words} %old{n}, %old{n}", add]
        return "\n".join([f"%x{n} = bitcast {words} %old{n} to {operands}", *lines])

    return _loop(words, CHAINS, step), ", then ".join(f"`{x}`" for x in (first or "mul", second) if x)


class Limits:
    def __init__(self):
        target = _best_variant(target_named("host"))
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

        self._dot = target.dot_products[0]
        dots, names = _dot_loop(self._dot, self._width // 4)
        self.dot_product = f"{names}, on {target.name}" + (
            "" if target.baseline else ": it has no VNNI or `sdot`"
        )
        loops = [_loop(vector, CHAINS, multiply_add), _loop(vector, STREAMS, read), dots]
        self._image = Image([emit_object(text, target) for text in loops], target)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._multiply_add, self._read, self._dots = (
            signature(self._image.address(n, "loop")) for n in range(3)
        )
        self._memory = allocate(BYTES)
        self._memory.view(np.float32).fill(1)
        self._words = allocate(2**20)  # apart, as integers would leave subnormals for the loops of floats

    def flops_per_second(self, threads):
        flops = threads * STEPS * CHAINS * 2 * (self._width // 4)
        return flops / self._seconds(self._multiply_add, STEPS, threads)

    def integer_ops_per_second(self, threads):
        ops = threads * STEPS * CHAINS * 2 * self._dot.depth * (self._width // 4)
        return ops / self._seconds(self._dots, STEPS, threads, self._words)

    def bytes_per_second(self, threads):
        count = BYTES // threads // STREAMS // self._width
        return threads * count * STREAMS * self._width / self._seconds(self._read, count, threads)

    def _seconds(self, loop, count, threads, memory=None):
        memory = self._memory if memory is None else memory
        share = memory.size // threads // self._width * self._width
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(lambda n: loop(address(memory) + n * share, count), range(threads)))
            return time.perf_counter() - start
