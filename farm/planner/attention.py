"""Restating attention that a model has written out as one `Attention` op, and finding what its mask hides.

    MatMul(Softmax(MatMul(q, kᵀ) / 8 + mask), v)    becomes    Attention<scale=0.125>(q, k, v, mask)

A form that this does not match still fuses, by the general rules of `split`.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

from farm import ops
from farm.ir import DType, Graph, Node, Pattern, Shape
from farm.ir.graph import named_after
from farm.planner.names import Merged

SCALES = 1e-6, 1e6  # within these, neither a scale nor its reciprocal overflows or is subnormal
HIDING = -1e30  # a score as low as this has a weight of exactly 0, beside any score of a working model
MAX_STEPS = 8  # between the scores and the softmax


@dataclass(frozen=True)
class _Logits:
    """What a softmax reads, as `softcap(scale * product) + bias`, and the nodes that compute it."""

    nodes: tuple[Node, ...]  # the product is the first
    scale: float = 1.0
    softcap: float = 0.0
    bias: Node | None = None

    def then(self, node: Node, bias: Node | None = None) -> _Logits:
        total = bias + self.bias if bias and self.bias else bias or self.bias
        return replace(self, nodes=(*self.nodes, node), bias=total)


class _Matcher:
    """Matches the nodes of `graph`, and builds over their images in `new`."""

    def __init__(self, graph: Graph, constants: Container[Node], new: Mapping[Node, Node]) -> None:
        self._graph, self._constants, self._new = graph, constants, new

    def _is_batched(self, node: Node) -> bool:
        """A product with a constant or a shared matrix is a dense layer, whose weights are packed once."""
        return node.op == ops.MatMul() and node.inputs[1].rank > 2 and node.inputs[1] not in self._constants

    def attention(self, mixed: Node) -> Node | None:
        if not self._is_batched(mixed) or not self._graph.is_read_once(weights := mixed.inputs[0]):
            return None
        folds = [weights] if _keeps_matrices(weights) else []  # of the heads into the batch
        if folds and not self._graph.is_read_once(weights := weights.inputs[0]):
            return None
        guard = self._nan_guard(weights)
        softmax = weights.inputs[2] if guard else weights
        if softmax.op != ops.Softmax((softmax.rank - 1,)):
            return None
        if (logits := next(self._logits(softmax.inputs[0], MAX_STEPS), None)) is None:
            return None
        product, batch = logits.nodes[0], mixed.inputs[0].shape[:-2]
        scale, (queries, keys) = logits.scale, (self._new[x] for x in product.inputs)
        if not self._graph.exact:
            queries, keys, scale = _without_factors(queries, keys, scale)
        queries, keys = (_rebatched(x, product.shape[:-2], batch) for x in (queries, keys))
        return ops.attend(
            ops.Attention(scale, logits.softcap, bool(guard)),
            queries,
            ops.swap_last_axes(keys),
            self._new[mixed.inputs[1]],
            bias=logits.bias and _rebatched(logits.bias, softmax.shape[:-2], batch),
            name=Merged.of([*logits.nodes, softmax, *guard, *folds, mixed]),
        )

    def _nan_guard(self, node: Node) -> list[Node]:
        """The nodes of `Where(IsNaN(x), 0, x)`, if that is what this one is and nothing else reads `x`."""
        match node.inputs:
            case (Node(op=ops.Not, inputs=(same,)) as test, zero, x) if node.op == ops.Select():
                is_test = (same.op, same.inputs) == (ops.Equal, (x, x)) and _number(zero) == 0
                is_private = len(self._graph.readers[x]) == 3 and x not in self._graph.output_set
                if is_test and is_private and all(map(self._graph.is_read_once, (test, same))):
                    return [same, test, node]
        return []

    def _logits(self, node: Node, steps: int) -> Iterator[_Logits]:
        """The ways to read the node as a function of a product of queries and keys."""
        if not steps or not self._graph.is_read_once(node):
            return
        if self._is_batched(node):
            yield _Logits((node,))
        is_elementwise = node.op.pattern is Pattern.ELEMENTWISE
        for n, x in enumerate(node.inputs):
            if x.shape == node.shape if is_elementwise else _keeps_matrices(node):
                for inner in self._logits(x, steps - 1):
                    if found := self._step(node, n, inner):
                        yield found

    def _step(self, node: Node, position: int, inner: _Logits) -> _Logits | None:
        """The logits after one more node, whose operand at `position` is `inner`."""
        others = [self._new[x] for n, x in enumerate(node.inputs) if n != position]
        number = _number(others[-1]) if others else None
        if node.op == ops.Add:
            return inner.then(node, others[0])
        if isinstance(node.op, ops.Reshape):
            bias = inner.bias and _rebatched(inner.bias, node.inputs[0].shape[:-2], node.shape[:-2])
            return replace(inner, bias=bias).then(node)
        if node.op == ops.Select() and number is not None and number <= HIDING and not self._graph.exact:
            kept = inner.bias or ops.like(0, node)
            bias = ops.where(others[0], *((kept, others[1]) if position == 1 else (others[1], kept)))
            return replace(inner, bias=bias).then(node)
        if inner.bias:
            return None
        if node.op == ops.Tanh and not inner.softcap:
            return replace(inner, softcap=1.0).then(node)
        divides = node.op == ops.Div and position == 0 and not self._graph.exact
        if (node.op == ops.Mul or divides) and number and SCALES[0] < number < SCALES[1]:
            factor = 1 / number if divides else number
            if self._graph.exact and (inner.scale != 1 or inner.softcap):
                return None
            return replace(inner, scale=inner.scale * factor, softcap=inner.softcap * factor).then(node)
        return None


def state_attention(graph: Graph, constants: Container[Node]) -> Graph:
    new = {node: node for node in graph.parameters}
    matcher = _Matcher(graph, constants, new)

    def rule(old: Node, node: Node) -> Node:
        new[old] = matcher.attention(old) or node
        return new[old]

    return graph.rewrite(rule)


def _number(node: Node) -> float | None:
    return node.op.value if isinstance(node.op, ops.Constant) else None


def _keeps_matrices(node: Node) -> bool:
    return isinstance(node.op, ops.Reshape) and node.shape[-2:] == node.inputs[0].shape[-2:]


def _rebatched(x: Node, batch: Shape, new: Shape) -> Node:
    """Matrices that broadcast to `batch`, as matrices that broadcast to `new`, a reshape of it."""
    if batch == new or x.rank <= 2:
        return x
    return ops.reshape(ops.broadcast(x, (*batch, *x.shape[-2:])), (*new, *x.shape[-2:]))


def _without_factors(queries: Node, keys: Node, scale: float) -> tuple[Node, Node, float]:
    """Exporters scale each operand by a root. Scaled keys would be a copy of the whole cache at each step."""
    keys, factor = _unscaled(keys)
    if factor and not _is_scale(factor):
        return queries * ops.reshape(factor, ()), keys, scale
    bare, other = _unscaled(queries)
    if factor and other and _is_scale(other):
        queries, scale = bare, scale * (_number(other) or 1)
    return queries, keys, scale * ((factor and _number(factor)) or 1)


def _is_scale(node: Node) -> bool:
    return SCALES[0] < (_number(node) or 0) < SCALES[1]


def _unscaled(node: Node) -> tuple[Node, Node | None]:
    """The node without any one number that multiplies it below its views, and that number."""
    if node.op.pattern is Pattern.VIEW:
        below, factor = _unscaled(node.inputs[0])
        return node.with_inputs((below,)), factor
    for x, factor in (node.inputs, node.inputs[::-1]) if node.op == ops.Mul else ():
        if factor.type.size == 1 and x.shape == node.shape:
            return x, factor
    return node, None


def skip_hidden_keys(graph: Graph) -> Graph:
    """Give each query the range of keys that its bias does not hide, whatever formula made that bias.

    Layers that share a mask share these ranges. A query that sees no key keeps all of them, as the softmax
    of equally hidden scores is not zero.
    """

    def rule(_: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.Attention | ops.AttentionGrad) or node.dtype is DType.FLOAT16:
            return node
        queries, keys, values, bias, first, stop, final = node.inputs
        mask = bias.inputs[0] if isinstance(bias.op, ops.Broadcast) else bias
        if mask.rank < 2 or 1 in mask.shape[-2:]:
            return node
        key, count = ops.Iota(keys.shape[-2])(), ops.dim_value(keys.shape[-2], DType.INT64)
        is_hidden = (mask <= HIDING) | (key < first) | (key >= stop)
        last = (is_hidden.rank - 1,)
        low = ops.ReduceMin(last, True)(ops.where(is_hidden, count, key))
        high = ops.ReduceMax(last, True)(ops.where(is_hidden, 0, key + 1))
        ends = ops.where(low < count, low, first), ops.where(high > 0, high, stop)
        named = (named_after(node.name, x, (mask, first, stop)) for x in ends)
        return node.with_inputs((queries, keys, values, bias, *named, final))

    return graph.rewrite(rule)
