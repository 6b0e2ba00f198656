"""Ops that give the same elements another shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats import control_flow
from farm.formats.converters import Converters
from farm.formats.input_dims import declared_name
from farm.formats.lists import as_tensor
from farm.formats.onnx.call import Call, Table, as_node, stretched
from farm.ir import Dim, Expr, Node
from farm.ir.dims import at_most, less, product, symbols_of
from farm.ir.types import equate
from farm.ops.rearrange import rearrange

CONVERTERS: Table = Converters()

MAX_UNSURE_AXES = 4  # each doubles the branches of a Squeeze


@CONVERTERS.add("Reshape")
def reshape(call: Call, x: Node, shape: Node) -> Node:
    asked = call.elements("shape", shape)
    if not call.integer("allowzero", 0):
        for axis, (size, old) in enumerate(zip(asked, x.shape, strict=False)):
            asked[axis] = _or_old(call, x, size, old)
    if -1 not in asked and any(isinstance(size, Node) for size in asked):
        left = as_node(x.type.size) / -math.prod(map(as_node, asked), start=as_node(1))
        asked = [_unless(size, -1, left) if isinstance(size, Node) else size for size in asked]
    dims = [call.builder.sizes.as_dim(size, call.name) for size in asked]
    if dims.count(-1) == 1 and 0 not in dims:
        if isinstance(whole := x.type.size, int) and isinstance(rest := -product(dims), int) and whole % rest:
            raise FarmError(f"cannot reshape to {dims}: {rest} does not divide {whole}")
        dims[dims.index(-1)] = x.type.size // -product(dims)
    return call.reshape(x, x.type.with_shape(dims).shape)


def _or_old(call: Call, x: Node, size: Dim | Node, old: Dim) -> Dim | Node:
    """A size of 0 stands for the old one, unless it is a formula of the operand's own sizes.

    Exporters write such formulas for every view, and mean an empty result. Allowing for the other meaning
    would keep each of those views from being proved.
    """
    if isinstance(size, Node):
        return _unless(size, 0, as_node(old))
    if isinstance(size, int):
        return size or old
    own, used = ({declared_name(symbol) for symbol in symbols_of(dims)} for dims in (x.shape, [size]))
    if used <= own or at_most(1, size):
        return size
    return call.builder.sizes.named(size + old * less(size, 1), call.name)


def _unless(size: Node, special: int, meaning: Node) -> Node:
    return ops.where(ops.Equal(size, as_node(special)), meaning, size)


@CONVERTERS.add("Flatten")
def flatten(call: Call, x: Node) -> Node:
    axis = call.integer("axis", 1)
    split = axis if axis == x.rank else ops.axis_of(axis, x.rank)
    return ops.reshape(x, (product(x.shape[:split]), product(x.shape[split:])))


@CONVERTERS.add("Squeeze")
def squeeze(call: Call, x: Node, axes: Node | None = None) -> Node:
    dropped = ops.axes_of(call.ints("axes", axes, ()), x.rank)
    if not dropped:
        unsure = [n for n, dim in enumerate(x.shape) if isinstance(dim, Expr) and not at_most(2, dim)]
        if len(unsure) > MAX_UNSURE_AXES:
            raise FarmError(
                f"the number of axes depends on whether {x.shape[unsure[0]]} is 1",
                hint="give that dimension a fixed size, or a range from 2",
            )
        return _without_ones(call, x, unsure)
    for axis in dropped:
        equate(x.shape[axis], 1, f"axis {axis} is not of length 1")
    return ops.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def _without_ones(call: Call, x: Node, unsure: Sequence[int]) -> Node:
    """Only a run can tell whether the `unsure` axes are 1, and so what the rank is."""
    if not unsure:
        return ops.reshape(x, [dim for dim in x.shape if dim != 1])
    axis, *rest = unsure
    single = ops.fit(x, [1 if n == axis else dim for n, dim in enumerate(x.shape)])

    def squeezed(y: Node) -> Callable[[], list[Node]]:
        return lambda: [_without_ones(call, y, rest)]

    is_one = ops.Equal(as_node(x.shape[axis]), as_node(1))
    return as_tensor(
        *control_flow.branch(call.builder, call.name, is_one, squeezed(single), squeezed(x), [x])
    )


@CONVERTERS.add("Unsqueeze")
def unsqueeze(call: Call, x: Node, axes: Node | None = None) -> Node:
    listed = call.ints("axes", axes)
    added = ops.axes_of(listed, x.rank + len(listed))
    if len(added) < len(listed):
        raise FarmError(f"the axes {listed} repeat")
    dims = list(x.shape)
    for axis in added:
        dims.insert(axis, 1)
    return ops.reshape(x, dims)


@CONVERTERS.add("Transpose")
def transpose(call: Call, x: Node) -> Node:
    return ops.transpose(x, call.ints("perm", default=range(x.rank)[::-1]))


@CONVERTERS.add("Expand")
def expand(call: Call, x: Node, shape: Node) -> Node:
    result = call.common_shape(x.shape, tuple(call.dims("shape", shape)))
    return ops.broadcast(stretched(x, result), result)


@CONVERTERS.add("Tile")
def tile(call: Call, x: Node, repeats: Node) -> Node:
    return ops.tile(x, call.dims("repeats", repeats, length=x.rank))


@CONVERTERS.add("DepthToSpace")
def depth_to_space(call: Call, x: Node) -> Node:
    depth, block = _blocks(call, x)
    channels = x.shape[1] // block**2
    equate(x.shape[1], channels * block**2, "the channels do not divide into blocks")
    return rearrange(x, f"n {depth} h w -> n c (h i) (w j)", c=channels, i=block, j=block)


@CONVERTERS.add("SpaceToDepth")
def space_to_depth(call: Call, x: Node) -> Node:
    depth, block = _blocks(call, x)
    for dim in x.shape[2:]:
        equate(dim, dim // block * block, "the image does not divide into blocks")
    return rearrange(x, f"n c (h i) (w j) -> n {depth} h w", i=block, j=block)


def _blocks(call: Call, x: Node) -> tuple[str, int]:
    """How channels `c` and a block's rows `i` and columns `j` share one axis, and the block's side."""
    if (block := call.integer("blocksize")) < 1 or x.rank != 4:
        raise FarmError("it needs a tensor with four axes, and a positive block size")
    return "(i j c)" if call.choice("mode", "DCR", "CRD") == "DCR" else "(c i j)", block
