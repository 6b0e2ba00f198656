"""Comparing a kernel's results with the reference, allowing only what rounding can explain.

The expected result is the reference in float64. The tolerance is four times the error of runs that are known
to be right: the reference in the declared types, and runs with rounding-sized noise (jitter) on every op. So
it is wide where there is cancellation, or a floor or comparison near its edge, and zero for exact ops.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from farm import ops
from farm.errors import FarmError
from farm.ir import Array, DType, Graph, Node, Pattern

MULTIPLE = 4
JITTER_ULPS = 8  # twice the error bound of the compiler's inline functions
# A run can be accurate by luck, so more are made while mismatches remain. Only a wrong result needs all.
JITTERED_RUNS = 32
SAMPLE = 4096  # elements that a tensor's typical loss is taken from

_EXACT_FUNCTIONS = (ops.Maximum, ops.Minimum, ops.Neg, ops.Abs, ops.Floor, ops.Ceil, ops.Round)


def compare(graph: Graph, parameters: Sequence[Array], results: Sequence[Array]) -> str | None:
    """What is wrong with these results of a graph of primitives with no symbols, or None."""
    for n, (node, result) in enumerate(zip(graph.outputs, results, strict=True)):
        if (result.dtype, result.shape) != (node.dtype.numpy, node.shape):
            return f"output {n} is {result.dtype}{list(result.shape)}, not {node.type}"
    with np.errstate(all="ignore"):
        mismatches = list(map(_Mismatches, results, _run(graph, parameters, None)))
        runs = _rounded_runs(graph, parameters)
        while wrong := [(n, x) for n, x in enumerate(mismatches) if x.positions.size]:
            if (run := next(runs, None)) is None:
                return "; ".join(f"output {n}: {x}" for n, x in wrong)
            for n, mismatch in wrong:
                mismatch.drop_explained(run[n])
    return None


def is_defined(graph: Graph, parameters: Sequence[Array]) -> bool:
    """Whether every index is in range, in each precision that a kernel or `compare` may compute it in."""
    try:
        with np.errstate(all="ignore"):
            _run(graph, parameters, None)
        ops.evaluate(graph, parameters)
    except FarmError:
        return False
    return True


class _Mismatches:
    """The elements of one result that differ from `expected` by more than any run has yet explained."""

    def __init__(self, result: Array, expected: Array) -> None:
        self.shape = result.shape
        self.result, self.expected = _flat(result), _flat(expected)
        self.positions = np.flatnonzero(self.result != self.expected)
        self._keep(self._distance(self.result, self.positions) > 0)

    def _keep(self, mask: Array) -> None:
        self.positions = self.positions[mask]

    def _distance(self, values: Array, positions: Array) -> Array:
        """Zero between NaNs, and infinite between a number and what is not one."""
        a, b = values[positions], self.expected[positions]
        if a.dtype.kind in "iu":
            return np.where(a == b, 0, np.maximum(np.abs(a.astype(np.float64) - b), 1))
        a, b = a.astype(np.float64), b.astype(np.float64)
        gap = np.abs(a - b)
        odd = np.flatnonzero(np.isnan(gap))
        gap[odd] = np.where(np.isnan(a[odd]) == np.isnan(b[odd]), 0, math.inf)
        return np.asarray(gap)

    def drop_explained(self, run: Array) -> None:
        values = _flat(run)
        loss = self._distance(values, self.positions)
        if values.dtype.kind not in "iu":
            loss += self._typical_loss(values, lossy=bool(loss.any()))
        self._keep(self._distance(self.result, self.positions) > MULTIPLE * loss)

    def _typical_loss(self, values: Array, lossy: bool) -> Array:
        """The run's median relative error, scaled to each mismatch; at least half an ulp if `lossy`."""
        sample = np.random.default_rng(0).integers(0, values.size, SAMPLE)
        loss, size = self._distance(values, sample), np.abs(self.expected[sample].astype(np.float64))
        usable = np.isfinite(loss) & np.isfinite(size) & (size > 0)
        relative = float(np.spacing(values.dtype.type(1))) / 2 * lossy
        if usable.any():
            relative = max(relative, float(np.median(loss[usable] / size[usable])))
        median = float(np.median(size[usable])) if usable.any() else 0
        sizes = np.nan_to_num(np.abs(self.expected[self.positions].astype(np.float64)), posinf=0)
        return np.asarray(relative * np.maximum(sizes, median))

    def __str__(self) -> str:
        first = self.positions[0]
        index = [int(i) for i in np.unravel_index(first, self.shape)]
        return (
            f"{self.positions.size} of {self.result.size} elements differ; "
            f"at {index} it is {self.result[first]}, and should be {self.expected[first]}"
        )


def _flat(array: Array) -> Array:
    flat = array.ravel()
    return flat.view(np.uint8) if flat.dtype == np.bool_ else flat


