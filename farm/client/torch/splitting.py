"""The safety net: PyTorch runs the nodes that we refuse, and those between them are compiled."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import torch
from torch import fx

from farm.formats.torch.graphs import value_of

# A function of a list of arguments, which it empties so that they can be freed.
Boxed: TypeAlias = Callable[[list[Any]], list[Any]]
# Takes some nodes, the arguments of their function, and the nodes that it returns.
Compile: TypeAlias = Callable[[Sequence[fx.Node], Sequence[fx.Node], Sequence[fx.Node]], Boxed]


def _working(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op not in ("placeholder", "output")]


def whole(module: fx.GraphModule, compile: Compile) -> Boxed:
    graph = module.graph
    returned = graph.output_node().args[0]
    results = [x for x in returned if isinstance(x, fx.Node)]
    run = compile(_working(graph), graph.find_nodes(op="placeholder"), results)
    if len(results) == len(returned):
        return run
    return partial(
        _with_constants, run, [(n, x) for n, x in enumerate(returned) if not isinstance(x, fx.Node)]
    )


def _with_constants(function: Boxed, constants: list[tuple[int, Any]], arguments: list[Any]) -> list[Any]:
    results = function(arguments)
    for place, constant in constants:
        results.insert(place, constant)
    return results


def around(module: fx.GraphModule, refused: Collection[fx.Node], compile: Compile) -> Boxed:
    graph = fx.Graph()
    new: dict[fx.Node, fx.Node] = {}
    sizes: list[fx.Node] = []  # the integers so far, one of which may be all that gives a symbol's value

    def copy(node: fx.Node) -> None:
        new[node] = graph.node_copy(node, new.__getitem__)
        if isinstance(value_of(node), torch.SymInt) and node.op != "output":
            sizes.append(node)

    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            copy(node)
    working = (node for node in _working(module.graph) if node.op != "get_attr")
    for is_refused, group in groupby(working, refused.__contains__):
        nodes = list(group)
        if is_refused:
            for node in nodes:
                copy(node)
            continue
        # A `getitem` goes with its operand, since a part returns no tuples.
        nodes = [x for x in nodes if x not in new]
        nodes += (y for x in list(nodes) for y in x.users if y.target is operator.getitem and y not in nodes)
        inside = set(nodes)
        read = (x for node in nodes for x in node.all_input_nodes if x not in inside and x.op != "get_attr")
        given = list(dict.fromkeys([*read, *sizes]))
        results = [node for node in nodes if not inside.issuperset(node.users)]
        call = graph.call_function(
            _call, (graph.get_attr(name := f"part{len(new)}"), [new[x] for x in given])
        )
        setattr(module, name, compile(nodes, given, results))
        new.update(dict.fromkeys(nodes))
        new.update((node, graph.call_function(operator.getitem, (call, n))) for n, node in enumerate(results))
    copy(module.graph.output_node())
    graph.set_codegen(fx.graph._BoxedCodeGen())
    forward = fx.GraphModule(module, graph).forward
    return lambda arguments: forward(arguments)


def _call(function: Boxed, arguments: list[Any]) -> list[Any]:
    return function(arguments)
