"""Seeded random graphs over every op, with inputs to run them on."""

import math
import random

import numpy as np

from farm import ops
from farm.errors import FarmError
from farm.ir import DType, Graph, Op, Symbol, TensorType, parameter
from farm.ir.dims import minimum, product, substitute
from farm.workers.expanders import expand

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 67)
MAX_ELEMENTS = 20_000
DTYPES = (*[DType.FLOAT32] * 16, *[DType.FLOAT16] * 3, DType.INT32, DType.INT64, *DType)
FUNCTIONS = [op() for _, op in sorted(Op.registry.items()) if issubclass(op, ops.Function)]
ARITHMETIC = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Maximum, ops.Minimum)
REDUCTIONS = (ops.ReduceSum, ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin, ops.ReduceProd)


def random_graph(seed, *, symbolic=False, weights=False, aliases=False):
    """A graph, and arrays for its parameters: the inputs, and then any weights.

    With `symbolic`, each symbol is a whole dimension of an input, and `symbol_values` reads them back.
    """
    return _Builder(seed, symbolic, weights).build(aliases)


def symbol_values(graph, arrays):
    shapes = zip(graph.parameters, arrays, strict=True)
    pairs = (pair for node, array in shapes for pair in zip(node.shape, array.shape, strict=True))
    return {dim: size for dim, size in pairs if isinstance(dim, Symbol)}


def static_primitives(graph, arrays):
    """The graph as `ops.evaluate` takes it: expanded, and with its symbols as these arrays have them."""
    return expand(graph).substitute(symbol_values(graph, arrays))


