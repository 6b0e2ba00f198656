"""Lowering attention to an online softmax, which holds the scores of one block of keys at a time.

A task takes a few queries through the keys that any of them sees. For each query it keeps the `top` score so
far, and the `total` weight and the weighted `sums` of the values relative to that score:

    for each block of keys:
        scores = scale * queries @ keysᵀ + bias, or minus infinity where a query does not see a key
        shrink = Exp(top - the new top)
        total = total * shrink + ReduceSum(weights = Exp(scores - the new top))
        sums = sums * shrink + weights @ values
    result = sums / total

Each line is an ordinary stage, so the back ends tile and vectorise it as they do any other. Keys and values
are read where they lie, in either of two forms. A kernel for dynamic shapes holds both.

*Many queries*, as in a prompt: a task takes neighbouring queries of one head. They lie in the lanes, so a key
or a value is broadcast, and the softmax needs no sum across lanes.

*Few queries*, as in a step: a task takes one query in each of the heads that share their keys, and one part
of those keys. The head's elements lie in the lanes. A second sweep combines the parts.

On tensor cores the softmax must stay in registers, so there many queries are one `Attend` term instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from farm import ops
from farm.compiler.loops.lower import Index, Lowering, broadcast_index, ravel, reshaped
from farm.compiler.loops.stage import Blocks, Stage, Sweep
from farm.compiler.loops.tasks import load
from farm.compiler.loops.terms import (
    Attend,
    Buffer,
    Decay,
    Guard,
    Inside,
    Larger,
    Load,
    Number,
    Position,
    Reduce,
    Store,
    Term,
    apply,
    axis,
    extent,
    unproved,
)
from farm.ir import Dim, DType, Graph, Node, Op, Symbol
from farm.ir.dims import at_most, bounds, ceil_divide, less, maximum, minimum, product, substitute
from farm.ir.target import Target

FEW_QUERIES = 8
# Queries in a task, the best first. The last block is padded, so a dynamic length takes a small one.
HEIGHTS, DYNAMIC_HEIGHT = (64, 48, 32, 16), 32
# Keys in a block: whole vectors for few queries, and whole tiles within the first-level cache for many.
FEW_BLOCK, MANY_BLOCK = 96, 72
CACHED_KEYS, MAX_PREFETCHED = 512, 256  # prefetch only for more keys, and for no larger a head
PART_KEYS, MAX_PARTS = 256, 32
MAX_TENSOR_HEAD = 128  # a larger head would not fit in a GPU's registers

_I64, _I32 = DType.INT64, DType.INT32
_add, _sub, _mul = (partial(apply, op) for op in (ops.Add, ops.Sub, ops.Mul))
_select = partial(apply, ops.Select())


def destinations(graph: Graph) -> set[Node]:
    """Where each attention's result is stored: after the reshapes and transposes that alone read it."""
    found = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Attention):
            while graph.is_read_once(node) and _permutes(graph.readers[node][0]):
                [node] = graph.readers[node]
            found.add(node)
    return found


def path_to(node: Node, lowering: Lowering) -> list[Node]:
    """If the node is such a destination: the attention, and the views that lead from it to the node."""
    path = [node]
    while _permutes(path[0]) and not lowering.is_stored(path[0].inputs[0]):
        path.insert(0, path[0].inputs[0])
    return path if isinstance(path[0].op, ops.Attention) else []


def _permutes(node: Node) -> bool:
    return isinstance(node.op, ops.Reshape | ops.Transpose)


def stages(path: Sequence[Node], buffer: Buffer, lowering: Lowering, target: Target) -> Iterator[Stage]:
    attention = _Attention(path, buffer, lowering)
    is_few = less(attention.queries, FEW_QUERIES + 1)
    if is_few != 0:
        yield from _few_queries(attention, attention.queries * is_few)
    if is_few != 1:
        fits = all(size in range(1, MAX_TENSOR_HEAD + 1) for size in (attention.depth, attention.width))
        is_whole = target.has_tensor_cores and attention.dtype is DType.FLOAT32 and fits
        yield from (_on_tensor_cores if is_whole else _many_queries)(attention, 1 - is_few)


