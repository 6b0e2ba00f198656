"""Seeded sizes and inputs to verify a kernel on, inside the domain of each of its ops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Sequence

import numpy as np

from farm import ops
from farm.errors import FarmError, Unverifiable
from farm.ir import Array, DType, Graph, Node, Op, Symbol, topological_order
from farm.ir.dims import bounds, substitute
from farm.workers.verify.budget import check_affordable
from farm.workers.verify.tolerance import is_defined

Domain = tuple[float, float]

LARGEST_DIMENSION = 512
MOST_ELEMENTS = 1 << 20  # in a tensor whose size is ours to choose
ODD_DIMENSION = 37
RANDOM_SIZES, RANDOM_INPUTS = 12, 16  # tries, when all else has failed

_INDEXED = ops.Gather | ops.Scatter | ops.UpdateSlice
_FEW_VALUES = (None, (0, 1), (0,), (1,))  # None leaves an input as it was drawn
_ANY: Domain = (-math.inf, math.inf)
_POSITIVE: Domain = (0.1, math.inf)
_SCALE: Domain = (1e-4, 1e-3)  # of a sum of bytes, so that quantising it again seldom saturates
_UNIT: Domain = (-0.95, 0.95)
_OPERAND_DOMAINS: dict[Op, tuple[Domain, ...]] = {
    **dict.fromkeys((ops.Log, ops.Log1p, ops.Sqrt), (_POSITIVE,)),
    **dict.fromkeys((ops.Asin, ops.Acos, ops.Atanh), (_UNIT,)),
    **dict.fromkeys((ops.Div, ops.Rem), (_ANY, _POSITIVE)),
    ops.Pow: (_POSITIVE, _POSITIVE),
    ops.Acosh: ((1.1, math.inf),),
}


def samples(graph: Graph) -> Iterator[tuple[dict[Symbol, int], Graph, list[Array]]]:
    """Values for the symbols, the graph at those sizes, and its inputs.

    A kernel's ranges are widened, and it does not know how its sizes are related. So the shapes or the
    indices may be in error at the usual sizes, and then others take their place.
    """
    usual, tried, reason = list(sample_sizes(graph)), [], Unverifiable("no sampled size is valid")
    missing = filled = 0  # the sizes that were invalid and are not yet replaced; samples that have results
    for n, values in enumerate(itertools.chain(usual, _other_sizes(graph))):
        if n >= len(usual) and not missing:
            return
        if values in tried:
            continue
        tried.append(values)
        try:
            sized = graph.substitute(values)
            check_affordable(sized)
            inputs = sample_inputs(sized)
        except FarmError as error:
            reason = error if isinstance(error, Unverifiable) else reason
            missing += n < len(usual)
            continue
        yield values, sized, inputs
        if any(node.type.size != 0 for node in sized.outputs):
            filled += 1
            missing -= n >= len(usual)
    if missing and not filled:
        raise reason


def sample_sizes(graph: Graph) -> Iterator[dict[Symbol, int]]:
    """Values for the symbols: each end of their ranges, and odd ones that differ from each other."""
    seen = []
    for size, spread in ((0, 0), (LARGEST_DIMENSION, 0), (ODD_DIMENSION, 2)):
        if (values := affordable_sizes(graph, size, spread)) not in seen:
            seen.append(values)
            yield values


def affordable_sizes(graph: Graph, size: int, spread: int = 0) -> dict[Symbol, int]:
    """Values near `size` and `spread` apart, or smaller ones if those would make a tensor huge."""
    counts = {node.type.size for node in (*graph.inputs, *graph.nodes)}
    while True:
        values = {
            s: int(min(max(size + n * spread, s.low), s.bounds[1])) for n, s in enumerate(graph.symbols)
        }
        dynamic = (bounds(substitute(n, values))[1] for n in counts if not isinstance(n, int))
        if size <= 3 or all(n <= MOST_ELEMENTS for n in dynamic):
            return values
        size = size // 2 | size % 2


def _other_sizes(graph: Graph) -> Iterator[dict[Symbol, int]]:
    """For symbols that must be equal, or multiples of something, or in some order."""
    for size in (24, 64, 5, 2, 1):
        yield affordable_sizes(graph, size)
    yield affordable_sizes(graph, ODD_DIMENSION, -2)
    rng = np.random.default_rng(0)
    for _ in range(RANDOM_SIZES):
        yield {s: int(min(s.low + rng.choice((0, 1, 2, 3, 7, 16, 31)), s.bounds[1])) for s in graph.symbols}


def sample_inputs(graph: Graph) -> list[Array]:
    """Inputs for a graph with no symbols, at which every index is in range. Raises if none are found."""
    indexed = [node for node in graph.nodes if isinstance(node.op, _INDEXED)]
    indices = [node.inputs[2 if isinstance(node.op, ops.UpdateSlice) else 1] for node in indexed]
    for inputs in _candidates(graph, set(topological_order(indices))):
        if not indexed or is_defined(Graph(graph.inputs, tuple(indexed)), inputs):
            return inputs
    raise Unverifiable("no sampled input gives indices that are in range")


def _candidates(graph: Graph, steering: Container[Node]) -> Iterator[list[Array]]:
    """Random inputs, and then ones in which those that steer an index take ever fewer values.

    Another kernel may have made one input from another, such as a row's maximum, which this one looks for.
    Among few values, such relations hold by chance.
    """
    drawn, rng = _draw_inputs(graph), np.random.default_rng(0)
    yield drawn

    def coarse(node: Node, x: Array, values: Sequence[int] | None) -> Array:
        if values is None or node not in steering:
            return x
        return np.asarray(rng.choice(values, x.shape)).astype(x.dtype)

    for floats, others in itertools.product(_FEW_VALUES, repeat=2):
        if floats or others:
            yield [
                coarse(node, x, floats if node.dtype.is_float else others)
                for node, x in zip(graph.inputs, drawn, strict=True)
            ]
    for _ in range(RANDOM_INPUTS):
        yield [
            coarse(node, x, [int(rng.integers(-1, 4))]) for node, x in zip(graph.inputs, drawn, strict=True)
        ]


def _draw_inputs(graph: Graph) -> list[Array]:
    domains = dict.fromkeys((*graph.inputs, *graph.nodes), _ANY)
    for node in reversed(graph.nodes):
        for x, domain in zip(node.inputs, _operand_domains(node, domains[node]), strict=True):
            domains[x] = _narrowed(domains[x], domain)
    rng = np.random.default_rng(0)
    return [_draw(node, domains[node], rng) for node in graph.inputs]


def _operand_domains(node: Node, wanted: Domain) -> tuple[Domain, ...]:
    """Where the operands should lie for the op to be defined, and its result likely to lie in `wanted`."""
    if node.op in (ops.Exp, ops.Abs) or (node.op == ops.Mul and node.inputs[0] is node.inputs[1]):
        return (_ANY,) * len(node.inputs)  # the result is positive anyway
    if isinstance(node.op, ops.Gather):
        return wanted, (0, max(bounds(node.inputs[0].shape[node.op.axis])[0] - 1, 0))
    if isinstance(node.op, ops.Scatter):
        return wanted, (0, max(bounds(node.shape[0])[0] - 1, 0)), wanted
    if isinstance(node.op, ops.UpdateSlice):
        x, rows = (operand.shape[node.op.axis] for operand in node.inputs[:2])
        return wanted, wanted, (0, max(bounds(x - rows)[0], 0))
    if isinstance(node.op, ops.Attention | ops.AttentionGrad):
        length, depth = (max(bounds(dim)[0], 1) for dim in node.inputs[1].shape[-2:])
        unit = (-2 / depth**0.25, 2 / depth**0.25)
        return unit, unit, wanted, _ANY, (0, length // 2), (length // 2 + 1, length), _ANY
    if isinstance(node.op, ops.Fields | ops.Words) or ops.multiplies_bytes(node):
        return tuple(ops.integer_range(x.dtype) for x in node.inputs)  # where an instruction could saturate
    if node.op == ops.Mul and node.dtype.is_float and any(map(_is_integer_sum, node.inputs)):
        return tuple(_ANY if _is_integer_sum(x) else _SCALE for x in node.inputs)
    if isinstance(node.op, ops.MatMul) and node.dtype.is_float:
        # Sums of about 1, so that an activation or a softmax after them is not saturated.
        limit = 2 / max(bounds(node.inputs[0].shape[-1])[0], 1) ** 0.25
        return (_narrowed(wanted, (-limit, limit)),) * 2
    own = _OPERAND_DOMAINS.get(node.op, (_ANY,) * len(node.inputs))
    return tuple(_narrowed(domain, wanted) for domain in own)


def _is_integer_sum(node: Node) -> bool:
    """Whether it is a product of bytes as a float, less any terms for zero points."""
    while node.op == ops.Sub or isinstance(node.op, ops.Cast | ops.Reshape):
        node = node.inputs[0]
    return ops.multiplies_bytes(node)


def _narrowed(domain: Domain, other: Domain) -> Domain:
    low, high = max(domain[0], other[0]), min(domain[1], other[1])
    return (low, high) if low <= high else domain


def _draw(node: Node, domain: Domain, rng: np.random.Generator) -> Array:
    shape, dtype = ops.static(*node.shape), node.dtype
    if dtype is DType.BOOL:
        return np.asarray(rng.integers(0, 2, shape, np.bool_))
    reach = 3 if dtype.is_float else 20
    low = -reach if math.isinf(domain[0]) else domain[0]
    high = reach if math.isinf(domain[1]) else domain[1]
    if dtype.is_float:
        return np.asarray(rng.uniform(low, high, shape), dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    least, most = max(math.ceil(low), limits.min), min(math.ceil(high), limits.max)
    return np.asarray(rng.integers(least, most, shape, dtype.numpy, endpoint=True))