class _Builder:
    def __init__(self, seed, symbolic, weights):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.symbolic, self.with_weights = symbolic, weights
        self.special = self.random.random() < 0.3
        self.values, self.arrays, self.weights, self.pool = {}, {}, [], []

    def build(self, aliases):
        shape = [self.extent() for _ in range(self.random.choice((0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4)))]
        while self.count(shape) > MAX_ELEMENTS:
            shape.pop()
        self.pool.append(self.parameter(self.random.choice(DTYPES), shape, weight=False))
        length = self.random.randint(2, 14)
        while len(self.pool) < length:
            self.grow()
        outputs = [self.pool[-1], *self.random.choices(self.pool, k=self.random.choice((0, 0, 1, 2, 3)))]
        inputs = [node for node in self.arrays if node not in self.weights]
        pairs = {}
        for n, output in enumerate(outputs if aliases else ()):
            if targets := [i for i, x in enumerate(inputs) if x.type == output.type and i not in pairs]:
                pairs[self.random.choice(targets)] = n
        graph = Graph(
            tuple(inputs), tuple(outputs), tuple(self.weights), tuple((n, i) for i, n in pairs.items())
        )
        return graph, [self.arrays[node] for node in graph.parameters]

    def grow(self):
        x = self.pool[-1] if self.chance(0.7) else self.random.choice(self.pool)
        (step,) = self.random.choices(list(self.STEPS), list(self.STEPS.values()))
        try:
            node = step(self, x)
        except FarmError:  # the op is not defined on this dtype or shape
            return
        if node is not None and node.rank <= 5 and self.count(node.shape) <= MAX_ELEMENTS:
            self.pool.append(node.named(f"node{len(self.pool)}") if node.inputs else node)

    def chance(self, probability):
        return self.random.random() < probability

    def size(self):
        return 0 if self.chance(0.02) else self.random.choice(SIZES)

    def extent(self):
        size = self.size()
        if not self.symbolic or self.chance(0.4):
            return size
        low, high = (
            self.random.choice((0, min(size, 1), size // 2)),
            self.random.choice((None, 100, size + 3)),
        )
        symbol = Symbol(f"{self.random.choice('zna')}{len(self.values)}", low, high)
        self.values[symbol] = size
        return symbol

    def static(self, shape):
        return tuple(substitute(dim, self.values) for dim in shape)

    def count(self, shape):
        return math.prod(max(size, 1) for size in self.static(shape))

    def axes(self, x):
        return tuple(axis for axis in range(x.rank) if self.chance(0.7 if axis == x.rank - 1 else 0.35))

    def parameter(self, dtype, shape, weight=True, array=None):
        if self.count(shape) > MAX_ELEMENTS:
            raise FarmError("too large")
        node = parameter(TensorType(dtype, tuple(shape)), f"p{len(self.arrays)}")
        self.arrays[node] = self.data(dtype, self.static(shape)) if array is None else array
        if weight and self.with_weights and self.static(shape) == tuple(shape) and self.chance(0.6):
            self.weights.append(node)
        return node

    def data(self, dtype, shape):
        if not dtype.is_float:
            low, high = (0, 2) if dtype is DType.BOOL else (-9 * dtype.is_signed, 10)
            return self.rng.integers(low, high, shape).astype(dtype.numpy)
        array = np.array(self.rng.standard_normal(shape))
        if self.special and array.size:
            array.flat[self.rng.integers(0, array.size, 2)] = self.rng.choice(
                [np.nan, np.inf, -np.inf, 0, -0.0], 2
            )
        return array.astype(dtype.numpy)

    def operand(self, dtype, shape):
        """A tensor of exactly this type: an earlier one, a new parameter, or some work on a new one."""
        earlier = [x for x in self.pool if x.type == TensorType(dtype, tuple(shape))]
        if earlier and self.chance(0.5):
            return self.random.choice(earlier)
        if len(shape) == 2 and self.chance(0.25):
            return ops.transpose(self.parameter(dtype, shape[::-1]), (1, 0))
        x = self.parameter(dtype, shape)
        return ops.Abs(x) if dtype is not DType.BOOL and self.chance(0.15) else x

    def partner(self, x, dtype=None):
        """Something that broadcasts to `x`."""
        dtype = dtype or x.dtype
        if self.chance(0.2):
            return ops.constant(
                self.random.choice((0.5, -1.25, 2, 3) if dtype.is_float else (1, 2, 3)), dtype
            )
        if self.chance(0.5):
            return self.operand(dtype, x.shape)
        trailing = x.shape[self.random.randint(0, x.rank) :]
        return self.operand(dtype, [1 if self.chance(0.3) else dim for dim in trailing])

    def function(self, x):
        op = self.random.choice(FUNCTIONS if self.chance(0.6) else ARITHMETIC)
        try:
            return op(x)
        except FarmError:
            op(x, x)
            return op(*self.random.sample([x, self.partner(x)], 2))

    def activation(self, x):
        return self.random.choice((ops.GeLU(True), ops.GeLU(False), ops.Sigmoid(), ops.Exp, ops.Tanh))(x)

    def select(self, x):
        condition = x < self.partner(x) if self.chance(0.5) else self.partner(x, DType.BOOL)
        return ops.where(condition, x, self.partner(x))

    def cast(self, x):
        return ops.Cast(self.random.choice(DTYPES))(x)

    def bias_add(self, x):
        axis = self.random.randrange(x.rank or 1)
        return ops.BiasAdd(axis)(x, self.operand(x.dtype, x.shape[axis : axis + 1]))

    def position(self, x):
        if not x.rank:
            return None
        leaf = ops.Iota(x.shape[-1])() if self.chance(0.7) else ops.DimValue(self.random.choice(x.shape))()
        return x + ops.cast(leaf, x.dtype)

    def reduce(self, x):
        return self.random.choice(REDUCTIONS)(self.axes(x), self.chance(0.5))(x)

    def centre(self, x):
        return x - self.random.choice(REDUCTIONS)(self.axes(x), True)(x)

    def normalise(self, x):
        if self.chance(0.5):
            return self.random.choice((ops.Softmax, ops.LogSoftmax))(self.axes(x))(x)
        return ops.LayerNorm(self.axes(x), 1e-5)(x, self.partner(x), self.partner(x))

    def matmul(self, x):
        if x.rank < 2:
            return None
        batch = [] if self.chance(0.5) else [1 if self.chance(0.2) else dim for dim in x.shape[:-2]]
        if self.chance(0.2):
            return ops.MatMul()(self.operand(x.dtype, (*batch, self.size(), x.shape[-2])), x)
        return ops.MatMul()(x, self.operand(x.dtype, (*batch, x.shape[-1], self.size())))

    def reshape(self, x):
        shape, axis = list(x.shape), self.random.randint(0, x.rank)
        if axis < x.rank - 1 and self.chance(0.6):
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        elif axis < x.rank and (factors := [n for n in (2, 3, 4) if shape[axis] % n == 0]):
            factor = self.random.choice(factors)
            shape[axis : axis + 1] = self.random.sample([shape[axis] // factor, factor], 2)
        elif self.chance(0.5):
            shape.insert(axis, 1)
        else:
            self.random.shuffle(shape)
        return ops.Reshape(tuple(shape))(x)

    def transpose(self, x):
        return ops.Transpose(tuple(self.random.sample(range(x.rank), x.rank)))(x)

    def broadcast(self, x):
        shape = (1, *x.shape) if self.chance(0.5) else x.shape
        shape = tuple(self.size() if dim == 1 else dim for dim in shape)
        return (ops.Fit(shape, broadcasts=True) if len(shape) == x.rank else ops.Broadcast(shape))(x)

    def slice(self, x):
        def part(dim):
            if not isinstance(dim, int):
                return self.random.choice(((0, 1, dim), (0, 2, (dim + 1) // 2), (dim - 1, -1, dim)))
            if not dim or self.chance(0.4):
                return 0, 1, dim
            start, step = self.random.randrange(dim), self.random.choice((1, 1, 2, 3, -1, -2))
            return start, step, self.random.randint(1, len(range(dim)[start::step]))

        return ops.Slice(*zip(*map(part, x.shape), strict=True))(x) if x.rank else None

    def windows(self, x):
        axis = self.random.randrange(x.rank or 1)
        size, stride, dilation = (self.random.randint(1, high) for high in (3, 3, 2))
        node = ops.Windows(axis, size, stride, dilation)(x)
        return node if self.static(node.shape)[axis] > 0 else None

    def pad(self, x):
        before, after = (tuple(self.random.choice((0, 0, 1, 3)) for _ in x.shape) for _ in range(2))
        fill = ops.constant(1, x.dtype) if self.chance(0.7) else self.operand(x.dtype, ())
        return ops.Pad(before, after)(x, fill)

    def concat(self, x):
        axis = self.random.randrange(x.rank or 1)
        shapes = [(*x.shape[:axis], self.size(), *x.shape[axis + 1 :]), x.shape]
        parts = [x, *(self.operand(x.dtype, shape) for shape in self.random.choices(shapes, k=2))]
        return ops.Concat(axis)(*self.random.sample(parts, self.random.randint(2, 3)))

    def gather(self, x):
        if not x.rank:
            return None
        axis, mode = self.random.randrange(x.rank), self.random.choice(list(ops.OutOfRange))
        size = self.static(x.shape)[axis] + 2 * (mode is ops.OutOfRange.IGNORE)
        if not size:
            return None
        dtype = self.random.choice((DType.INT32, DType.INT64))
        shape = [self.size() for _ in range(self.random.randint(0, 2))]
        indices = np.array(self.rng.integers(-size, size, shape), dtype.numpy)
        return ops.Gather(axis, mode)(x, self.parameter(dtype, shape, array=indices))

    def scan(self, x):
        return (
            ops.scan(x, self.random.randrange(x.rank), self.random.choice(list(ops.Combine)))
            if x.rank
            else None
        )

    def scatter(self, x):
        if not x.rank or not (size := self.static(x.shape)[0]):
            return None
        count, mode = self.size(), self.random.choice(list(ops.OutOfRange))
        indices = self.parameter(DType.INT32, [count], array=self.rng.integers(-size, size, count, np.int32))
        updates = self.parameter(x.dtype, [count, *x.shape[1:]])
        return ops.scatter(x, indices, updates, self.random.choice(list(ops.Combine)), mode)

    def sort(self, x):
        if not x.rank:
            return None
        size = x.shape[-1]
        rows = ops.reshape(x, (product(x.shape[:-1]), size))
        count = minimum(self.size(), size) if self.chance(0.7) else size
        return ops.ArgSort(count, self.chance(0.5))(rows)

    def boxes(self, x):
        count = self.size()
        if 2 <= x.rank <= 4 and self.chance(0.7):
            x = ops.reshape(x, (*[1] * (4 - x.rank), *x.shape))
            op = ops.PoolBoxes((2, self.random.randint(1, 3)), self.random.randint(0, 2), self.chance(0.3))
            return op(x, self.parameter(x.dtype, (count, 4)), self.parameter(DType.INT64, [count]))
        rows, threshold = x.shape[:1] or (2,), self.parameter(x.dtype, ())
        counts, limit = (self.parameter(DType.INT64, shape) for shape in (rows, ()))
        return ops.Suppress()(self.parameter(x.dtype, (*rows, count, 4)), counts, limit, threshold)

    def transform(self, x):
        axes = [axis for axis, size in enumerate(x.shape) if size in (2, 3, 4, 5)]
        if not axes:
            return None
        matrix = self.rng.choice([0, 1, -1, 0.5, 2], (self.random.randint(1, 4), x.shape[axes[0]]))
        matrix[:, 0] = 1
        return ops.Transform((axes[0],), tuple(map(tuple, matrix.tolist())))(x)

    def conv(self, x):
        if x.rank < 3 or not isinstance(channels := x.shape[-1], int):
            return None
        groups = self.random.choice([n for n in (1, 1, 2, channels) if n and not channels % n])
        windows = [ops.Window(*(self.random.randint(1, n) for n in (3, 2, 2)), 2, 2) for _ in x.shape[2:]]
        shape = (
            groups * self.random.choice((1, 3)),
            *(window.size for window in windows),
            channels // groups,
        )
        return ops.convolve(x, self.operand(x.dtype, shape), windows, groups) if channels else None

    def attention(self, x):
        if x.rank < 2:
            return None
        length = self.random.choice(SIZES)
        keys, values = (self.operand(x.dtype, (*x.shape[:-2], length, n)) for n in (x.shape[-1], self.size()))
        bias = self.chance(0.5) and self.operand(x.dtype, (self.random.choice((1, x.shape[-2])), length))
        stop = self.chance(0.3) and ops.reshape(ops.Iota(x.shape[-2])(), (x.shape[-2], 1)) + 1
        op = ops.Attention(self.random.choice((1.0, 0.25)))
        if x.rank > 4 or self.rng.random() < 0.6:
            return ops.attend(op, x, keys, values, bias=bias, stop=stop)
        x, keys = (ops.reshape(y, (*(1,) * (4 - y.rank), *y.shape)) for y in (x, keys))
        stop = not self.special and stop  # a NaN may or may not reach the gradient of a hidden key
        result = ops.attend(op, x, keys, self.operand(x.dtype, keys.shape), bias=bias, stop=stop)
        return self.random.choice(ops.attention_gradients(result, self.operand(x.dtype, x.shape)))

    def append(self, x):
        if not x.rank:
            return None
        axis, count = self.random.randrange(x.rank), self.size()
        rows = self.operand(x.dtype, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        places = self.rng.integers(0, self.static(x.shape)[axis] + 1, self.static(x.shape[:axis]))
        starts = self.parameter(DType.INT64, x.shape[:axis], array=np.asarray(places))
        return ops.Append(axis, x.shape[axis] + count)(x, rows, starts, starts + count)

    def pack(self, x):
        panels = ops.Pack(self.random.choice((2, ops.PANEL)))(x)
        return panels if self.chance(0.5) else ops.Unpack(x.shape[-1])(panels)

    def quantise(self, x):
        dtype = self.random.choice((DType.INT8, DType.UINT8, DType.INT16))
        zero, scale = self.parameter(dtype, ()), self.partner(x)
        values = ops.Quantize(self.random.choice((0, 0, 4)))(x * 8, zero)
        return values if self.chance(0.4) else ops.Dequantize(x.dtype)(values, zero, scale)

    def integer_matmul(self, x):
        if x.rank < 2:
            return None
        left, right = (self.random.choice((DType.INT8, DType.UINT8)) for _ in "ab")
        operands = ops.cast(x, left), self.operand(right, (x.shape[-1], self.size()))
        return ops.MatMul()(*(ops.Dequantize(DType.INT32)(y, self.parameter(y.dtype, ())) for y in operands))

    def byte_conv(self, x):
        if x.rank < 3 or not isinstance(x.shape[-1], int):
            return None
        op = ops.ByteConv(*(tuple(self.random.randint(1, 2) for _ in x.shape[2:]) for _ in range(3)))
        matrix = self.operand(DType.UINT8, (math.prod(op.sizes) * x.shape[-1], self.size()))
        margin = (0, *(2 for _ in x.shape[2:]), 0)  # so that a window fits at any size
        return op(ops.pad(ops.cast(x, DType.INT8), margin, margin), matrix)

    def fields(self, x):
        if not x.rank:
            return None
        axis, bits = self.random.randrange(x.rank), self.random.choice((2, 4, 8))
        words = ops.Words(axis, bits)(ops.pad_axis_to(ops.cast(x, DType.INT8), axis, 32 // bits))
        return ops.Fields(axis, bits, self.random.choice((DType.INT8, DType.UINT8)))(words)

    STEPS = {  # noqa: RUF012
        quantise: 1,
        integer_matmul: 1,
        fields: 1,
        byte_conv: 3,
        conv: 2,
        attention: 1,
        append: 1,
        pack: 1,
        transform: 2,
        scan: 1,
        sort: 1,
        boxes: 1,
        scatter: 1,
        function: 12,
        activation: 2,
        select: 1,
        cast: 2,
        bias_add: 1,
        position: 1,
        reduce: 3,
        centre: 1,
        normalise: 2,
        matmul: 4,
        reshape: 3,
        transpose: 3,
        broadcast: 1,
        slice: 2,
        windows: 1,
        pad: 1,
        concat: 1,
        gather: 1,
    }