class _Attention:
    """The node's operands and result as terms, over the axes `head`, `query` and `key`.

    Indices are first written over whole axes, where they simplify, and a task's own are put in afterwards.
    """

    def __init__(self, path: Sequence[Node], buffer: Buffer, lowering: Lowering) -> None:
        node = path[0]
        assert isinstance(node.op, ops.Attention)
        self.op, self.dtype, self.name = node.op, node.dtype.computed, buffer.name
        self._path, self._buffer, self._lowering = path, buffer, lowering
        *batch, self.queries, self.width = node.shape
        self.keys, self.depth = node.inputs[1].shape[-2:]
        *outer, self.heads = batch or [1]
        self.outer = tuple(axis(f"batch{n}", dim) for n, dim in enumerate(outer))
        self.query, self.key = axis("query", self.queries), axis("key", self.keys)
        self.d, self.e = axis("d", self.depth), axis("e", self.width)

    def operand(self, position: int, head: Dim, *last: Dim, guard: Guard = ()) -> Term:
        x = self._path[0].inputs[position]
        return self._lowering.element(x, broadcast_index((*self.outer, head, *last), x.shape), guard)

    def shared_heads(self) -> int:
        """How many neighbouring heads read the same keys and values."""
        heads = self.heads if isinstance(self.heads, int) else 1
        for count in (n for n in range(heads, 1, -1) if not heads % n):
            member = axis("member", count)
            head = axis("group", heads // count) * count + member
            reads = self.operand(1, head, self.key, self.d), self.operand(2, head, self.key, self.e)
            if not any(member in term.symbols for term in reads):
                return count
        return 1

    def store(self, head: Dim, value: Term) -> Store:
        index: Index = (*self.outer, head, self.query, self.e)[-self._path[0].rank :]
        for view in self._path[1:]:
            if isinstance(view.op, ops.Transpose):
                index = tuple(index[n] for n in view.op.permutation)
            else:
                index = reshaped(index, view.inputs[0].shape, view.shape)
        return Store(self._buffer, ravel(index, self._path[-1].shape), value)

    def result(self, head: Dim, sums: Term, inverse: Term) -> Store:
        """The store of a result, from its weighted sum and the reciprocal of its total weight."""
        value, zero = _mul(sums, inverse), self.number(0)
        if self.op.zeroes_nans:
            value = _select(apply(ops.Less, inverse, self.number(math.inf)), value, zero)
        elif has_keys := unproved([self.keys - 1]):
            value = _select(Inside(DType.BOOL, dims=has_keys), value, zero)
        return self.store(head, value)

    def number(self, value: float) -> Term:
        return Number(self.dtype, value)


def over(along: Symbol, count: Dim, combine: Op, body: Term) -> Term:
    return Reduce(body.dtype, combine, args=(body,), dims=(count,), binds=(along,))


def product_along(along: Symbol, count: Dim, a: Term, b: Term) -> Term:
    return Reduce(a.dtype, ops.Add, True, args=(_mul(a, b),), dims=(count,), binds=(along,))


def weight_of(score: Term, top: Term) -> Term:
    return apply(Decay() if score.dtype is DType.FLOAT32 else ops.Exp, _sub(score, top))


def is_plainly(term: Term, value: Dim | float) -> bool:
    return (isinstance(term, Number) and term.value == value) or (
        isinstance(term, Position) and term.dims == (value,)
    )


class _Task:
    """The online softmax of `height` queries, along the axis `i`."""

    def __init__(self, attention: _Attention, name: str, head: Dim, i: Symbol, *, in_lanes: bool) -> None:
        self._attention, self._head, self.i, self._in_lanes = attention, head, i, in_lanes
        [self.height] = ops.static(extent(i))
        self._name = f"{attention.name}_{name}"
        self._private: list[Buffer] = []
        self._top, self._total = self._buffer("top"), self._buffer("total")
        self._sums = self._buffer("sums", attention.width)

    def _buffer(self, name: str, each: Dim = 1, dtype: DType | None = None) -> Buffer:
        return self._block(name, each * self.height, dtype)

    def _block(self, name: str, size: Dim, dtype: DType | None = None) -> Buffer:
        self._private.append(Buffer(f"{self._name}_{name}", dtype or self._attention.dtype, size))
        return self._private[-1]

    def _at(self, column: Dim, columns: Dim) -> Dim:
        return column * self.height + self.i if self._in_lanes else self.i * columns + column

    def _by(self, column: Symbol) -> tuple[Symbol, Symbol]:
        """A stage's axes. The last is the one to put in the lanes, if either would do."""
        return (column, self.i) if self._in_lanes else (self.i, column)

    @property
    def top(self) -> Term:
        return load(self._top, self.i)

    @property
    def total(self) -> Term:
        return load(self._total, self.i)

    @property
    def sums(self) -> Term:
        return load(self._sums, self._at(self._attention.e, self._attention.width))

    def inverted(self) -> Stage:
        """The stage that replaces each total by its reciprocal."""
        inverse = apply(ops.Div, self._attention.number(1), self.total)
        return Stage((self.i,), (Store(self._total, self.i, inverse),))

    def sweep(
        self, axes: Sequence[Symbol], query: Dim, after: Sequence[Stage], part: Dim = 0, parts: Dim = 1
    ) -> list[Stage]:
        """All of the task's stages. It takes number `part` of so many equal `parts` of the visible keys."""
        a = self._attention
        guard = () if at_most(query + 1, a.queries) or not self._in_lanes else (a.queries - 1 - a.query,)
        of_query = partial(self._of_query, guard)
        ends = [of_query(4, 0), of_query(5, 0)]
        is_whole = is_plainly(ends[0], 0) and is_plainly(ends[1], a.keys) and parts == 1
        longest = int(min(max(bounds(a.keys)[1], 1), MANY_BLOCK if self._in_lanes else FEW_BLOCK))
        dividing = (n for n in range(longest, longest // 2, -1) if is_whole and a.keys % n == 0)
        length = next(dividing, None) or Symbol("length", 1, longest)
        block, start = length if isinstance(length, int) else longest, Symbol("start")
        j, limits = axis("j", length), self._block("limits", 2, _I64)
        queries = self._buffer("queries", a.depth)
        before, sees = self._find_range(ends, guard, limits, part, parts)
        before += [
            Stage(self._by(a.d), (Store(queries, self._at(a.d, a.depth), of_query(0, a.d)),)),
            *self._begin(of_query(6, 0), unproved([-part])),
        ]
        body = self._take_block(queries, of_query(3, a.key), sees, j, block)
        sweep = Sweep(tuple(axes), tuple(self._private), Blocks(limits, block, start, length))
        values: Mapping[Symbol, Dim] = {a.query: query, a.key: start + j}
        return [
            replace(stage.reindex(values, stage.axes), sweep=sweep, repeats=phase is body)
            for phase in (before, body, after)
            for stage in phase
        ]

    def _of_query(self, guard: Guard, position: int, last: Dim) -> Term:
        """An operand that has an axis of queries. One that is the same for all of them needs no guard."""
        element = partial(self._attention.operand, position, self._head, self._attention.query, last)
        return element(guard=guard) if self._attention.query in element().symbols else element()

    def _varies(self, term: Term) -> bool:
        """Whether it differs between the task's queries."""
        return (self._attention.query if self._in_lanes else self.i) in term.symbols

    def _find_range(
        self, ends: Sequence[Term], guard: Guard, limits: Buffer, part: Dim, parts: Dim
    ) -> tuple[list[Stage], list[Term]]:
        """The stages that find the keys to take, and the tests of whether one query sees one of those."""
        a, i = self._attention, self.i
        stages, sees, found = [], [], []
        key = apply(ops.Cast(_I32), Position(_I64, dims=(a.key,)))
        for n, (end, widest) in enumerate(zip(ends, (ops.Minimum, ops.Maximum), strict=True)):
            end = apply(ops.Minimum, apply(ops.Maximum, end, Number(_I64, 0)), Position(_I64, dims=(a.keys,)))
            if self._varies(end):
                own = self._buffer(("first", "stop")[n], dtype=_I32)
                if guard:  # the padding after the last query sees nothing
                    end = _select(
                        Inside(DType.BOOL, dims=guard), end, Position(_I64, dims=(a.keys * (1 - n),))
                    )
                stages.append(Stage((i,), (Store(own, i, apply(ops.Cast(_I32), end)),)))
                sees.append(
                    apply(ops.Less, key, load(own, i)) if n else apply(ops.LessEqual, load(own, i), key)
                )
                end = apply(ops.Cast(_I64), over(i, self.height, widest, load(own, i)))
            stages.append(Stage((), (Store(limits, n, end),)))
            found.append(load(limits, n))
        if parts != 1:
            count = apply(ops.Maximum, _sub(found[1], found[0]), Number(_I64, 0))
            passed = (_mul(count, Position(_I64, dims=(part + n,))) for n in range(2))
            cuts = (_add(found[0], apply(ops.Div, x, Position(_I64, dims=(parts,)))) for x in passed)
            stages.append(Stage((), tuple(Store(limits, n, x) for n, x in enumerate(cuts))))
        return stages, sees

    def _begin(self, sink: Term, is_first: Guard) -> list[Stage]:
        a, i = self._attention, self.i
        # Were the top minus infinity, a block of hidden keys would make the weights NaN.
        top, total = a.number(float(np.finfo(a.dtype.numpy).min)), a.number(0)
        if not is_plainly(sink, -math.inf):
            top = apply(ops.Maximum, top, sink)
            total = _select(Inside(DType.BOOL, dims=is_first), weight_of(sink, top), total)
        return [
            Stage((i,), (Store(self._top, i, top), Store(self._total, i, total))),
            Stage(self._by(a.e), (Store(self._sums, self._at(a.e, a.width), a.number(0)),)),
        ]

    def _prefetches(self, keys: Term, values: Term, block: int) -> list[tuple[Load, ...]]:
        """What to ask for during the scores, during the weighted sums, and during the exponentials."""
        a, following = self._attention, self._attention.key + block

        def at(term: Term, index: Mapping[Symbol, Dim]) -> tuple[Load, ...]:
            loads = (x for x in (term, *term.args) if isinstance(x, Load))
            return tuple(replace(x, dims=(substitute(x.offset, index),)) for x in loads)

        if a.depth != a.width or a.depth not in range(MAX_PREFETCHED + 1):
            return [()] * 3
        if not self._in_lanes:  # bound by memory, so each product asks for what the next one reads
            return [at(values, {a.e: a.d}), at(keys, {a.d: a.e, a.key: following}), ()]
        lines = range(0, ops.static(a.depth)[0] * (bounds(a.keys)[1] > CACHED_KEYS), ops.PANEL)
        rows = (at(values, {a.e: n}) + at(keys, {a.d: n, a.key: following}) for n in lines)
        return [(), (), sum(rows, ())]

    def _take_block(
        self, queries: Buffer, bias: Term, sees: list[Term], j: Symbol, block: int
    ) -> list[Stage]:
        a, i, body = self._attention, self.i, []
        scores, shrink, at = self._buffer("scores", block), self._buffer("shrink"), self._at(j, block)
        keys, values = (a.operand(n, self._head, a.key, last) for n, last in ((1, a.d), (2, a.e)))

        next_values, next_keys, next_block = self._prefetches(keys, values, block)

        def copied(name: str, term: Term, last: Symbol, size: Dim) -> Term:
            """Widening a vector takes as long as widening one number to broadcast, so widen a copy."""
            if not self._in_lanes or (isinstance(term, Load) and term.buffer.dtype is a.dtype):
                return term
            copy = self._block(name, block * size)
            body.append(Stage((j, last), (Store(copy, j * size + last, term),)))
            return load(copy, j * size + last)

        def finished(score: Term, bias: Term) -> Term:
            cap = a.op.softcap
            score = _mul(score, a.number(a.op.scale / (cap or 1)))
            score = _mul(apply(ops.Tanh, score), a.number(cap)) if cap else score
            score = score if is_plainly(bias, 0) else _add(score, bias)
            for test in sees:
                score = _select(test, score, a.number(-math.inf))
            return score

        keys = copied("keys", keys, a.d, a.depth)
        dots = product_along(a.d, a.depth, load(queries, self._at(a.d, a.depth)), keys)
        if not self._in_lanes:  # these sums come out of the lanes one by one, so a second stage finishes them
            body.append(Stage((i, j), (Store(scores, at, dots),), prefetches=next_values))
            dots = load(scores, at)
        elif self._varies(bias):  # it lies along the keys, so a stage of its own transposes it
            body.append(Stage((j, i), (Store(scores, at, bias),)))
            bias = load(scores, at)
        body.append(Stage(self._by(j), (Store(scores, at, finished(dots, bias)),)))

        length = extent(j)
        top = apply(Larger(), over(j, length, Larger(), load(scores, at)), self.top)
        body.append(Stage((i,), (Store(shrink, i, weight_of(self.top, top)), Store(self._top, i, top))))
        weight = weight_of(load(scores, at), self.top)
        total = _add(_mul(self.total, load(shrink, i)), over(j, length, ops.Add, weight))
        body.append(
            Stage((i,), (Store(scores, at, weight), Store(self._total, i, total)), prefetches=next_block)
        )
        mixed = product_along(j, length, load(scores, at), copied("values", values, a.e, a.width))
        sums = _add(_mul(self.sums, load(shrink, i)), mixed)
        body.append(
            Stage(self._by(a.e), (Store(self._sums, self._at(a.e, a.width), sums),), prefetches=next_keys)
        )
        return body


def block_height(queries: Dim) -> int:
    if not isinstance(queries, int):
        return DYNAMIC_HEIGHT
    return min(HEIGHTS, key=lambda n: -(-queries // n) * (n + 1))  # a task has about a query's overhead


def _many_queries(a: _Attention, is_taken: Dim) -> Iterator[Stage]:
    height, head = block_height(a.queries), axis("head", a.heads)
    blocks = axis("queries", ceil_divide(a.queries, height) * is_taken)
    task = _Task(a, "many", head, axis("i", height), in_lanes=True)
    valid = axis("i", height if a.queries % height == 0 else minimum(height, a.queries - blocks * height))
    last = Stage((task.i, a.e), (a.result(head, task.sums, task.total),))
    last = last.reindex({task.i: valid, a.query: blocks * height + valid}, (valid, a.e))
    yield from task.sweep((*a.outer, head, blocks), blocks * height + task.i, [task.inverted(), last])


def _on_tensor_cores(a: _Attention, is_taken: Dim) -> Iterator[Stage]:
    head = axis("head", a.heads)
    lasts: list[Index] = [(a.query, a.d), (a.key, a.d), (a.key, a.e), (a.query, a.key), *[(a.query, 0)] * 3]
    operands = tuple(a.operand(n, head, *last) for n, last in enumerate(lasts))
    whole = Attend(a.dtype, a.op, args=operands, dims=(a.keys, head, a.query, a.e), binds=(a.key, a.d))
    yield Stage(
        (a.query, a.e), (a.store(head, whole),), sweep=Sweep((*a.outer, head, axis("taken", is_taken)), ())
    )


def _few_queries(a: _Attention, queries: Dim) -> Iterator[Stage]:
    count = a.shared_heads()
    group, query, i = axis("group", a.heads // count), axis("query", queries), axis("i", count)
    task = _Task(a, "few", group * count + i, i, in_lanes=False)
    parts = minimum(maximum(ceil_divide(a.keys, PART_KEYS), 1), MAX_PARTS)
    if parts == 1:
        last = Stage((i, a.e), (a.result(group * count + i, task.sums, task.total),))
        yield from task.sweep((*a.outer, group, query), query, [task.inverted(), last])
        return

    part = axis("part", parts)
    shape = (*map(extent, a.outer), minimum(a.queries, FEW_QUERIES), a.heads, parts)
    tops, totals = (Buffer(f"{a.name}_{name}", a.dtype, product(shape)) for name in ("tops", "totals"))
    sums = Buffer(f"{a.name}_sums", a.dtype, product(shape) * a.width)

    def at(head: Dim) -> Dim:
        return ravel((*a.outer, query, head, part), shape)

    own = at(group * count + i)
    saved = [
        Stage((i,), (Store(tops, own, task.top), Store(totals, own, task.total))),
        Stage((i, a.e), (Store(sums, own * a.width + a.e, task.sums),)),
    ]
    yield from task.sweep((*a.outer, group, part, query), query, saved, part, parts)

    head = axis("head", a.heads)
    top, inverse = (Buffer(f"{a.name}_{name}", a.dtype, a.heads) for name in ("top", "inverse"))
    weights = Buffer(f"{a.name}_weights", a.dtype, a.heads * MAX_PARTS)
    weight, place = weight_of(load(tops, at(head)), load(top, head)), head * MAX_PARTS + part
    total = over(part, parts, ops.Add, _mul(weight, load(totals, at(head))))
    mixed = product_along(part, parts, load(weights, place), load(sums, at(head) * a.width + a.e))
    combining = [
        Stage((head,), (Store(top, head, over(part, parts, Larger(), load(tops, at(head)))),)),
        Stage(
            (head,), (Store(weights, place, weight), Store(inverse, head, apply(ops.Div, a.number(1), total)))
        ),
        Stage((head, a.e), (a.result(head, mixed, load(inverse, head)),)),
    ]
    sweep = Sweep((*a.outer, query), (top, inverse, weights))
    yield from (replace(x.reindex({a.query: query}, x.axes), sweep=sweep) for x in combining)
