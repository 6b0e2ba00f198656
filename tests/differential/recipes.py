"""Recipes: each adds a few nodes to a `Scope`, and returns the values that later ones may use."""

import numpy as np
from onnx import TensorProto, helper

from tests.differential.scope import Rejected, Scope

RECIPES = []
I64, F32 = np.int64, np.float32
FAR = 2**63 - 1


def recipe(weight=1):
    return lambda function: RECIPES.extend([function] * weight) or function


def grow(g, steps):
    """Follow recipes until that many have succeeded."""
    size = len(g.pool)
    for _ in range(steps * 20):
        with g.attempt():
            made = g.choice(*RECIPES)(g)
            g.pool += made if isinstance(made, list) else [made]
            steps -= 1
        if not steps:
            break
    return g.pool[size:]


def axis_of(g, x):
    return g.between(-x.rank, x.rank - 1)


def dim(g, x, axis):
    return g.op("Gather", g.op("Shape", x), [axis], exact=True)


def size(g):
    """A small size, as a vector of one: a number, a dimension, a formula of dimensions, or data."""
    match g.between(0, 5):
        case 0:
            return g.constant([g.between(0, 4)])
        case 1:
            return g.op("Unsqueeze", g.known["k"], [0])
        case 2:
            return g.op(g.choice("Add", "Min", "Max", "Mul"), size(g), size(g))
        case 3:
            return g.op(g.choice("Div", "Mod"), size(g), [g.between(1, 3)])
        case 4 if g.choice(True, False):
            scaled = g.op("Mul", g.op("Cast", size(g), to=TensorProto.FLOAT), g.choice(0.7, 1.3, 0.5))
            return g.op("Cast", g.op(g.choice("Floor", "Ceil"), scaled), to=TensorProto.INT64, exact=True)
    x = g.pick("fiub")
    return dim(g, x, axis_of(g, x))


def scalar(g):
    return g.op("Squeeze", size(g), [0])


def sizes(g, *parts):
    return g.op("Concat", *parts, axis=0)


def partner(g, x):
    """An operand that may broadcast against `x`."""
    if g.between(0, 3):
        return g.pick(x.dtype.kind, range(6), where=lambda y: y.dtype == x.dtype and _meet(x, y))
    return g.constant(g.draw([g.choice(1, n) for n in x.shape[g.between(0, x.rank) :]], x.dtype))


def _meet(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))


def mask(g, x=None):
    x = x or g.pick(exact=True)
    if not (x.exact and (y := partner(g, x)).exact):
        raise Rejected
    return g.op(g.choice("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"), x, y)


def filled(x):
    """ONNX Runtime leaves the results of several ops undefined when they reduce no elements."""
    return all(value.size for value in x.feeds.values())


@recipe(5)
def arithmetic(g):
    x = g.pick()
    return g.op(g.choice("Add", "Sub", "Mul", "Add", "Max", "Min"), *g.rng.permutation([x, partner(g, x)]))


@recipe(2)
def unary(g):
    if g.choice(True, False):
        return g.op(g.choice("Neg", "Abs", "Relu"), g.pick("fi"))
    if g.choice(True, False):
        return g.op(g.choice("Floor", "Ceil", "Round", "Sign"), g.pick("f", exact=True))
    return g.op(
        g.choice("Tanh", "Sigmoid", "Erf", "Softplus", "HardSwish", "Gelu", "Elu"), g.pick("f"), exact=False
    )


@recipe()
def select(g):
    x = g.pick(exact=True)
    return g.op("Where", mask(g, x), x, partner(g, x))


@recipe()
def cast(g):
    to = g.choice(
        TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.DOUBLE
    )
    return g.op("Cast", g.choice(mask, lambda g: g.pick(exact=True))(g), to=to)


