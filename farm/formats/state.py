"""Rewriting a graph so that its state is updated in place.

A cache that grows gets room to grow into. For `present = Concat(past[8, P, 64], new[8, S, 64])`:

    cache: [8, P + S + spare, 64]           the input, which a session holds
    updated = UpdateSlice(cache, new, P)    the output, which aliases it
    present = updated[:, : P + S]           a view, for the rest of the graph

A run only writes past the first P rows, so a failed one changes nothing, and cutting back only lowers P.
A cache of fixed size that a scatter writes is aliased too. Any other state, such as an RNN's, is written to
new memory, which replaces the old after the run.

Nobody else sees a session's memory, so each cache is held in the layout that its update reads. A tensor that
stacks keys and values becomes two caches.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from farm import ops
from farm.errors import FarmError, UsageError
from farm.formats.constraints import solutions
from farm.formats.selection import state_pairs
from farm.formats.source import Options, Source
from farm.ir import Dim, DType, Graph, Node, Pattern, Symbol, TensorType, parameter, topological_order
from farm.ir.dim_text import dim_text
from farm.ir.dims import Max, as_multiple, at_most, maximum, minimum, substitute, symbols_of
from farm.ir.document import positional_symbols
from farm.ir.state import Growth, State
from farm.ops.simplify import simplify

_UPDATES = ops.Concat | ops.Append | ops.Scatter


@dataclass(frozen=True)
class _Cache:
    """A view of a state tensor, and the `update` of it that the next run finds under the same view."""

    name: str
    update: Node

    @property
    def old(self) -> Node:
        return self.update.inputs[0]

    @property
    def axis(self) -> int | None:
        """The axis that grows."""
        return next((n for n, dim in enumerate(self.old.shape) if dim != self.update.shape[n]), None)

    @property
    def growth(self) -> tuple[Dim, Dim] | None:
        """Its length, and what a run adds to that."""
        n = self.axis
        return None if n is None else (self.old.shape[n], self.update.shape[n] - self.old.shape[n])


def with_state(source: Source, options: Options) -> Source:
    """The source with its state last among its inputs and outputs, as `farm.ir.state` describes."""
    names, graph = [x.name for x in source.graph.inputs], source.graph
    named = state_pairs(names, source.output_names, options)
    pairs = {names.index(x): source.output_names.index(y) for x, y in named.items()}
    caches: dict[int, list[_Cache]] = {}
    if pairs:
        graph = simplify(_with_plain_lengths(simplify(graph), pairs))
        graph = graph.substitute(_one_length(_find_caches(graph, pairs)))
        source, pairs = _with_counts(replace(source, graph=graph), pairs)
        graph = source.graph
        caches = _find_caches(graph, pairs)
    plain = [x for n, x in enumerate(graph.inputs) if n not in pairs]
    given = {found[0] for x in plain for dim in x.shape if (found := as_multiple(dim))}
    for i, o in pairs.items():
        _check_pair(graph.inputs[i], graph.outputs[o], source.output_names[o], given)

    # A session has one length. Caches that grow at another rate, or by an amount in the data, are copied.
    rates = (x.growth for found in caches.values() for x in found)
    growth = next((rate for rate in rates if rate and given.issuperset(symbols_of(rate[1:]))), None)
    caches = {i: found for i, found in caches.items() if all(x.growth in (None, growth) for x in found)}
    held = [cache for found in caches.values() for cache in found]
    if options.cache_dtype and not any(x.growth and x.old.dtype.is_float for x in held):
        raise UsageError("a cache's dtype was given, but no state is a cache of floats that grows in place")
    if not pairs:
        return source

    spare = Symbol("spare rows of the caches")
    new, stores = _in_place(graph, held, spare, options.cache_dtype)
    replaced = [(graph.inputs[i], o) for i, o in pairs.items() if i not in caches]
    kept = [n for n in range(len(graph.outputs)) if n not in pairs.values()] + [o for _, o in replaced]
    inputs = [*plain, *(x for x, _ in replaced), *(x for x, _ in stores)]
    outputs = [*(new[graph.outputs[n]] for n in kept), *(y for _, y in stores)]
    aliases = [(kept.index(o), plain.index(graph.inputs[i])) for o, i in graph.aliases if i not in pairs]
    aliases += [(len(kept) + n, len(inputs) - len(stores) + n) for n in range(len(stores))]
    if growth:
        inputs.append(parameter(TensorType(DType.BOOL, (growth[0], spare, 0)), "length of the caches"))
    effects = tuple(dict.fromkeys(new[x] for x in graph.effects))
    graph = Graph(tuple(inputs), tuple(outputs), graph.weights, tuple(aliases), effects, graph.exact)
    added = growth and Growth(dim_text(substitute(growth[1], positional_symbols(graph))))
    return replace(
        source,
        graph=graph,
        output_names=(*(source.output_names[n] for n in kept), *(x.name for x in held)),
        state=State(len(replaced), tuple(x.axis for x in held), added),
    )


def _with_plain_lengths(graph: Graph, pairs: Mapping[int, int]) -> Graph:
    """Make each length a symbol, whichever of "past + new = total" the reader had solved for."""

    def solved(a: Dim, b: Dim, fixed: Collection[Symbol]) -> Graph:
        found = (x for x in solutions(a, b) if x[0] not in fixed and at_most(0, x[1]))
        best = min(found, key=lambda x: x[0] not in symbols_of([a]), default=None)
        return _substituted(graph, *best) if best else graph

    for i, o in pairs.items():
        for axis in range(min(graph.inputs[i].rank, graph.outputs[o].rank)):
            name = f"{graph.inputs[i].name}.{axis}"
            if not isinstance(dim := graph.inputs[i].shape[axis], int) and not as_multiple(dim):
                graph = solved(dim, symbol := Symbol(name), [symbol])
            update, dim = graph.outputs[o], graph.inputs[i].shape[axis]
            if isinstance(update.op, ops.Append) and isinstance(length := update.shape[axis], Max):
                # Its length is the larger of the past's and the mask's, and a session says which.
                rows = update.inputs[1].shape[axis]
                total = length.left if length.right == dim else length.right
                is_fixed = isinstance(dim, int)
                graph = solved(*((length, dim) if is_fixed else (total, dim + rows)), symbols_of([rows]))
            dim, length = graph.inputs[i].shape[axis], graph.outputs[o].shape[axis]
            if isinstance(dim, Symbol) and not at_most(dim, length) and as_multiple(length):
                given = symbols_of(x for input in graph.inputs for x in input.shape if x == length - dim)
                if given:  # another input is as long as the difference
                    graph = solved(length - dim, symbol := Symbol(f"{name} added"), [symbol, dim])
    return graph


def _substituted(graph: Graph, symbol: Symbol, value: Dim) -> Graph:
    """The graph was built for the symbol's range, so each run first checks that the value lies in it."""
    graph = graph.substitute({symbol: value})
    allowed = maximum(value if symbol.high is None else minimum(value, symbol.high), symbol.low)
    if allowed == value:
        return graph
    limits = f"{symbol.low} or more" if symbol.high is None else f"{symbol.low} to {symbol.high}"
    check = ops.Match(allowed, f"{symbol} would be {{}}, but was compiled for {limits}")
    return replace(graph, effects=(check(ops.dim_value(value, DType.INT64)), *graph.effects))


