"""The state that a reader keeps while it builds a graph: weights, folded values, sizes and open bodies."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple, TypeAlias

from farm import ops
from farm.errors import FarmError, UsageError
from farm.formats.facts import Facts
from farm.formats.folding import ConstantFolder, DependsOnInput, Loader
from farm.formats.input_dims import InputDims, with_declared_names
from farm.formats.random_keys import RandomKeys
from farm.formats.run_time_sizes import RunTimeSizes
from farm.formats.source import Source
from farm.ir import Array, Dim, Graph, Node, Parameter, Shape, TensorType, parameter, topological_order
from farm.ir.dims import maximum
from farm.ir.document import MAX_NESTING

MAX_READINGS = 4  # of a whole model. Any of them gives a right graph.


class Ranks(NamedTuple):
    actual: Dim
    possible: frozenset[int]


class Builder:
    """The state of one attempt to read a model. All of the model's subgraphs and functions share it."""

    def __init__(self, sizes: RunTimeSizes, progress: Callable[[], None]) -> None:
        """A reader calls `progress` after each node. It may end the attempt, for a better informed one."""
        self.sizes, self.progress = sizes, progress
        self.unknown_input: DependsOnInput | None = None  # names the last input that stopped constant folding
        # The tensors whose rank only a run can tell. Each is padded with leading axes of 1.
        self.ranks: dict[Node, Ranks] = {}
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
                self.unknown_input = error
            return False
        return True

    def value(self, x: Node, name: str = "") -> Array:
        """Fold `x`. Its values then shape the graph, even if they come from a weight."""
        value = self.folder.value(x)
        for dim, dtype in self.folder.assumed(x):
            low, high = ops.integer_range(dtype)
            problem = f"a size of {{}} is computed in {dtype}, which cannot hold it"
            self.sizes.check(maximum(maximum(dim - high, low - dim), 0), name, problem, [dim])
        return value

    def fold_scalar(self, x: Node) -> Dim | None:
        """The value of an integer or boolean scalar, or None if only a run can tell."""
        return self.value(x).item() + 0 if self.can_fold(x) else None

    def as_dim(self, x: Node, name: str) -> Dim:
        """The dimension that equals an integer scalar: its value if it folds, and else a run-time symbol."""
        known = self.fold_scalar(x)
        return self.sizes.as_dim(x if known is None else known, name)

    def of_one_rank(self, results: Sequence[Node]) -> Sequence[Node]:
        if any(x in self.ranks for x in results):
            raise FarmError("the number of axes of one of its body's results varies from run to run")
        return results

    def keep_outside(self, tensors: Iterable[Node]) -> None:
        """Make later bodies capture these tensors and their ancestors, instead of computing them again."""
        self._outside.update(dict.fromkeys(topological_order(tensors, self._outside)))

    @contextmanager
    def body(self, outer: Iterable[Node]) -> Iterator[list[Node]]:
        """Open a branch's or a loop's body, which may use the `outer` tensors. Yields its list of effects."""
        if len(self._outside.maps) > MAX_NESTING:
            raise FarmError(f"branches and loops nest over {MAX_NESTING} deep")
        self.keep_outside(outer)
        saved, self._outside = self._outside, self._outside.new_child()
        try:
            with self.sizes.body() as effects:
                yield effects
        finally:
            self._outside = saved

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


class _Restart(Exception):
    """What an attempt has learnt makes it worth starting again at once."""


def build_source(
    convert: Convert, dims: InputDims, output_names: Iterable[str], *, has_state: bool = False, size: int = 0
) -> Source:
    """Build a graph with `convert`, and add the effects and the weights that it uses.

    `convert` is called again, with a new builder, when an attempt has learnt of the inputs' sizes. So it must
    keep no state between calls. `size` is the model's number of nodes. Attempts are cut short to start again
    only until they have converted that many between them. A session's inputs must agree with its state, so
    with `has_state` every name is believed, and no dynamic size of an input broadcasts.
    """
    facts, steps, readings = Facts(dims, believes_names=has_state), count(), count(1)

    def progress() -> None:
        if next(steps) < size and facts.is_stale:
            raise _Restart

    while True:
        builder = Builder(RunTimeSizes(facts, broadcasts=not has_state), progress)
        try:
            inputs, outputs = map(tuple, convert(builder, facts.shapes))
        except _Restart:
            facts.apply()
            continue
        except FarmError as error:
            if not facts.is_stale or next(readings) > MAX_READINGS:
                raise _blamed(error, builder.unknown_input) from None
        else:
            facts.believe_formulas([dim for x in outputs for dim in x.shape] if has_state else ())
            if not facts.is_stale or next(readings) >= MAX_READINGS:
                break
        facts.apply()
    effects, names = tuple(builder.sizes.effects), tuple(output_names)
    inputs += builder.keys.inputs_for(effects + outputs)
    weights = tuple(x for x in topological_order(effects + outputs) if x in builder.weights)
    loaders = [builder.weights[x] for x in weights]
    ranks = (
        (name, builder.ranks[x].actual) for name, x in zip(names, outputs, strict=True) if x in builder.ranks
    )
    return Source(
        Graph(inputs, outputs, weights, effects=effects),
        names,
        lambda n: loaders[n](),
        dim_names=dims.names,
        reasons=tuple(facts.reasons),
        ranks=tuple(ranks),
    )


def _blamed(error: FarmError, unknown: DependsOnInput | None) -> FarmError:
    """A caller that has an input's values, such as the ONNX backend, can try again with it as a constant."""
    error.message, *error.details = map(with_declared_names, [error.message, *error.details])
    if unknown is None or isinstance(error, DependsOnInput | UsageError):
        return error
    blamed = DependsOnInput(**error.fields())
    blamed.input = unknown.input
    return blamed
