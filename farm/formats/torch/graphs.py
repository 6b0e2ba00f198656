"""Reading the graphs that AOTAutograd makes: first all that can be converted, and then a part at a time."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map

from farm.errors import FarmError
from farm.formats.source import Source
from farm.formats.torch.layouts import Layout
from farm.formats.torch.sizes import check_tensor
from farm.formats.torch.tracer import Tracer, short_name
from farm.ir import Array, Dim, DType, Graph, Node, Symbol, TensorType, document, parameter, topological_order

_COPY = torch.ops.aten.copy_.default
_ASSERTIONS = ("_assert_tensor_metadata",)  # of what the guards have checked already


class Refusal(FarmError):
    """A node that must be left to eager."""


class Size(NamedTuple):
    """Where a run finds a symbol's value: an argument, or the size or the stride of one of its axes."""

    argument: int
    method: str | None = None
    axis: int = 0


class View(NamedTuple):
    """A result that lies in the memory of an argument or, counting on from those, of one of our outputs."""

    base: int
    layout: Layout | None  # None if it is the base itself
    offset: Dim = 0
    dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Part:
    """Some nodes as one of our graphs, and how a call maps to a run of it."""

    source: Source
    symbols: dict[Symbol, Size]
    # The argument behind each input. An input that carries the symbols follows, and then any random key.
    inputs: list[int]
    frozen: list[int]  # the argument behind each of the first weights
    # What is read by address. No guard covers a saved tensor, a gradient or the result of an eager op.
    expected: list[tuple[int, str, torch.dtype, Layout]]
    outputs: list[tuple[torch.dtype, Layout] | int]  # a new tensor, or the argument that is written over
    copies: list[tuple[int, int]]  # arguments that cannot be written in place, each with its output
    results: list[View | Dim]

    @property
    def is_random(self) -> bool:
        return len(self.source.graph.inputs) > len(self.inputs) + 1

    def __getstate__(self) -> dict[str, Any]:
        graph, title = self.source.graph, self.source.title
        constants = list(map(self.source.weight, range(len(self.frozen), len(graph.weights))))
        return {**vars(self), "source": (document.encode(graph, labels=True), constants, title)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        data, constants, title = state["source"]
        vars(self).update(state, source=_source(document.decode(data)[0], constants, title))


def _source(graph: Graph, constants: Sequence[Array], title: str) -> Source:
    """The constants are the last of the graph's weights. A call supplies those that are frozen."""
    names = tuple(map(str, range(len(graph.outputs))))
    return Source(graph, names, lambda n: constants[n - len(graph.weights)], title=title)


def value_of(node: fx.Node) -> Any:
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def name_of(node: fx.Node) -> str:
    """The module's path and the op, such as `layers.0.norm/native_layer_norm`."""
    if "label" in node.meta:
        return str(node.meta["label"])
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = [path for path, *_ in stack.values() if not path.startswith("G[")]  # those are plain functions
    path = re.sub(r"^L\['\w+'\]|_modules|\[|\]|'", ".", paths[-1] if paths else "")
    return "/".join(filter(None, (re.sub(r"\.+", ".", path).strip("."), node.name)))


def op_of(node: fx.Node) -> str:
    """A higher-order op is named with the op that it wraps."""
    targets = node.target, *(x for x in node.args if isinstance(x, torch._ops.OpOverload))
    names = (str(getattr(x, "overloadpacket", None) or getattr(x, "__name__", x)) for x in targets)
    return " of ".join(names)


def _memory_of(node: fx.Node) -> set[StorageWeakRef]:
    return {StorageWeakRef(x.untyped_storage()) for x in _tensors([node])}


def _tensors(nodes: Iterable[fx.Node]) -> list[Any]:
    return [x for x in tree_leaves([value_of(node) for node in nodes]) if isinstance(x, torch.Tensor)]


def _base(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one is a view of."""
    if node.target is operator.getitem:
        return _base(node.args[0])
    first = node.args[0] if node.args else None
    if not isinstance(first, fx.Node):
        return None
    # Some ops return views without saying so.
    is_view = (
        node.target is _COPY or getattr(node.target, "is_view", False) or _memory_of(node) & _memory_of(first)
    )
    return first if is_view else None


class GraphReader:
    """Converts nodes in order. One that it has not converted is an argument, and becomes a parameter."""

    def __init__(self, arguments: Sequence[fx.Node]) -> None:
        self.tracer, self.arguments = Tracer(), arguments
        self.sizes = self.tracer.sizes
        self.values: dict[fx.Node, Any] = {}
        self.symbols: dict[Symbol, Size] = {}
        self.memories: dict[fx.Node, Node] = {}
        self.assigned: dict[fx.Node, Node] = {}

    def declare_symbols(self) -> None:
        found = []
        for n, value in enumerate(map(value_of, self.arguments)):
            if isinstance(value, torch.SymInt):
                found.append((value, Size(n)))
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
                for method in ("size", "stride"):
                    found += ((x, Size(n, method, k)) for k, x in enumerate(getattr(value, method)()))
        # Plain symbols first, so that formulas of them get none of their own.
        symbolic = (x for x in found if isinstance(x[0], torch.SymInt))
        for size, origin in sorted(symbolic, key=lambda x: not x[0].node.expr.is_Symbol):
            if symbol := self.sizes.declare(size):
                self.symbols[symbol] = origin

    def operand(self, node: fx.Node) -> Any:
        """The node's fake value, bound to ours. An argument is read only once it is needed."""
        if node in self.values:
            return self.values[node]
        value = value_of(node)
        if node.op != "get_attr" and isinstance(value, torch.Tensor):
            check_tensor(value)
            layout = Layout.of(value, self.sizes)
            self.memories[node] = parameter(self.sizes.type(value).with_shape(layout.memory), node.name)
            self.tracer.bind(value, layout.view(self.memories[node]))
        elif isinstance(value, torch.SymFloat):
            self.memories[node] = parameter(TensorType(DType.FLOAT64, ()), node.name)
            self.tracer.bind(value, self.memories[node])
        return self.values.setdefault(node, value)

    def convert(self, node: fx.Node) -> None:
        result = value_of(node)
        if isinstance(result, int | torch.SymInt):
            self.sizes.dim(result)
            self.values[node] = result
            return
        if node.op == "get_attr" or (
            isinstance(node.target, torch._ops.OpOverload) and short_name(node.target) in _ASSERTIONS
        ):
            return
        if node.op != "call_function" or (result is None and node.target is not operator.getitem):
            raise FarmError("it is not supported")
        args, kwargs = tree_map(
            lambda x: self.operand(x) if isinstance(x, fx.Node) else x, (node.args, node.kwargs)
        )
        self.tracer.name = name_of(node)
        if node.target is operator.getitem:
            if node.args[0] in self.arguments:
                raise FarmError("")
            self.values[node] = args[0][args[1]]
        elif node.target is _COPY:
            self._assign(node, *args[:2])
        else:
            self.tracer.apply(node.target, args, kwargs, result)
            self.values[node] = result

    def _assign(self, node: fx.Node, old: Any, new: Any) -> None:
        if node.args[0] not in self.memories:
            raise FarmError("it writes to a tensor that is not an input")
        self.tracer.apply(torch.ops.aten.copy.default, (old, new), {}, value_of(node))
        self.values[node] = value_of(node)
        self.assigned[node.args[0]] = self.tracer.converted(value_of(node))


def refusals(graph: fx.Graph) -> dict[fx.Node, str]:
    """The nodes that must be left to eager, and why. There is no reason for work that needs no kernel."""
    arguments = list(graph.find_nodes(op="placeholder"))
    reader, found = GraphReader(arguments), {}
    reader.declare_symbols()
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        try:
            reader.convert(node)
        except FarmError as error:
            found[node] = error.message if _tensors([node, *node.all_input_nodes]) else ""
            arguments.append(node)
            reader.declare_symbols()
    return found


def read_part(
    nodes: Sequence[fx.Node],
    arguments: Sequence[fx.Node],
    results: Sequence[fx.Node],
    frozen: Collection[fx.Node],
    title: str,
    *,
    exact: bool,
) -> Part:
    """The `frozen` arguments become weights, unless they are written to."""
    reader = GraphReader(arguments)
    reader.declare_symbols()
    for node in nodes:
        try:
            reader.convert(node)
        except FarmError as error:
            raise Refusal(error.message, place=op_of(node)) from None
    sizes, positions = reader.sizes, {node: n for n, node in enumerate(arguments)}
    values: list[Node] = []
    outputs: list[tuple[torch.dtype, Layout] | int] = []

    def new_output(fake: Any, value: Node, layout: Layout) -> int:
        values.append(layout.stored(value))
        outputs.append((fake.dtype, layout))
        return len(arguments) + len(outputs) - 1

    def result_for(node: fx.Node) -> View | Dim:
        fake, root = value_of(node), node
        if node in positions:
            return View(positions[node], None)
        if not isinstance(fake, torch.Tensor):
            return sizes.dim(fake)
        while root not in positions and (base := _base(root)):
            root = base
        whole = value_of(root)
        if root not in positions:
            layout = Layout.of(whole, sizes)
            if not layout.is_dense:  # as when a scatter keeps the strides of a slice
                fake = whole = value_of(root := node)
                layout = Layout.row_major(sizes.shape(fake.shape))
            positions[root] = new_output(whole, reader.tracer.converted(reader.operand(root)), layout)
        if root is node:
            return View(positions[root], None)
        offset = sizes.dim(fake.storage_offset() - whole.storage_offset())
        return View(positions[root], Layout.of(fake, sizes), offset, fake.dtype)

    # Outputs are computed in their order. In the nodes' own, a backward is soon done with each tensor.
    rank = {node: n for n, node in enumerate(nodes)}
    found = {node: result_for(node) for node in sorted(results, key=lambda x: rank.get(x, -1))}
    returned = [found[node] for node in results]
    storages = Counter(storage for x in reader.memories for storage in _memory_of(x))
    copies, overwritten = [], {}
    for target, value in reader.assigned.items():
        fake = value_of(target)
        layout = Layout.of(fake, sizes)
        if layout.is_dense and all(storages[x] == 1 for x in _memory_of(target)):
            overwritten[len(outputs)] = reader.memories[target]
            values.append(layout.stored(value))
            outputs.append(positions[target])
        else:
            copies.append((positions[target], new_output(fake, value, Layout.row_major(layout.shape))))

    used = {*topological_order(values), *overwritten.values()}
    read = [x for x, memory in reader.memories.items() if memory in used]
    fixed = [
        x
        for x in read
        if x in frozen
        and x not in reader.assigned
        and not reader.memories[x].is_dynamic
        and Layout.of(value_of(x), sizes).is_dense
    ]
    live = [x for x in read if x not in set(fixed)]
    bases = (x.base for x in returned if isinstance(x, View) and x.layout)
    viewed = [arguments[n] for n in bases if n < len(arguments)]
    carrier = parameter(TensorType(DType.BOOL, (0, *reader.symbols)), "sizes")
    inputs = (*map(reader.memories.__getitem__, live), carrier, *reader.tracer.keys.inputs_for(values))
    constants = [x for x in reader.tracer.weights if x in used]
    aliases = tuple((n, inputs.index(memory)) for n, memory in overwritten.items())
    graph = Graph(
        inputs, tuple(values), (*map(reader.memories.__getitem__, fixed), *constants), aliases, exact=exact
    )
    return Part(
        _source(graph, [reader.tracer.weights[x]() for x in constants], title),
        reader.symbols,
        [positions[x] for x in live],
        [positions[x] for x in fixed],
        [
            (positions[x], name_of(x), value_of(x).dtype, Layout.of(value_of(x), sizes))
            for x in dict.fromkeys((*live, *viewed))
            if x not in reader.assigned and isinstance(value_of(x), torch.Tensor)
        ],
        outputs,
        copies,
        returned,
    )
