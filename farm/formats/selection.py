"""Choosing a graph's outputs, and pairing its inputs with outputs, by their names."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace

from farm.errors import UsageError
from farm.formats.converters import quoted
from farm.formats.source import Options, Source
from farm.ir import Graph, topological_order
from farm.ir.dims import symbols_of


def state_pairs(inputs: Sequence[str], outputs: Sequence[str], options: Options) -> dict[str, str]:
    """The output for each input that is state. Each `*` of an output takes what its input's `*` matched.

    An input that matches, but has no such output, stays an input: so do a decoder's keys from its encoder.
    """
    pairs: dict[str, str] = {}
    for given, taken in options.state:
        if given.count("*") != taken.count("*"):
            raise UsageError(f'the state patterns "{given}" and "{taken}" need the same number of *')
        pattern, pieces = (
            re.compile("(.*?)".join(map(re.escape, given.split("*"))), re.DOTALL),
            taken.split("*"),
        )
        named = {
            name: "".join(a + b for a, b in zip(pieces, (*match.groups(), ""), strict=True))
            for name in inputs
            if (match := pattern.fullmatch(name))
        }
        if not named:
            problem = f'the state pattern "{given}" matches no input'
            raise UsageError(problem, details=[f"the inputs are {quoted(inputs) or 'none'}"])
        found = {name: output for name, output in named.items() if output in outputs}
        if not found:
            name, output = next(iter(named.items()))
            details = [
                f'the input "{name}" needs the output "{output}"',
                f"the outputs are {quoted(outputs)}",
            ]
            raise UsageError(f'the state pattern "{taken}" matches no output', details=details)
        for name, output in found.items():
            if pairs.setdefault(name, output) != output:
                raise UsageError(f'the state "{name}" is paired with both "{pairs[name]}" and "{output}"')
    return pairs


def wanted_outputs(inputs: Sequence[str], outputs: Sequence[str], options: Options) -> list[str]:
    """The chosen outputs in the order that they were asked for, and then those that are state."""
    if options.outputs is None:
        return list(outputs)
    for name in options.outputs:
        if name not in outputs:
            close = difflib.get_close_matches(name, outputs, n=1)
            raise UsageError(
                f'there is no output "{name}"',
                details=[f"the outputs are {quoted(outputs)}"],
                hint=f'did you mean "{close[0]}"?' if close else None,
            )
    pairs = state_pairs(inputs, outputs, options)
    if both := next((name for name in options.outputs if name in pairs.values()), None):
        raise UsageError(f'the output "{both}" is state, which a session keeps and does not return')
    return list(dict.fromkeys([*options.outputs, *pairs.values()]))


def select_outputs(source: Source, options: Options) -> Source:
    """The source with only the wanted outputs, and only the inputs and weights that those need."""
    if options.outputs is None:
        return source
    graph, names = source.graph, [x.name for x in source.graph.inputs]
    wanted = wanted_outputs(names, source.output_names, options)
    chosen = [source.output_names.index(name) for name in wanted]
    outputs = tuple(graph.outputs[n] for n in chosen)
    targets = {chosen.index(n): graph.inputs[target] for n, target in graph.aliases if n in chosen}
    pairs = state_pairs(names, wanted, options)
    used = set(topological_order([*graph.effects, *outputs, *targets.values()]))
    used.update(x for x in graph.inputs if x.name in pairs)
    # An input that nothing reads may still be the one whose shape gives a symbol its value.
    sizes = set(symbols_of(dim for node in used for dim in node.op.dims()))
    given = {dim for x in graph.inputs if x in used for dim in x.shape}
    inputs = tuple(x for x in graph.inputs if x in used or (sizes - given).intersection(symbols_of(x.shape)))
    weights = [n for n, x in enumerate(graph.weights) if x in used]
    aliases = tuple((n, inputs.index(x)) for n, x in targets.items())
    kept = Graph(
        inputs, outputs, tuple(graph.weights[n] for n in weights), aliases, graph.effects, graph.exact
    )
    return replace(
        source,
        graph=kept,
        output_names=tuple(wanted),
        weight=lambda n: source.weight(weights[n]),
        unused_inputs=tuple(x.name for x in graph.inputs if x not in inputs),
    )
