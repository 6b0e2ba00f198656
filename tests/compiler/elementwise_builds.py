"""Builds every elementwise op at every dtype and vector width for every target, to find LLVM's aborts.

    python -m tests.compiler.elementwise_builds [TARGET...]

Many cases share a function, and one that fails is halved until its culprits are found.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from farm import ops
from farm.compiler.codegen.arithmetic import Arithmetic
from farm.compiler.codegen.builder import Function, type_text
from farm.compiler.codegen.conversions import stored_type
from farm.compiler.codegen.llvm import emit_assembly, emit_object
from farm.errors import FarmError, contained
from farm.ir import DType, Op, TensorType
from farm.runtime.loader import undefined_symbols
from farm.runtime.targets import TARGETS
from farm.workers.llvm_process import isolated

FUNCTIONS = [op for op in vars(ops).values() if isinstance(op, ops.Function)]
CHUNK = 40


class Case(NamedTuple):
    """`formula` takes a function that applies an op, and operands of these dtypes."""

    name: str
    operands: tuple[DType, ...]
    result: DType
    formula: Callable


def number(like, value, dtype=None):
    return like.function.constant(value, (dtype or like.dtype).computed)


def _functions(dtype):
    for op, arity in product(FUNCTIONS, (1, 2)):
        with suppress(FarmError):
            result = op.infer(*[TensorType(dtype, ())] * arity).dtype
            yield Case(op.name, (dtype,) * arity, result, lambda do, *x, op=op: do(op, *x))
            if arity == 2:
                yield Case(f"{op.name}(x, 1)", (dtype,), result, lambda do, x, op=op: do(op, x, number(x, 1)))
                yield Case(f"{op.name}(1, x)", (dtype,), result, lambda do, x, op=op: do(op, number(x, 1), x))


def _pairs(source: DType, to: DType):
    """What passes from one dtype to another: a value, or the mask of a comparison."""
    cast: Op = ops.Cast(to)
    yield Case("Cast", (source,), to, lambda do, x: do(cast, x))
    yield Case("Cast(Less)", (source, source), to, lambda do, x, y: do(cast, do(ops.Less, x, y)))

    def chosen(do, x, y, a, b):
        return do(ops.Select(), do(ops.Less, x, y), a, b)

    yield Case("Select(Less)", (source, source, to, to), to, chosen)
    yield Case(
        "Select(Less, 1, 0)",
        (source, source),
        to,
        lambda do, x, y: chosen(do, x, y, number(x, 1, to), number(x, 0, to)),
    )
    if source in (DType.FLOAT32, DType.FLOAT64) and to in ops.BYTES:
        yield Case("Quantize", (source, to), to, lambda do, x, zero: do(ops.Quantize(8), x, zero))


def cases(dtype):
    return [*_functions(dtype), *(case for to in DType for case in _pairs(dtype, to))]


def widths(target):
    return [n for n in (1, 2, 4, 8, 16) if n <= (8 if target.is_gpu else target.vector_bytes // 4)]


def llvm_ir(chosen, lanes, target):
    f = Function("void @cases(ptr %data, ptr %library)", target)
    arithmetic, places = Arithmetic(lambda _: f.named("%library", None)), iter(range(0, sys.maxsize, 128))

    def place():
        return f.offset(f.named("%data", None), DType.UINT8, next(places))

    def load(dtype):
        bits = stored_type(dtype)
        return arithmetic.widen(f.here(bits, f"load {type_text(bits, lanes)}, {place()}", lanes), dtype)

    for case in chosen:
        value = case.formula(arithmetic.apply, *map(load, case.operands))
        f.effect(f"store {arithmetic.narrow(f.splat(value, lanes), case.result)}, {place()}")
        f.return_if(f.here(DType.BOOL, f"load volatile i1, {place()}"), "void")  # LLVM is slow on long blocks
    return f.finish(None)


def failures(chosen, lanes, target):
    try:
        with contained(), isolated():
            text = llvm_ir(chosen, lanes, target)
            if target.is_gpu:
                emit_assembly(text, target)
            elif missing := undefined_symbols(emit_object(text, target)):
                raise FarmError(f"it calls {missing}")
    except FarmError as error:
        half = len(chosen) // 2
        halves = (chosen[:half], chosen[half:]) if half else ()
        listed = ", ".join(f"{x.name} of {x.operands[0]} to {x.result}" for x in chosen)
        found = [failure for each in halves for failure in failures(each, lanes, target)]
        return found or [f"{target.name}, {lanes} lanes, {listed}: {error.message} {error.details}"]
    return []


def main(names):
    count = failed = 0
    for target, dtype in product((TARGETS[name] for name in names), DType):
        chosen = cases(dtype)
        for lanes, start in product(widths(target), range(0, len(chosen), CHUNK)):
            count += len(chunk := chosen[start : start + CHUNK])
            for failure in failures(chunk, lanes, target):
                failed += 1
                print(failure, flush=True)
    print(f"{count:,} cases, {failed:,} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or TARGETS))
