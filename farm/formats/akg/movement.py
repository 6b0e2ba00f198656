"""MindSpore's reshapes, slices, concatenation, gathers and scatters."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.akg.call import UNSTATED, Call, Table, at_least_1d, fill_unstated
from farm.formats.converters import Converters
from farm.ir import Dim, Node
from farm.ir.dims import at_most, product
from farm.ir.types import equate

CONVERTERS: Table = Converters()

_FARTHEST = 2**63 - 1


@CONVERTERS.add("Reshape")
def reshape(call: Call, x: Node) -> Node:
    shape = list(call.result.shape)
    if shape.count(UNSTATED) > 1:
        raise FarmError("more than one dimension of the result is -1", hint='give it a "symbolic_shape"')
    if UNSTATED in shape:
        shape[shape.index(UNSTATED)] = x.type.size // product(dim for dim in shape if dim != UNSTATED)
    equate(x.type.size, product(shape), f"cannot reshape {x.type.size} elements to {shape}: the sizes differ")
    return ops.reshape(x, shape)


@CONVERTERS.add("BroadcastTo")
def broadcast_to(call: Call, x: Node) -> Node:
    # An unstated dimension is taken from the operand, unless that is 1 and so could broadcast to any size.
    return ops.broadcast(
        x, fill_unstated(call.result.shape, tuple(UNSTATED if n == 1 else n for n in x.shape))
    )


@CONVERTERS.add("Tile")
def tile(call: Call, x: Node) -> Node:
    multiples = call.ints("multiples")
    padded = ops.reshape(x, (*[1] * (len(multiples) - x.rank), *x.shape))
    return ops.tile(padded, (*[1] * (x.rank - len(multiples)), *multiples))


@CONVERTERS.add("Transpose")
def transpose(call: Call, x: Node) -> Node:
    x = at_least_1d(x)
    return ops.transpose(x, [ops.axis_of(axis, x.rank) for axis in call.ints("perm")])


@CONVERTERS.add("Concat")
def concat(call: Call, first: Node, *rest: Node) -> Node:
    first = at_least_1d(first)
    return ops.concatenate(ops.axis_of(call.integer("axis", 0), first.rank), first, *map(at_least_1d, rest))


def _widths(call: Call, name: str, x: Node) -> list[int]:
    widths = call.ints(name)
    if len(widths) != x.rank or min(widths, default=0) < 0:
        raise FarmError(f'"{name}" is {widths}, and must have a width for each axis of {x.type}')
    return widths


@CONVERTERS.add("PadAkg")
def pad(call: Call, x: Node) -> Node:
    x = at_least_1d(x)
    return ops.pad(x, _widths(call, "head", x), _widths(call, "tail", x), call.attribute("pad_val", float, 0))


@CONVERTERS.add("UnPadAkg")
def unpad(call: Call, x: Node) -> Node:
    return ops.crop(x, [dim - width for dim, width in zip(x.shape, _widths(call, "tail", x), strict=True)])


@CONVERTERS.add("Slice")
def plain_slice(call: Call, x: Node) -> Node:
    """A size of -1 means the rest of the axis, unless the result's `symbolic_shape` names that size."""
    x, sizes = at_least_1d(x), call.ints("size")
    starts = _widths(call, "begin", x)
    if not len(sizes) == call.result.rank == x.rank:
        raise FarmError(f"the size {sizes} cannot cut {call.result} from {x.type}")
    shape = [
        size if size != -1 else dim - start if stated == UNSTATED or isinstance(stated, int) else stated
        for start, size, dim, stated in zip(starts, sizes, x.shape, call.result.shape, strict=True)
    ]
    return ops.Slice(tuple(starts), (1,) * x.rank, tuple(shape))(x)


@CONVERTERS.add("StridedSlice")
def strided_slice(call: Call, x: Node) -> Node:
    """NumPy's indexing. Bit n of a mask makes entry n an open end, `...`, a new axis or a single index."""
    x, begins, ends, steps = at_least_1d(x), call.ints("begin"), call.ints("end"), call.ints("strides")
    if not len(begins) == len(ends) == len(steps) or 0 in steps:
        raise FarmError(f"the begin {begins}, end {ends} and strides {steps} make no slice")

    def marked(mask: str) -> set[int]:
        bits = call.integer(f"{mask}_mask", 0)
        return {entry for entry in range(len(steps)) if bits >> entry & 1}

    open_begins, open_ends, ellipses, singles = map(marked, ("begin", "end", "ellipsis", "shrink_axis"))
    new_axes = marked("new_axis") - ellipses
    skipped = x.rank - (len(steps) - len(new_axes) - len(ellipses))
    if skipped < 0 or len(ellipses) > 1:
        raise FarmError(f"the slice has more than one ellipsis, or more entries than {x.type} has axes")
    cuts: dict[int, ops.Cut] = {}
    shape: list[Dim] = []
    axis = 0
    for entry, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        if entry in ellipses:
            shape += x.shape[axis : axis + skipped]
            axis += skipped
        elif entry in new_axes:
            shape.append(1)
        elif entry in singles:
            cuts[axis] = _single(begin, x.shape[axis])
            axis += 1
        else:
            far = _FARTHEST if step > 0 else -_FARTHEST
            limits = -far if entry in open_begins else begin, far if entry in open_ends else end
            cuts[axis] = ops.extent(*limits, step, x.shape[axis])
            shape.append(cuts[axis][2])
            axis += 1
    return ops.reshape(ops.cut(x, cuts), (*shape, *x.shape[axis:]))


def _single(index: int, size: Dim) -> ops.Cut:
    if at_most(size, max(index, -index - 1)):
        raise FarmError(f"the index {index} is out of range for an axis of {size}")
    return ops.from_start(index, size), 1, 1


@CONVERTERS.add("OneHot")
def one_hot(call: Call, indices: Node, on: Node, off: Node) -> Node:
    indices = at_least_1d(indices)
    axis = ops.axis_of(call.integer("axis", -1), indices.rank + 1)
    return ops.one_hot(indices, call.integer("depth"), axis, ops.reshape(on, ()), ops.reshape(off, ()))


@CONVERTERS.add("Gather")
def gather(call: Call, x: Node, indices: Node) -> Node:
    if call.integer("batch_dims", 0):
        raise FarmError('"batch_dims" must be 0')
    x = at_least_1d(x)
    out_of_range = ops.OutOfRange.ERROR if call.flag("check_indices") else ops.OutOfRange.IGNORE
    return ops.Gather(ops.axis_of(call.integer("axis", 0), x.rank), out_of_range)(x, indices)


@CONVERTERS.add("GatherNd")
def gather_nd(call: Call, x: Node, indices: Node) -> Node:
    return ops.gather_nd(at_least_1d(x), at_least_1d(indices))


@CONVERTERS.add("TensorScatterAdd")
def scatter_add(call: Call, x: Node, indices: Node, updates: Node) -> Node:
    indices = at_least_1d(indices)
    if indices.rank == 1 and updates.shape == (1,) and indices.shape == (x.rank,):
        updates = ops.reshape(updates, ())  # one address of one element
    return ops.scatter_nd(at_least_1d(x), indices, updates, ops.Combine.ADD)


@CONVERTERS.add("UnsortedSegmentSum")
def segment_sum(call: Call, x: Node, ids: Node) -> Node:
    x, ids = at_least_1d(x), at_least_1d(ids)
    zeros = ops.broadcast(ops.like(0, x), (call.integer("num_segments"), *x.shape[ids.rank :]))
    return ops.scatter_nd(zeros, ops.reshape(ids, (*ids.shape, 1)), x, ops.Combine.ADD)