def _with_counts(source: Source, pairs: Mapping[int, int]) -> tuple[Source, dict[int, int]]:
    """Add a check that each sequence goes on where it ended, so that a wrong mask overwrites no rows.

    One more cache holds, for each position, how many tokens up to there are not padding. So the check still
    holds when a session is cut back.
    """
    graph, names, pairs = source.graph, source.output_names, dict(pairs)
    growing = (x for found in _find_caches(graph, pairs).values() for x in found if x.growth)
    appends = {x.update.inputs[2:]: x for x in growing if isinstance(x.update.op, ops.Append)}
    for (starts, ends), cache in appends.items():
        (length, added), axis = cache.growth or (0, 0), starts.rank
        counts = parameter(TensorType(DType.INT64, (*starts.shape, length)), "counts of tokens")
        first, last = (ops.reshape(x, (*x.shape, 1)) for x in (starts, ends))
        following = ops.Concat(axis)(counts, ops.Minimum(first + ops.Iota(added)() + 1, last))
        latest = ops.cut(ops.pad(counts, (*[0] * axis, 1), [0] * (axis + 1)), {axis: (length, 1, 1)})
        wrong = ops.ReduceSum(tuple(range(axis + 1)), False)(ops.cast(~ops.Equal(latest, first), DType.INT64))
        problem = (
            'the mask or "seqlens_k" disagrees with the session for {} of the sequences: '
            "it must count the tokens that each has had, and the new ones"
        )
        effects = (*graph.effects, ops.Match(0, problem)(wrong, name=cache.update.name))
        pairs[len(graph.inputs)], names = len(graph.outputs), (*names, counts.name)
        graph = replace(
            graph, inputs=(*graph.inputs, counts), outputs=(*graph.outputs, following), effects=effects
        )
    return replace(source, graph=graph, output_names=names), pairs


def _one_length(caches: Mapping[int, Sequence[_Cache]]) -> dict[Symbol, Dim]:
    """Caches start empty, so those that grow at one rate have one length."""
    first: dict[Dim, Dim] = {}
    rates = [x.growth for found in caches.values() for x in found if x.growth]
    return {x: first.setdefault(added, x) for x, added in rates if isinstance(x, Symbol)}


def _find_caches(graph: Graph, pairs: Mapping[int, int]) -> dict[int, list[_Cache]]:
    """For each state tensor that can be updated in place, the caches that are all that is read of it."""
    found = {}
    for i, o in pairs.items():
        x, y = graph.inputs[i], graph.outputs[o]
        views = list(_views_of(graph, x))
        updates = [r for view in views for r in graph.readers[view] if _updates(r, view)]
        caches = {r.inputs[0]: _Cache(x.name, r) for r in updates if _comes_back(x, y, r, updates)}
        covered = set(caches)
        for view in reversed(views):
            if view not in graph.output_set and covered.issuperset(graph.readers[view]):
                covered.add(view)
        if caches and x in covered:
            found[i] = list(caches.values())
    return found