def _rounded_runs(graph: Graph, parameters: Sequence[Array]) -> Iterator[list[Array]]:
    rng = np.random.default_rng(0)
    for _ in range(JITTERED_RUNS):
        with suppress(FarmError):  # the noise has put an index out of range
            yield _run(graph, parameters, rng)
    yield ops.evaluate(graph, parameters)  # last, because NumPy is slow at the 16-bit floats


def _run(graph: Graph, parameters: Sequence[Array], rng: np.random.Generator | None) -> list[Array]:
    """Evaluate the graph in float64 or, given `rng`, in the types that kernels compute in, with jitter."""

    def held(array: Array, dtype: DType) -> Array:
        wide = DType.FLOAT64 if rng is None else dtype.computed
        return array.astype(wide.numpy, copy=False) if dtype.is_float else array

    def apply(node: Node, operands: Sequence[Array]) -> Array:
        if not node.dtype.is_float:
            return ops.apply_reference(node, operands)
        is_cast = isinstance(node.op, ops.Cast)
        result = held(operands[0] if is_cast else ops.apply_reference(node, operands), node.dtype)
        if rng is None:
            return result
        if (error := _rounding_error(node, operands, result)) is not None:
            noise = (rng.random(result.shape, np.float32) * 2 - 1) * error
            result = np.asarray(result + np.where(np.isfinite(noise), noise, 0))
        # A kernel rounds to a 16-bit float only where it stores one, and that could be anywhere.
        stored = node.dtype is not node.dtype.computed and rng.random() < 0.5
        return held(result.astype(node.dtype.numpy), node.dtype) if stored else result

    widened = [held(array, node.dtype) for array, node in zip(parameters, graph.parameters, strict=True)]
    results = ops.evaluate(graph, widened, apply)
    return [
        array.astype(node.dtype.numpy, copy=False) for array, node in zip(results, graph.outputs, strict=True)
    ]


def _rounding_error(node: Node, operands: Sequence[Array], result: Array) -> Array | None:
    """How far a kernel may be from `result`, given the same operands. None if the op never rounds."""
    op, limits = node.op, np.finfo(result.dtype)
    if isinstance(op, ops.Attention):
        # A score's rounding error is the relative error of its weight.
        queries, keys, values, *others = operands
        scores = np.abs(queries).sum(-1, keepdims=True) * np.abs(keys).max(initial=0) * abs(op.scale)
        mean = ops.apply_reference(node, [queries, keys, np.abs(values), *others])
        size = mean * (JITTER_ULPS + math.sqrt(keys.shape[-2]) + scores)
    elif isinstance(op, ops.AttentionGrad):
        queries, keys, *_ = operands
        scores = np.abs(queries).sum(-1).max(initial=0) * np.abs(keys).max(initial=0) * abs(op.scale)
        size = op.reference(*operands, magnitudes=True) * (JITTER_ULPS + math.sqrt(result.shape[1]) + scores)
    elif op.pattern in (Pattern.REDUCE, Pattern.CONTRACTION) and not isinstance(
        op, ops.ReduceMax | ops.ReduceMin
    ):
        # In any order: each step rounds a partial result, and those of a sum may later cancel.
        steps = (
            operands[0].shape[-1]
            if op.pattern is Pattern.CONTRACTION
            else operands[0].size / max(result.size, 1)
        )
        magnitudes = ops.apply_reference(node, [np.abs(x) for x in operands])
        size = magnitudes + (JITTER_ULPS + math.sqrt(steps)) * np.abs(result)
    elif isinstance(op, ops.Transform):
        positive = ops.Transform(op.axes, tuple(tuple(map(abs, row)) for row in op.matrix))
        size = len(op.axes) * positive.reference(np.abs(operands[0]))
    elif isinstance(op, ops.Scan | ops.Scatter):
        # Done in the reference's order, but a product may be fused into each step.
        rounds = op.combine in (ops.Combine.ADD, ops.Combine.MULTIPLY)
        size = rounds * ops.apply_reference(node, [np.abs(x) if x.dtype.kind == "f" else x for x in operands])
    elif isinstance(op, ops.PoolBoxes):
        # A sample's place is rounded, which moves its weights by as much.
        x, boxes, _ = operands
        reach = np.abs(boxes).sum(1).reshape(-1, 1, 1, 1)
        size = (JITTER_ULPS + reach) * np.abs(x).max((0, 1, 2), initial=0, where=np.isfinite(x))
    elif op in (ops.Add, ops.Sub):
        # Fused with a multiplication, it sees a computed operand before it is rounded.
        computed = [np.abs(x) for x, source in zip(operands, node.inputs, strict=True) if source.inputs]
        size = sum(computed, JITTER_ULPS * np.abs(result))
    elif isinstance(op, ops.Function) and op not in _EXACT_FUNCTIONS:
        size = JITTER_ULPS * np.abs(result)
    else:
        return None
    # Below the smallest normal number, a unit in the last place stops shrinking.
    return np.asarray(np.maximum(size, JITTER_ULPS * limits.tiny) * (size > 0) * limits.eps, result.dtype)
