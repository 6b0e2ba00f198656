"""Strided tensors as views of row-major ones.

sizes [2, 3], strides [1, 2]     the transpose of a [3, 2]
sizes [2, 3], strides [8, 0]     the first column of a [2, 8], broadcast
sizes [2, 3], strides [1, 1]     nothing so simple, so a Gather of each element by its offset
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from farm import ops
from farm.formats.torch.sizes import Sizes
from farm.ir import Dim, DType, Node, Shape
from farm.ir.dims import at_most, exact_quotient, product, total, typical
from farm.ir.lazy import cached_property


@dataclass(frozen=True)
class Layout:
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, tensor: torch.Tensor, sizes: Sizes) -> Layout:
        return cls(sizes.shape(tensor.shape), sizes.shape(tensor.stride()))

    @classmethod
    def row_major(cls, shape: Shape) -> Layout:
        return cls(shape, tuple(product(shape[n + 1 :]) for n in range(len(shape))))

    @cached_property
    def _moving(self) -> list[int]:
        """The axes along which the address changes, the slowest first."""
        axes = (n for n, size in enumerate(self.shape) if size != 1 and self.strides[n] != 0)
        return sorted(axes, key=lambda n: -typical(self.strides[n]))

    @cached_property
    def _order(self) -> list[int]:
        """All the axes, the slowest first. One of size 1 could go anywhere, so it goes by its stride."""
        order = list(self._moving)
        if order == sorted(order):
            return list(range(len(self.shape)))
        for n in (n for n in range(len(self.shape)) if n not in self._moving):
            later = (k for k, m in enumerate(order) if typical(self.strides[m]) <= typical(self.strides[n]))
            order.insert(next(later, len(order)) if n else 0, n)
        return order

    @cached_property
    def _enclosing(self) -> Shape | None:
        """The shape, in `_order`, of a row-major tensor whose corner this is. A last axis may follow."""
        if 0 in self.shape:
            return tuple(self.shape[n] for n in self._order)
        sizes: dict[int, Dim] = {}
        step: Dim = 1
        for slower, n in zip([None, *self._moving], self._moving, strict=False):
            step = self.strides[n]
            size = self.shape[n] if slower is None else exact_quotient(self.strides[slower], step)
            if size is None or not at_most(self.shape[n], size):
                return None
            sizes[n] = size
        return (*(sizes.get(n, 1) for n in self._order), *([] if step == 1 else [step]))

    @property
    def is_dense(self) -> bool:
        """Whether each element of its memory is exactly one of its own."""
        return self._enclosing == tuple(self.shape[n] for n in self._order)

    @property
    def memory(self) -> Shape:
        """The shape of the row-major tensor that `view` takes. It may reach past the last element."""
        if self._enclosing is None:
            return (
                1 + total((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)),
            )
        return self._enclosing

    def view(self, memory: Node) -> Node:
        if self._enclosing is None:
            return ops.Gather(0, ops.OutOfRange.IGNORE)(memory, self.offsets())
        corner = [self.shape[n] if n in self._moving or 0 in self.shape else 1 for n in self._order]
        x = ops.reshape(ops.crop(memory, [*corner, 1][: memory.rank]), corner)
        return ops.broadcast(ops.transpose(x, [self._order.index(n) for n in range(x.rank)]), self.shape)

    def stored(self, x: Node) -> Node:
        """The inverse of `view`, if it `is_dense`."""
        return ops.transpose(x, self._order)

    def offsets(self) -> Node:
        """Of each element."""
        result = ops.broadcast(ops.constant(0, DType.INT64), self.shape)
        for axis, step in enumerate(self.strides):
            result += ops.positions(result, axis) * ops.dim_value(step, DType.INT64)
        return result

    @property
    def size(self) -> Dim:
        return product(self.shape)
