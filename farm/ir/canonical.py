"""One form for all the graphs that differ only in names and order, so that they share a key.

Outputs and symbols are ordered by structure (see `colouring`), and everything else by first visit:

    given        inputs a[seq], b[seq], with seq in 3..100      return Exp(b) - a
    canonical    inputs %0[s0], %1[s0], with s0 in 2..128       return Exp(%0) - %1
    binding      inputs=(1, 0): the canonical graph's first input is the given one's second
"""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from farm.errors import FarmError
from farm.ir.colouring import structural_order
from farm.ir.dims import Symbol
from farm.ir.graph import Graph, topological_order
from farm.ir.node import Parameter


class Binding(msgspec.Struct, frozen=True):
    """For each input, output and symbol of a canonical graph, its position in the original."""

    inputs: tuple[int, ...]  # among the parameters: the inputs, and then the weights
    outputs: tuple[int, ...]
    symbols: tuple[int, ...]


def canonicalise(graph: Graph, symbols: Sequence[Symbol] | None = None) -> tuple[Graph, Binding]:
    """The canonical graph, in which weights are inputs like any other.

    The binding counts positions in `symbols`, which are the graph's own unless given.
    """
    # Unused inputs are dropped first, or they would affect the order of the symbols that they mention.
    used = _in_order(graph.merge_equal_nodes(), range(len(graph.outputs)))
    outputs, symbol_order = structural_order(used)
    ordered = _in_order(used, outputs)
    canonical, renamed = _rename_symbols(ordered, symbol_order)

    input_positions = {node: n for n, node in enumerate(graph.parameters)}
    given = graph.symbols if symbols is None else symbols
    symbol_positions = {renamed[symbol]: n for n, symbol in enumerate(given) if symbol in renamed}
    return canonical, Binding(
        inputs=tuple(input_positions[node] for node in ordered.inputs),
        outputs=tuple(outputs),
        symbols=tuple(symbol_positions[symbol] for symbol in canonical.symbols),
    )


def _in_order(graph: Graph, order: Sequence[int]) -> Graph:
    """The graph with its outputs in this order, and the inputs that they use in order of first visit."""
    outputs = tuple(graph.outputs[n] for n in order)
    targets = {output: graph.inputs[target] for output, target in graph.aliases}
    overwritten = {new: targets[old] for new, old in enumerate(order) if old in targets}
    visited = topological_order([*outputs, *overwritten.values()])
    inputs = {node: n for n, node in enumerate(x for x in visited if isinstance(x.op, Parameter))}
    return Graph(tuple(inputs), outputs, aliases=tuple((n, inputs[x]) for n, x in overwritten.items()))


def _rename_symbols(graph: Graph, order: Sequence[Symbol]) -> tuple[Graph, dict[Symbol, Symbol]]:
    """Number the symbols, and widen their ranges to powers of two so that more graphs share a kernel."""
    exact = {symbol: Symbol(f"s{n}", symbol.low, symbol.high) for n, symbol in enumerate(order)}
    widened = {old: _widened(new) for old, new in exact.items()}
    try:
        result = graph.substitute(widened)
        result.check_wiring()
    except FarmError:  # some shapes agree only within the exact ranges
        return graph.substitute(exact), exact
    return result, widened


def _widened(symbol: Symbol) -> Symbol:
    low, high = symbol.low, symbol.high
    if isinstance(high, int) and high:
        high = 1 << (high - 1).bit_length()
    return Symbol(symbol.name, low and 1 << (low.bit_length() - 1), high)