def _views_of(graph: Graph, x: Node) -> Iterator[Node]:
    views = [x]
    for view in views:
        yield view
        views += (reader for reader in graph.readers[view] if reader.op.pattern is Pattern.VIEW)


def _updates(node: Node, view: Node) -> bool:
    """Whether the node keeps the view's size, or appends to an axis of it that can start empty."""
    if not isinstance(node.op, _UPDATES) or node.inputs[0] is not view:
        return False
    if isinstance(node.op, ops.Scatter) or node.type == view.type:
        return not isinstance(node.op, ops.Concat)
    length = view.shape[node.op.axis]
    added = node.shape[node.op.axis] - length
    return isinstance(length, Symbol) and at_most(0, added) and length not in symbols_of([added])


def _comes_back(x: Node, y: Node, update: Node, updates: Sequence[Node]) -> bool:
    """Whether the view of `x` that is updated, when it is taken of `y`, is that update."""
    if (x.dtype, x.rank) != (y.dtype, y.rank):
        return False
    following = {a: b for a, b in zip(x.shape, y.shape, strict=True) if isinstance(a, Symbol)}
    again = y
    try:
        for view in topological_order(update.inputs[:1], [x]):
            again = view.op.map_dims(partial(substitute, values=following))(again)
    except FarmError:
        return False
    # The graph is cut at the updates, so that only a few nodes are simplified.
    new = {node: parameter(node.type) for node in updates}
    for node in topological_order([again], new):
        if not node.inputs or node.op.pattern not in (Pattern.VIEW, Pattern.MOVEMENT):
            return False
        new[node] = node.with_inputs(tuple(new[operand] for operand in node.inputs))
    return simplify(Graph(tuple(new[x] for x in updates), (new[again],))).outputs == (new[update],)


def _check_pair(x: Node, y: Node, output: str, given: Collection[Symbol]) -> None:
    def refusal(problem: str, hint: str | None = None) -> UsageError:
        details = [f'input  "{x.name}" {x.type}', f'output "{output}" {y.type}']
        return UsageError(problem, place=f'state "{x.name}"', details=details, hint=hint)

    if (x.dtype, x.rank) != (y.dtype, y.rank):
        raise refusal("its output has another dtype or number of axes")
    for axis, (dim, following) in enumerate(zip(x.shape, y.shape, strict=True)):
        if isinstance(dim, int) and (at_most(following, dim - 1) or at_most(dim + 1, following)):
            hint = "if the axis should grow, leave its dimension dynamic" if at_most(dim, following) else None
            raise refusal(f"axis {axis} is {dim}, but that of its output is {following}", hint)
        for symbol in set(symbols_of([dim])).difference(given):
            if dim == following or not as_multiple(dim):
                problem = f"nothing gives axis {axis} a size: no other input has {symbol}, and it never grows"
                name = symbol.name if symbol.name.isidentifier() else f"{x.name}.{axis}"
                raise refusal(problem, f"fix it with --dim {name}=N")
            if symbol.low:
                raise refusal(f"axis {axis} starts empty, but {symbol} is compiled for {symbol.low} or more")


def _in_place(
    graph: Graph, caches: Sequence[_Cache], spare: Symbol, cache_dtype: DType | None
) -> tuple[dict[Node, Node], list[tuple[Node, Node]]]:
    """The image of each node once the caches are held, and each cache as an input and as an output."""
    new = {x: x for x in graph.parameters}
    memories: dict[Node, Node] = {}
    for cache in caches:
        shape = [dim + spare if n == cache.axis else dim for n, dim in enumerate(cache.update.shape)]
        dtype = cache_dtype if cache_dtype and cache.growth and cache.old.dtype.is_float else cache.old.dtype
        memory = memories[cache.update] = parameter(TensorType(dtype, tuple(shape)), cache.name)
        new[cache.old] = ops.cast(ops.crop(memory, cache.old.shape), cache.old.dtype)
    updated: dict[Node, Node] = {}
    for node in (x for x in graph.nodes if x not in new):
        operands = tuple(new[x] for x in node.inputs)
        if node not in memories:
            new[node] = node.with_inputs(operands)
            continue
        op, memory, rest = node.op, memories[node], operands[1:]
        if isinstance(op, ops.Concat):
            rest = ops.concatenate(op.axis, *rest), ops.dim_value(operands[0].shape[op.axis], DType.INT64)
        if isinstance(op, ops.Concat | ops.Append):
            op, rest = ops.UpdateSlice(op.axis), (ops.cast(rest[0], memory.dtype), rest[1])
        updated[node] = op(memory, *rest, name=node.name)
        new[node] = ops.cast(ops.crop(updated[node], node.shape), node.dtype)
    return new, [(memories[x.update], updated[x.update]) for x in caches]
