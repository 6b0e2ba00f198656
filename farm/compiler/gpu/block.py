"""What the threads of a block have in common: their numbers, shared memory, barriers and shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from farm.compiler.codegen.arithmetic import Arithmetic
from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.evaluator import Evaluator, Point
from farm.compiler.gpu.memory import DeviceMemory
from farm.compiler.gpu.schedule import WARP
from farm.compiler.loops.lower import unravel
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.terms import Buffer, unproved
from farm.ir import Dim, DType, Symbol
from farm.ir.dims import bounds, minimum, product
from farm.runtime.abi import Status
from farm.runtime.cuda.abi import ALIGNMENT

# If ptxas unrolls a loop that fetches ahead, it waits for the next tile before it multiplies this one.
ROLLED, METADATA = ", !llvm.loop !0", '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'
_WORD = DType.UINT32
_MAX_WORDS = 8  # that a thread hands to the others at once


class Block:
    """One block of threads.

    Every thread must reach each barrier and shuffle, so none returns early: a spare thread stores nothing.
    """

    def __init__(self, name: str, threads: int, memory: DeviceMemory, arithmetic: Arithmetic) -> None:
        self.threads = threads
        self.memory, self.arithmetic, self._f = memory, arithmetic, memory.function
        self.thread = memory.bind(self._register("tid"), threads - 1)
        self._name, self._bytes, self._most = f"@{name}_shared", 0, 0
        self._shared: list[Buffer] = []
        self.exchange = Buffer("exchange", _WORD, _MAX_WORDS * threads)

    def _register(self, name: str) -> Value:
        return self._f.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", _WORD, 1).convert("zext", DType.INT64)

    def number(self, blocks: Dim) -> Dim:
        return 0 if blocks == 1 else self.memory.bind(self._register("ctaid"), blocks - 1)

    def place(self, number: Dim, counts: dict[Symbol, Dim], *, is_inside: bool = False) -> Point:
        """The point with this row-major number. Larger numbers give the last point, with a false `tail`."""
        size = product(counts.values())
        tail = () if is_inside else unproved([size - 1 - number])
        index = unravel(
            self.named(minimum(number, size - 1), size) if tail else number, list(counts.values())
        )
        return Point(dict(zip(counts, map(self.named, index, counts.values()), strict=True)), tail)

    def named(self, index: Dim, count: Dim) -> Dim:
        """Bind the index to one symbol, which keeps the expressions over it short."""
        return index if isinstance(index, int) else self.memory.bind(self.memory.index(index), count - 1)

    def share(self, buffer: Buffer, size: Dim, copies: int = 1, copy: Dim = 0, first: Dim = 0) -> None:
        """Place `size` elements of the buffer, from `first` on, in shared memory.

        Room is made for `copies` of them, and this thread uses number `copy`.
        """
        each = -(-int(bounds(size)[1]) * buffer.dtype.size // ALIGNMENT) * ALIGNMENT
        start = self.memory.index(self._bytes + copy * each)
        text = f"getelementptr i8, ptr addrspacecast (ptr addrspace(3) {self._name} to ptr), {start}"
        self.memory.bases[buffer] = self._f.here(None, text), first
        self._shared.append(buffer)
        self._bytes += copies * each
        self._most = max(self._most, self._bytes)

    def reuse_shared(self) -> None:
        """Let later buffers lie over the earlier ones. A barrier must come between their uses."""
        self._bytes = 0

    def declarations(self) -> list[str]:
        text = f"{self._name} = internal addrspace(3) global [{self._most} x i8] undef, align {ALIGNMENT}"
        return [text] if self._shared else []

    def barrier(self) -> None:
        self._f.barrier("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")

    def prepare_to_fold(self) -> None:
        """Allocate the shared memory that `fold` needs. Call this outside every loop."""
        if self.exchange not in self._shared:
            self.share(self.exchange, self.exchange.size)

    def fold(self, x: Value, apart: int, count: int, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce `x` over each `count` threads whose numbers are `apart` apart. Each gets the result."""
        distance = apart
        while distance < min(apart * count, WARP):
            x = combine(x, _from_words([self._shuffled(word, distance) for word in _words(x)], x))
            distance *= 2
        if distance == apart * count:
            return x
        memory, exchange = self.memory, self.exchange
        places = [n * self.threads for n in range(len(_words(x)))]
        for place, word in zip(places, _words(x), strict=True):
            memory.store(exchange, place + self.thread, word, ())
        self.barrier()
        first = self.thread // (apart * count) * (apart * count) + self.thread % distance
        parts = [
            _from_words([memory.load(exchange, place + first + other, (), ()) for place in places], x)
            for other in range(0, apart * count, distance)
        ]
        self.barrier()
        return reduce(combine, parts)

    def _shuffled(self, word: Value, distance: int) -> Value:
        text = f"call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, {word}, i32 {distance}, i32 {WARP - 1})"
        return self._f.here(_WORD, text)


def _words(x: Value) -> list[Value]:
    if x.lanes > 1:
        return [word for lane in range(x.lanes) for word in _words(x.shuffle([lane]))]
    if x.dtype.size < 8:
        return [x.bitcast(_WORD) if x.dtype.is_float else x.convert("zext", _WORD)]
    bits = x.bitcast(DType.UINT64)
    return [half.convert("trunc", _WORD) for half in (bits, bits >> 32)]


def _from_words(words: Sequence[Value], like: Value) -> Value:
    if like.dtype.size < 8:
        lanes = [word.convert("bitcast" if like.dtype.is_float else "trunc", like.dtype) for word in words]
    else:
        wide = [word.convert("zext", DType.UINT64) for word in words]
        lanes = [
            (low | (high << 32)).bitcast(like.dtype) for low, high in zip(wide[::2], wide[1::2], strict=True)
        ]
    return like.function.pack(lanes) if like.lanes > 1 else lanes[0]


class BlockEvaluator(Evaluator):
    def __init__(self, stage: Stage, block: Block) -> None:
        super().__init__(stage, block.memory, block.arithmetic)
        self._block = block

    def _fail(self, fault: Value, point: Point) -> None:
        with self._f.when(fault & self._memory.holds(point.tail)):  # a spare thread may read anything
            self._f.effect(f"store i32 {Status.INDEX_OUT_OF_RANGE.value}, ptr %status, align 4")
