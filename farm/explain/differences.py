"""Finds the root causes of the difference between two kernels, and leaves out their consequences.

For example, take the mean of each row of a float32[8, 64], and of a float32[8, 96]. The kernels differ in the
input's shape, and in the constant that scales the sum. That constant follows from the size, so only one
difference is reported: the dimension at axis 1 of x0 is 64 here and 96 there.

The two graphs are walked in step from their outputs. Casts and views are skipped, since a change of dtype or
size adds and removes them. If the ops do not line up, only the arguments and the counts of ops are compared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

from farm import ops
from farm.errors import FarmError
from farm.explain.formula import attribute_text, formula
from farm.ir import Dim, DType, Graph, Node, Parameter, Pattern, Shape
from farm.ir.dims import exact_quotient
from farm.protocol.explanations import Difference

_SIZES = ("shape", "size", "dim")
_CHOSEN_BY_SIZE = ("starts", "before", "after", "matrix")  # the last is Winograd's, for a size of tile
_Pair = tuple[Node, Node]


class _Alignment(NamedTuple):
    working: list[_Pair]  # leaves, and nodes that do work
    passed: list[tuple[list[Node], list[Node]]]  # the casts and views before each use of those


def differences(here: Graph, there: Graph, names: Sequence[str] = ()) -> list[Difference] | None:
    """The differences between two distinct kernels, or None if they are unrelated.

    `names` are the user's names for the inputs of `here`.
    """
    if len(here.outputs) != len(there.outputs):
        return None
    places = {node: f"x{n}" for n, node in enumerate(here.inputs)}
    places |= {node: f'"{name}"' for node, name in zip(here.inputs, names, strict=False) if name}
    outputs = (sorted(graph.outputs, key=_sort_keys(graph).__getitem__) for graph in (here, there))
    results = list(zip(next(outputs), next(outputs), strict=True))
    aligned = _align(results)
    found = _in_step(here, there, aligned, results, places) if aligned else _at_the_ends(here, there, places)
    first: dict[tuple[str, str, str], Difference] = {}
    for each in found:
        first.setdefault((each.aspect, each.here, each.there), each)
    return list(first.values()) or None


def _in_step(
    here: Graph, there: Graph, aligned: _Alignment, results: Sequence[_Pair], places: Mapping[Node, str]
) -> list[Difference]:
    inputs = [(a, b) for a, b in aligned.working if isinstance(a.op, Parameter)]
    in_step = [pair for a, b in aligned.passed if _ops(a) == _ops(b) for pair in zip(a, b, strict=True)]
    dtypes = list(_dtypes(inputs, places)) or list(_dtypes([*results, *aligned.working, *in_step], places))
    sizes = [x for a, b in inputs for x in _sizes(a.shape, b.shape, places[a])]
    if sizes and len(inputs) == len(aligned.working) and not in_step:
        return []  # both only move data, and in other ways
    # Axes of one element come and go, and views are rewritten around them.
    views = [(a, b) for a, b in in_step if not sizes or 1 not in a.shape + b.shape]
    attributes = _attributes([*aligned.working, *views], is_resized=bool(sizes))
    found = [*sizes, *dtypes, *_constants(aligned.working, inputs), *attributes]
    if not found or len(inputs) > min(len(here.inputs), len(there.inputs)):
        found.append(_first_other_line(here, there))
    return found


def _at_the_ends(here: Graph, there: Graph, places: Mapping[Node, str]) -> list[Difference]:
    """Kernels with other ops are related if their arguments have the same shapes and most ops are shared.

    Readers write some ops differently for each dtype, so a change of dtype is taken to be the whole cause.
    """
    shapes = [[x.shape for x in (*graph.inputs, *graph.outputs)] for graph in (here, there)]
    ours, theirs = (
        Counter(x.op.name for x in graph.nodes if x.inputs and not _is_passed_over(x))
        for graph in (here, there)
    )
    if shapes[0] != shapes[1] or 2 * (ours & theirs).total() < max(ours.total(), theirs.total()):
        return []
    return list(_dtypes(zip(here.inputs, there.inputs, strict=True), places)) or [
        _first_other_line(here, there)
    ]


def _is_passed_over(node: Node) -> bool:
    return node.op.pattern is Pattern.VIEW or isinstance(node.op, ops.Cast)


def _sort_keys(graph: Graph) -> dict[Node, tuple[int, str]]:
    """Sort keys for outputs that, unlike the canonical order, do not depend on sizes or constants."""
    keys = dict.fromkeys(graph.parameters, (0, ""))
    for node in graph.nodes:
        below = [keys[x] for x in node.inputs]
        depth = max((depth for depth, _ in below), default=0) + 1
        text = node.op.name + "".join(text[:16] for _, text in below)
        keys[node] = below[0] if _is_passed_over(node) else (depth, text)
    return keys


def _behind(node: Node) -> tuple[Node, list[Node]]:
    passed = []
    while _is_passed_over(node):
        passed.append(node)
        node = node.inputs[0]
    return node, passed


def _align(outputs: Iterable[_Pair]) -> _Alignment | None:
    working: dict[_Pair, None] = {}
    passed, stack = [], list(outputs)[::-1]
    partners: dict[Node, Node] = {}
    while stack:
        (a, over_a), (b, over_b) = map(_behind, stack.pop())
        passed.append((over_a, over_b))
        if a.op.name != b.op.name or len(a.inputs) != len(b.inputs):
            return None
        if a.inputs and partners.setdefault(a, b) is not b:  # which also keeps the walk linear
            return None
        if (a, b) not in working:
            working[a, b] = None
            stack += reversed(list(zip(a.inputs, b.inputs, strict=True)))
    return _Alignment(list(working), passed)


def _ops(nodes: Iterable[Node]) -> list[str]:
    return [node.op.name for node in nodes]


def _dtypes(pairs: Iterable[_Pair], places: Mapping[Node, str]) -> Iterator[Difference]:
    for a, b in pairs:
        if a.dtype != b.dtype:
            yield Difference("dtype", a.dtype.value, b.dtype.value, places.get(a, a.op.name))


def _size_text(dim: Dim) -> str:
    """A size, written as `--dim` takes it."""
    if isinstance(dim, int):
        return str(dim)
    low, high = dim.bounds
    return "dynamic" if high == float("inf") else f"{low}:{high}"


def _sizes(here: Shape, there: Shape, place: str) -> Iterator[Difference]:
    ours, theirs = (tuple(map(_size_text, shape)) for shape in (here, there))
    if len(ours) != len(theirs):
        yield Difference("dimension", attribute_text(ours), attribute_text(theirs), place)
        return
    for axis, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if a != b:
            yield Difference("dimension", a, b, f"axis {axis} of {place}")


def _constants(pairs: Sequence[_Pair], inputs: Sequence[_Pair]) -> Iterator[Difference]:
    # A mean divides by the number of its terms, and a size may be used as a number.
    counts = {(_terms(a), _terms(b)) for a, b in pairs if a.op.pattern is Pattern.REDUCE}
    counts |= {sizes for a, b in pairs for sizes in zip(a.shape, b.shape, strict=False)}
    fixed = [(m, n) for m, n in counts if isinstance(m, int) and isinstance(n, int) and m != n and m and n]
    derived = [*fixed, *((1 / m, 1 / n) for m, n in fixed)]
    retyped = {(a.dtype, b.dtype) for a, b in inputs if a.dtype != b.dtype}
    for a, b in pairs:
        if isinstance(ours := a.op, ops.Constant) and isinstance(theirs := b.op, ops.Constant):
            # One number may have been rounded to two dtypes, and widened since.
            sources = [(ours.value, ours.value), (theirs.value, theirs.value), *derived]
            if not any(
                _rounds_to(m, here, ours) and _rounds_to(n, there, theirs)
                for m, n in sources
                for here, there in [(a.dtype, b.dtype), *retyped]
            ):
                yield Difference("constant", str(ours.reference()), str(theirs.reference()))


def _terms(reduction: Node) -> Dim | None:
    return exact_quotient(reduction.inputs[0].type.size, reduction.type.size or 1)


def _rounds_to(value: float, through: DType, constant: ops.Constant) -> bool:
    with suppress(FarmError):
        is_kept = through.is_float or float(value).is_integer()
        return is_kept and ops.Constant.of(ops.Constant.of(value, through).value, constant.dtype) == constant
    return False


def _attributes(pairs: Iterable[_Pair], *, is_resized: bool) -> Iterator[Difference]:
    """The attributes that differ. If `is_resized`, those that depend on sizes are left out."""
    for a, b in pairs:
        if isinstance(a.op, Parameter | ops.Constant | ops.Cast):
            continue
        for name, ours in a.op.attributes.items():
            theirs, place = b.op.attributes[name], f"{a.op.name}'s {name}"
            if is_resized and name in _SIZES + _CHOSEN_BY_SIZE:
                continue
            if name in _SIZES:
                ours, theirs = (x if isinstance(x, tuple) else (x,) for x in (ours, theirs))
                yield from _sizes(ours, theirs, place)
            elif attribute_text(ours) != attribute_text(theirs):
                yield Difference("attribute", attribute_text(ours), attribute_text(theirs), place)


def _first_other_line(here: Graph, there: Graph) -> Difference:
    lines = zip_longest(formula(here), formula(there), fillvalue="nothing")
    ours, theirs = next(((a, b) for a, b in lines if a != b), ("one order of ops", "another"))
    return Difference("structure", ours, theirs)
