"""Bytecode that finds the outputs' shapes, and asks the loader where each should go."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from farm.ir.dims import bounds
from farm.runtime.assembler.builder import Builder, Operand, Value, listed, product
from farm.runtime.assembler.tensors import Named
from farm.runtime.bytecode import Cause, Request
from farm.runtime.plan import Space

FindCell = Callable[[int], Value]  # the address of one of the plan's cells


def is_late(output: Named) -> bool:
    """Whether its shape depends on data, so that the run leaves it in a cell."""
    return output.buffer is not None and output.buffer.space is Space.CELL


def shape_of(code: Builder, output: Named) -> list[Operand]:
    shape = [code.dim(dim) for dim in output.shape]
    if doubtful := [size for dim, size in zip(output.shape, shape, strict=True) if bounds(dim)[0] < 0]:
        for size in doubtful:
            code.ordered(0, size)
        message = ["its shape would be ", *listed(shape), ": the inputs are too small"]
        code.blame(Cause.DATA, f'output "{output.name}"', message)
    return shape


def request_output(code: Builder, output: Named, sizes: Sequence[Value]) -> None:
    for register, size in zip(sizes, shape_of(code, output), strict=True):
        code.set(register, size)
    code.request(Request.OUTPUT, output.position)


def bytes_of(tensor: Named, shape: Sequence[Operand]) -> Operand:
    return product([tensor.itemsize, *shape])


def fill(code: Builder, destination: Value, source: Value, tensor: Named, shape: Sequence[Operand]) -> None:
    code.request(Request.COPY, destination, source, bytes_of(tensor, shape))