@recipe(3)
def reduction(g):
    op = g.choice("ReduceSum", "ReduceSum", "ReduceL1", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2")
    rounds = op in ("ReduceMean", "ReduceL2")
    x = g.pick("f" if rounds else "fi", where=lambda x: op in ("ReduceSum", "ReduceL1") or filled(x))
    axes = sorted({g.between(0, x.rank - 1) for _ in range(g.between(1, 2))})
    return g.op(op, x, axes, keepdims=g.between(0, 1), exact=x.exact and not rounds)


@recipe()
def cumulative(g):
    x = g.pick("fi")
    return g.op("CumSum", x, axis_of(g, x), exclusive=g.between(0, 1), reverse=g.between(0, 1))


@recipe()
def normalise(g):
    x = g.pick("f")
    if g.choice(True, False):
        return g.op(g.choice("Softmax", "LogSoftmax"), x, axis=axis_of(g, x), exact=False)
    return g.op("LayerNormalization", x, g.draw(x.shape[-1:]), epsilon=0.1, exact=False)


@recipe(2)
def product(g):
    x = g.pick("f", where=filled)
    match g.between(0, 2):
        case 0:
            return g.op("MatMul", x, g.draw((x.shape[-1], g.between(1, 9)), x.dtype, 4))
        case 1 if x.rank > 1:
            return g.op("MatMul", x, g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    return g.op("MatMul", x, g.pick("f", where=lambda y: filled(y) and y.shape[-2:][0] == x.shape[-1]))


@recipe(3)
def reshape(g):
    x = g.pick("fiub")
    match g.between(0, 5):
        case 0:
            return g.op("Flatten", x, axis=g.between(0, x.rank))
        case 1:
            return reshaped(
                g, x, g.op("Shape", g.pick(where=lambda y: y.first.size == x.first.size), exact=True)
            )
        case 2:
            return g.op("Unsqueeze", x, [g.between(0, x.rank)])
        case 3:
            return g.op("Squeeze", x, g.choice(None, [axis_of(g, x)]))
    parts = [g.choice([0], [2], dim(g, x, axis_of(g, x)), size(g)) for _ in range(g.between(0, 2))]
    parts.insert(g.between(0, len(parts)), [-1])
    return reshaped(g, x, sizes(g, *parts))


def reshaped(g, x, shape):
    """For an empty tensor, a computed size of 0 is documented to differ from ONNX's."""
    is_ambiguous = any(not x.feeds[feed].size and 0 in shape.feeds[feed] for feed in g.live)
    if is_ambiguous and -1 in shape.first:
        raise Rejected  # ONNX forbids it with `allowzero`
    return g.op("Reshape", x, shape, allowzero=int(is_ambiguous))


@recipe()
def transpose(g):
    x = g.pick("fiub", range(2, 6))
    return g.op("Transpose", x, perm=g.rng.permutation(x.rank).tolist())


@recipe(4)
def slice_(g):
    def end():
        return g.choice([g.between(-3, 3)], [g.choice(FAR, -FAR)], size(g), g.op("Neg", size(g)))

    x, step = g.pick("fiub"), g.choice(1, 1, 1, 2, 3, -1, -2)
    # ONNX Runtime takes an end of FAR to mean "through the first element" if the step is negative.
    start, stop = g.choice((end(), [FAR if step > 0 else -FAR]), (end(), end() if step > 0 else size(g)))
    return g.op("Slice", x, start, stop, [axis_of(g, x)], [step])


@recipe(2)
def concat(g):
    x = g.pick("fiub")
    others = [g.pick("fiub", [x.rank], where=lambda y: y.dtype == x.dtype) for _ in range(g.between(1, 2))]
    y = g.op("Concat", x, *others, axis=(axis := axis_of(g, x)))
    # ONNX Runtime does not check the shape of an empty operand.
    for feed in g.live:
        if len({tuple(np.delete(z.feeds[feed].shape, axis)) for z in (x, *others)}) > 1:
            raise Rejected
    return y


@recipe()
def split(g):
    x = g.pick("fiub")
    if g.choice(True, False):
        return g.op("Split", x, axis=axis_of(g, x), num_outputs=2, results=2)
    whole = dim(g, x, axis := axis_of(g, x))
    first = g.op("Min", size(g), whole)
    return g.op("Split", x, sizes(g, first, g.op("Sub", whole, first)), axis=axis, results=2)


@recipe(2)
def repeat(g):
    x = g.pick("fiub", range(1, 4))
    parts = [g.choice([1], [1], size(g)) for _ in range(x.rank)]
    if g.choice(True, False):
        return g.op("Tile", x, sizes(g, *parts))
    return g.op("Expand", x, sizes(g, *[size(g)] * g.between(0, 1), *parts))


@recipe()
def pad(g):
    mode = g.choice("constant", "constant", "edge", "reflect")
    x = g.pick("f", where=filled)
    widths = [g.choice([0], [1], [2], size(g)) for _ in range(2)]
    return g.op("Pad", x, sizes(g, *widths), None, [axis_of(g, x)], mode=mode)


@recipe(2)
def generate(g):
    match g.between(0, 2):
        case 0:
            value = helper.make_tensor("value", TensorProto.FLOAT, [1], [0.5])
            return g.op("ConstantOfShape", sizes(g, size(g), size(g)), value=value)
        case 1:
            depth = g.op("Add", size(g), [1])
            return g.op("OneHot", g.pick("i", range(1, 3), True), depth, [0.0, 1.0], axis=g.choice(0, -1))
    step = g.choice(1, 2, -1, g.op("Add", scalar(g), 1))
    return g.op("Range", g.choice(0, scalar(g)), scalar(g), step)


@recipe(2)
def gather(g):
    x = g.pick("fiub", where=filled)
    axis = axis_of(g, x)
    places = g.choice(g.constant(g.between(-1, 1)), g.pick("i", range(3), True))
    if g.between(0, 2) and places.dtype == I64:
        places = g.op("Mod", places, g.op("Squeeze", dim(g, x, axis), [0]))
    return g.op("Gather", x, places, axis=axis)


@recipe(2)
def rank(g):
    x = g.pick("f", exact=True, where=filled)
    axis = axis_of(g, x)
    if g.choice(True, False):
        places = g.op(g.choice("ArgMax", "ArgMin"), x, axis=axis, select_last_index=g.between(0, 1))
    else:
        k = g.op("Min", size(g), dim(g, x, axis))
        _, places = g.op("TopK", x, k, axis=axis, largest=g.between(0, 1), results=2)
    picked = g.op("GatherElements", x, places, axis=axis)
    how = g.choice("none", "add", "max")
    return [
        places,
        picked,
        g.op("ScatterElements", x, places, g.op("Neg", picked), axis=axis, reduction=how),
    ][: g.between(2, 3)]


@recipe(2)
def sift(g):
    x = g.pick("fi", exact=True)
    match g.between(0, 2):
        case 0:
            flat = g.op("Reshape", mask(g, x), [-1])
            return g.op("Compress", x, flat, **g.choice({}, {"axis": axis_of(g, x)}))
        case 1 if filled(x) and x.dtype == I64:
            return g.op("Unique", x, sorted=g.between(0, 1), results=4)[: g.between(1, 4)]
    places = g.op("Transpose", g.op("NonZero", mask(g, x)))
    if not filled(x):
        return places
    picked = g.op("GatherND", x, places)
    return g.choice(picked, g.op("ScatterND", x, places, g.op("Neg", picked)))


@recipe()
def triangle(g):
    return g.op("Trilu", g.pick("f", range(2, 6)), g.choice(None, -1, scalar(g)), upper=g.between(0, 1))


def image(g):
    return g.pick("f", (3, 4), where=lambda x: filled(x) and x.dtype == F32)


def window(g, x):
    kernel = [g.between(1, 3) for _ in x.shape[2:]]
    strides = [g.between(1, 2) for _ in kernel]
    if g.between(0, 3):
        pads = [g.between(0, n - 1) for n in kernel * 2]
        # ONNX Runtime gives an image that is smaller than the window one position, or none.
        for value in x.feeds.values():
            if any(np.array(value.shape[2:]) + pads[: len(kernel)] + pads[len(kernel) :] < kernel):
                raise Rejected
        return kernel, {"strides": strides, "pads": pads}
    return kernel, {
        "strides": list(map(min, strides, kernel)),
        "auto_pad": g.choice("SAME_UPPER", "SAME_LOWER"),
    }


@recipe(2)
def convolution(g):
    x = image(g)
    (kernel, options), channels = window(g, x), x.shape[1]
    if not g.between(0, 3):
        return g.op("ConvTranspose", x, g.draw((channels, 2, *kernel), most=4), strides=options["strides"])
    group = g.choice(1, 1, channels)
    weights = g.draw((group * g.between(1, 4), channels // group, *kernel), most=4)
    # Winograd's transforms round.
    return g.op("Conv", x, weights, g.draw(weights.shape[:1]), group=group, exact=False, **options)


@recipe()
def pool(g):
    x, op = image(g), g.choice("MaxPool", "AveragePool")
    kernel, options = window(g, x)
    return g.op(
        op, x, kernel_shape=kernel, ceil_mode=g.between(0, 1), exact=x.exact and op == "MaxPool", **options
    )


@recipe()
def resize(g):
    x = image(g)
    axes, way = list(range(2, x.rank)), g.choice("asymmetric", "half_pixel", "align_corners")
    if g.choice(True, False):
        wanted = None, sizes(g, *(g.op("Add", size(g), [1]) for _ in axes))
    else:
        wanted = ([g.choice(1.3, 2.0, 1.5) for _ in axes],)
    y = g.op(
        "Resize", x, None, *wanted, axes=axes, mode="linear", coordinate_transformation_mode=way, exact=False
    )
    # ONNX Runtime copies its input if the shape stays, whatever the scales.
    if any(y.feeds[feed].shape == x.feeds[feed].shape for feed in g.live):
        raise Rejected
    return y


@recipe(3)
def quantised(g):
    """The scales are powers of two and the zero points are even, so that both sides round ties alike."""
    x = g.pick("f", range(2, 5), True, lambda x: filled(x) and x.dtype == F32)
    scale, zero = g.choice(0.25, 0.5, 0.125), np.uint8(g.choice(0, 6, 128))
    q = g.op("QuantizeLinear", x, scale, zero)
    weights = g.draw((x.shape[-1], g.between(1, 9)), np.int8, 20)
    match g.between(0, 4):
        case 0:
            return g.op("DequantizeLinear", q, scale, zero)
        case 1:
            return g.op("MatMulInteger", q, weights, zero, np.int8(g.between(0, 1)))
        case 2:
            y = g.op("QLinearMatMul", q, scale, zero, weights, 0.125, np.int8(0), 0.5, np.uint8(100))
            return g.op("DequantizeLinear", y, 0.5, np.uint8(100))
        case 3 if x.rank == 4:
            kernel, options = window(g, x)
            return g.op("ConvInteger", q, g.draw((3, x.shape[1], *kernel), np.uint8, 3), zero, **options)
    left, right = g.op("DequantizeLinear", q, scale, zero), g.op("DequantizeLinear", weights, 0.125)
    return g.op("MatMul", left, right)


def condition(g):
    match g.between(0, 2):
        case 0:
            return g.known["flag"]
        case 1:
            return g.op(g.choice("Less", "Equal", "Greater"), scalar(g), g.choice(1, scalar(g)))
    return g.op("Greater", g.op("ReduceSum", g.pick("f", exact=True), keepdims=0), 0.0)


@recipe(4)
def branch(g):
    """A branch need only work on the feeds that take it. The two may give tensors of different ranks."""
    if g.depth > 1:
        raise Rejected
    test, graphs, results = condition(g), {}, []
    for name, taken in (("then_branch", True), ("else_branch", False)):
        inner = Scope(g.rng, [feed for feed in g.live if test.feeds[feed] == taken] or g.live, g)
        made = grow(inner, g.between(1, 2))
        if results:
            [first], any_rank = results, not g.depth and not g.between(0, 3)
            made = [x for x in inner.pool if (x.dtype, x.is_list) == (first.dtype, first.is_list)]
            made = [x for x in made if any_rank or x.is_list or x.rank == first.rank]
        results.append(g.choice(*made[-1:]))
        graphs[name] = inner.graph([], results[-1:])
    y = g.op("If", test, **graphs, exact=all(x.exact for x in results), dtypes=[results[0].dtype])
    return same_ranks(y) if y.is_list else y


@recipe(4)
def loop(g):
    """The state is a tensor that may grow, and a list that each iteration adds to."""
    if g.depth > 1:
        raise Rejected
    x, inner = g.pick("f", range(1, 4)), Scope(g.rng, g.live, g)
    empty = g.op("SequenceEmpty", dtype=helper.np_dtype_to_tensor_dtype(x.dtype), dtypes=[x.dtype])
    start = g.choice(empty, g.op("SequenceConstruct", x))
    count, going = (inner.declare(dict.fromkeys(g.live, np.array(n)), np.array(n).dtype) for n in (0, True))
    state, items = (
        inner.declare({feed: y.feeds[feed] for feed in g.live}, y.dtype, y.exact) for y in (x, start)
    )
    inner.pool += [count, state]
    made = [
        y for y in grow(inner, g.between(1, 3)) if not y.is_list and (y.dtype, y.rank) == (x.dtype, x.rank)
    ]
    following = g.choice(*(y for y in made if y.exact or not x.exact))
    if not (filled(x) and filled(following)) and any(
        x.feeds[n].shape != following.feeds[n].shape for n in g.live
    ):
        raise Rejected  # as for Concat, which a later iteration may apply to it
    longer = inner.op("SequenceInsert", items, following, g.choice(None, None, 0))
    again = g.choice(going, inner.op("Less", count, 1))
    row = inner.op("ReduceSum", following, keepdims=0)
    body = inner.graph(
        [count.info([]), going.info([]), state.info(), items.info()], [again, following, longer, row]
    )
    limit = g.op("Min", scalar(g), 3)
    results = g.op(
        "Loop", limit, True, x, start, body=body, results=3, dtypes=[x.dtype] * 3, exact=following.exact
    )
    if any(value.ndim != x.rank for value in results[0].feeds.values()):
        raise Rejected
    return [same_ranks(results[1]), results[2], results[0]][g.between(0, 2) :]


def same_ranks(items):
    if len({x.ndim for value in items.feeds.values() for x in value}) > 1:
        raise Rejected
    return items


@recipe()
def make_list(g):
    x = g.pick("fi")
    if g.between(0, 2):
        axis = axis_of(g, x)
        first = g.op("Min", size(g), whole := dim(g, x, axis))
        lengths = g.choice(None, 2, sizes(g, first, g.op("Sub", whole, first)))
        keeps = {"keepdims": g.between(0, 1)} if lengths is None else {}
        return g.op("SplitToSequence", x, lengths, axis=axis, dtypes=[x.dtype], **keeps)
    return same_ranks(g.op("SequenceConstruct", x, g.pick("fi", [x.rank])))


@recipe(3)
def use_list(g):
    items = g.choice(*[x for x in g.pool if x.is_list][-1:] or [make_list(g)])
    place = g.choice(0, -1, 1, scalar(g))
    match g.between(0, 5):
        case 0:
            return g.op("SequenceAt", items, place)
        case 1:
            return g.op("SequenceErase", items, g.choice(None, place), dtypes=[items.dtype])
        case 2:
            return same_ranks(g.op("SequenceInsert", items, g.pick("fi"), g.choice(None, place)))
        case 3:
            return g.op("SequenceLength", items)
    y = g.op("ConcatFromSequence", items, axis=g.choice(0, 1, -1), new_axis=g.between(0, 1))
    if not all(x.size for value in items.feeds.values() for x in value):
        raise Rejected  # as for Concat
    return y
