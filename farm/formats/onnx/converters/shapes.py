"""Ops that give the same elements another shape."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.constraints import common_shape
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.ir import Expr, Node
from farm.ir.dims import at_most, product
from farm.ir.types import equate
from farm.ops.rearrange import rearrange

CONVERTERS: Table = Converters()


@CONVERTERS.add("Reshape")
def reshape(call: Call, x: Node, shape: Node) -> Node:
    asked = call.dims("shape", shape)
    dims = list(asked)
    if not call.integer("allowzero", 0):
        dims = [x.shape[axis] if dim == 0 and axis < x.rank else dim for axis, dim in enumerate(dims)]
    if dims.count(-1) == 1 and 0 not in dims:
        dims[dims.index(-1)] = x.type.size // -product(dims)
    result = x.type.with_shape(dims)
    equate(x.type.size, result.size, f"cannot reshape to {asked}: the sizes differ")
    return ops.reshape(x, dims)


@CONVERTERS.add("Flatten")
def flatten(call: Call, x: Node) -> Node:
    axis = call.integer("axis", 1)
    split = axis if axis == x.rank else ops.axis_of(axis, x.rank)
    return ops.reshape(x, (product(x.shape[:split]), product(x.shape[split:])))


@CONVERTERS.add("Squeeze")
def squeeze(call: Call, x: Node, axes: Node | None = None) -> Node:
    dropped = ops.axes_of(call.ints("axes", axes, ()), x.rank)
    if not dropped:
        if unsure := next((dim for dim in x.shape if isinstance(dim, Expr) and not at_most(2, dim)), None):
            raise FarmError(
                f"the number of axes depends on whether {unsure} is 1",
                hint="give that dimension a fixed size, or a range from 2",
            )
        return ops.reshape(x, [dim for dim in x.shape if dim != 1])
    for axis in dropped:
        equate(x.shape[axis], 1, f"axis {axis} is not of length 1")
    return ops.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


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
    return ops.broadcast(x, common_shape(x.shape, tuple(call.dims("shape", shape))))


@CONVERTERS.add("Tile")
def tile(call: Call, x: Node, repeats: Node) -> Node:
    return ops.tile(x, call.dims("repeats", repeats))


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
