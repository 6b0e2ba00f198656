"""The state that a reader keeps while it builds a graph: weights, folded values, sizes and open bodies."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

from farm import ops
from farm.errors import FarmError
from farm.formats.constraints import solve_shapes
from farm.formats.folding import ConstantFolder, DependsOnInput, Loader
from farm.formats.input_dims import InputDims
from farm.formats.random_keys import RandomKeys
from farm.formats.run_time_sizes import RunTimeSizes, solve_run_time_sizes
from farm.formats.source import Source
from farm.ir import Dim, Graph, Node, Parameter, Shape, TensorType, parameter, topological_order
from farm.ir.document import MAX_NESTING


class Builder:
    """The state of one attempt to read a model. All of the model's subgraphs and functions share it."""

    def __init__(self, sizes: RunTimeSizes) -> None:
        self.sizes = sizes
        self.weights: dict[Node, Loader] = {}
        self.folder = ConstantFolder(self.weights)
        self.keys = RandomKeys(self.as_weight)
        self._scalar_weights: dict[Node, Node] = {}
        self._outside: ChainMap[Node, None] = ChainMap()  # what bodies capture, with a map for each open body

    def constant(self, type: TensorType, load: Loader, name: str) -> Node:
        """A constant tensor. A scalar becomes part of the graph, and anything larger becomes a weight."""
        if not type.rank:
            return ops.constant(load(), type.dtype)
        weight = parameter(type, name)
        self.weights[weight] = load
        return weight

    def as_weight(self, x: Node) -> Node:
        """Turn a scalar constant into a weight, and return any other node unchanged.

        Use it for a number that training or calibration chose, so that its value changes no kernel's key.
        """
        if isinstance(x.op, ops.Constant) and x not in self._scalar_weights:
            self._scalar_weights[x] = parameter(x.type, x.name)
            self.weights[self._scalar_weights[x]] = x.op.reference
        return self._scalar_weights.get(x, x)

    def can_fold(self, x: Node) -> bool:
        """Whether `folder.value` can evaluate `x` while the model is read."""
        try:
            self.folder.value(x)
        except FarmError as error:
            if isinstance(error, DependsOnInput):
                self.sizes.unknown_input = error
            return False
        return True

    def fold_scalar(self, x: Node) -> Dim | None:
        """The value of an integer or boolean scalar, or None if only a run can tell."""
        return self.folder.value(x).item() + 0 if self.can_fold(x) else None

    def keep_outside(self, tensors: Iterable[Node]) -> None:
        """Make later bodies capture these tensors and their ancestors, instead of computing them again."""
        self._outside.update(dict.fromkeys(topological_order(tensors, self._outside)))

    @contextmanager
    def body(self, outer: Iterable[Node]) -> Iterator[list[Node]]:
        """Open a branch's or a loop's body, which may use the `outer` tensors. Yields its list of effects."""
        if len(self._outside.maps) > MAX_NESTING:
            raise FarmError(f"branches and loops nest over {MAX_NESTING} deep")
        self.keep_outside(outer)
        saved = self.sizes.effects, self._outside
        self.sizes.effects, self._outside = [], self._outside.new_child()
        yield self.sizes.effects
        self.sizes.effects, self._outside = saved

    def capture(self, *bodies: Graph) -> tuple[tuple[Graph, ...], list[Node]]:
        """Closure conversion: give every body one more input for each outer tensor that any of them uses.

        Returns the new bodies, and the outer tensors in the order of those inputs.
        """
        captured: dict[Node, None] = {}
        for body in bodies:
            inside = topological_order(body.roots, self._outside)
            for x in (*body.outputs, *(x for node in inside for x in node.inputs)):
                is_outside = isinstance(x.op, Parameter) or (x.inputs and x in self._outside)
                if is_outside and x not in body.inputs:
                    captured[x] = None
        inputs = {x: parameter(x.type, x.name) for x in captured}
        extended = (Graph((*x.inputs, *captured), x.outputs, effects=x.effects) for x in bodies)
        return tuple(body.replace_tensors(inputs) for body in extended), list(captured)


# Takes a builder and each input's shape, and returns the graph's inputs and outputs.
Convert: TypeAlias = Callable[[Builder, Mapping[str, Shape]], tuple[Sequence[Node], Sequence[Node]]]


def build_source(convert: Convert, dims: InputDims, output_names: Iterable[str]) -> Source:
    """Build a graph with `convert`, and add the effects and the weights that it uses.

    `convert` is called again, with a new builder, whenever it needs two different dimensions to be equal.
    So it must keep no state between calls.
    """

    def attempt(shapes: Mapping[str, Shape], sizes: RunTimeSizes) -> tuple[Graph, list[Loader]]:
        builder = Builder(sizes)
        inputs, outputs = map(tuple, convert(builder, shapes))
        effects = tuple(sizes.effects)
        inputs += builder.keys.inputs_for(effects + outputs)
        weights = tuple(x for x in topological_order(effects + outputs) if x in builder.weights)
        return Graph(inputs, outputs, weights, effects=effects), [builder.weights[x] for x in weights]

    graph, loaders = solve_shapes(lambda shapes: solve_run_time_sizes(partial(attempt, shapes)), dims)
    return Source(graph, tuple(output_names), lambda n: loaders[n](), dim_names=dims.names)
