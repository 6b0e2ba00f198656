"""Giving each MatMul operands that the target's inner loop reads at full speed.

A right operand that many rows read is copied into panels, unless it has come packed. One that is packed but
quantised is decoded either in registers or, for many rows, into a copy of a few panels at a time.

A product of bytes becomes a `WordMatMul`, by the first of the target's dot products that is exact for it. One
step of its sum takes a word of the left operand and, in each lane, a word of the right:

    depth 4    a[i, 4k : 4k + 4] . b[4k : 4k + 4, j]     four bytes each, as they lie in memory
    depth 2    a[i, 2k : 2k + 2] . b[2k : 2k + 2, j]     both operands are widened to 16 bits first
"""

from __future__ import annotations

from farm import ops
from farm.compiler.loops import winograd
from farm.ir import DType, Graph, Node, Op, Pattern, TensorType, broadcast_shapes
from farm.ir.dims import bounds, typical
from farm.ir.target import DotProduct, Target

PACKING_ROWS = 16  # a MatMul with fewer rows cannot repay a copy of its right operand
CACHED_BYTES = 1 << 17  # a decoded matrix up to this size is copied whole, and a larger one panel by panel
LONG_STEPS = 6144  # from here on, a panel of the right operand outgrows the second-level cache
# Threads share a long product's tiles, of about this size, and then its sum, in parts of at least this.
LONG_TILE, PART_STEPS, ENOUGH_PARTS = 1 << 16, 1024, 32
MAX_UNROLLED = 32  # products in an integer sum that lies within a sum of floats


class WordMatMul(Op):
    """An integer MatMul whose right operand is `Words`. It exists only inside the compiler."""

    pattern = Pattern.CONTRACTION
    dot: DotProduct
    bits: int
    field: DType
    is_unrolled: bool  # it is no loop, and so can lie within another reduction's

    def infer(self, a: TensorType, words: TensorType) -> TensorType:
        batch = broadcast_shapes(a.shape[:-2], words.shape[:-2])
        return TensorType(DType.INT32, (*batch, a.shape[-2], words.shape[-1]))


class LongMatMul(Op):
    """The sums of so many `parts` of a MatMul's steps, on a new axis before the rows. Internal too."""

    pattern = Pattern.OPAQUE
    parts: int
    is_transposed: bool  # the left operand lies along its rows, and not along the steps

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        *batch, rows, columns = ops.MatMul().infer(a, b).shape
        return TensorType(a.dtype.computed, (*batch, self.parts, rows, columns))


class Prepared:
    """The rewritten `graph`, the `copies` that must be materialised, and those of them made `by_panel`.

    A `narrow` node, if it is materialised, keeps its 16 bits, in which tensor cores take it.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self.copies: set[Node] = set()
        self.by_panel: set[Node] = set()
        self._target = target
        self._summed = _summed_again(graph)
        self.graph = graph.rewrite(self._rule)
        self.narrow = _multiplied(self.graph) if target.has_tensor_cores else set()

    def _rule(self, old: Node, node: Node) -> Node:
        if isinstance(node.op, ops.ByteConv):
            return self._convolution(node.op, *node.inputs)
        if not isinstance(node.op, ops.MatMul):
            return node
        return self._product(node, is_summed=old in self._summed)

    def _product(self, node: Node, *, is_summed: bool = False) -> Node:
        a, b = node.inputs
        if a.type.size == 0 or b.type.size == 0:
            return node
        is_reused = bounds(node.type.size // (b.type.size // b.shape[-2]))[1] >= PACKING_ROWS
        if ops.multiplies_bytes(node):
            is_unrolled = is_summed and a.shape[-1] in range(MAX_UNROLLED + 1)
            return self._in_words(a, b, is_reused and not is_unrolled, is_unrolled)
        if self._target.has_tensor_cores and a.dtype is b.dtype is node.dtype:
            return node
        if not self._target.is_gpu and (long := _as_long(node)):
            return ops.cast(ops.ReduceSum((node.rank - 2,), False)(long(a, b)), node.dtype)
        wide = node.dtype.computed
        if isinstance(b.op, ops.Cast) and isinstance(b.inputs[0].op, ops.Unpack):
            is_reused = False  # widening takes one instruction, which a copy would not save
        has_few_rows = (
            b.rank == 2 and bounds(a.type.bytes)[1] <= 2 * CACHED_BYTES
        )  # so each panel finds them in cache
        b = self._copied(b, has_few_rows=has_few_rows) if is_reused else b
        return ops.cast(ops.MatMul()(ops.cast(a, wide), ops.cast(b, wide)), node.dtype)

    def _copied(self, b: Node, *, has_few_rows: bool = False) -> Node:
        """The right operand, through a packed copy if that helps. A GPU copies tiles as it goes."""
        if self._target.is_gpu or isinstance(b.op, ops.Unpack) or _is_one_panel(b):
            return b
        panels = ops.Pack(ops.PANEL)(b)
        if (_unpacks(b) or has_few_rows) and typical(b.type.bytes) > CACHED_BYTES:
            if b.shape[-1] % ops.PANEL == 0:
                self.by_panel.add(panels)
            elif _unpacks(b):
                return b  # its loops would not divide by panel, and a whole copy would not stay in cache
        return ops.Unpack(b.shape[-1])(panels)

    def _dot_for(self, a: Node, b: Node) -> DotProduct:
        _, bits = _words_of(b) or (None, 8)
        has_usual_signs = (a.dtype, b.dtype) == (DType.INT8, DType.UINT8)
        return next(
            x for x in self._target.dot_products if x.depth < 4 or (has_usual_signs and bits <= x.bits)
        )

    def _convolution(self, op: ops.ByteConv, x: Node, matrix: Node) -> Node:
        dot = self._dot_for(x, matrix)
        if dot.depth != 2 or not winograd.pays(op, x, matrix):
            return op.by_patches(x, matrix, lambda a, b: self._product(ops.MatMul(DType.INT32)(a, b)))
        filters, transform = winograd.transformed_filters(matrix)
        products = WordMatMul(dot, 16, DType.INT16, is_unrolled=False)(winograd.transformed_image(x), filters)
        self.by_panel |= {transform, products}
        return winograd.results(products, x)

    def _in_words(self, a: Node, b: Node, is_reused: bool, is_unrolled: bool) -> Node:
        words, bits = _words_of(b) or (None, 8)
        dot = self._dot_for(a, b)
        if dot.depth == 2:
            a, b, words, bits = self._widened(a), ops.cast(b, DType.INT16), None, 16
        if words is None:
            a = ops.pad_axis_to(a, -1, 32 // bits)
            words = ops.Words(b.rank - 2, bits)(ops.pad_axis_to(b, -2, 32 // bits))
        sums = WordMatMul(dot, bits, b.dtype, is_unrolled)(a, self._copied(words) if is_reused else words)
        if dot.is_signed and bits == 8:  # the lowering flips each weight's top bit, which takes 128 from it
            return sums + 128 * ops.ReduceSum((a.rank - 1,), True)(ops.cast(a, DType.INT32))
        return sums

    def _widened(self, a: Node) -> Node:
        """In 16 bits. The copy is of what lies below the views, since a convolution's repeat their image."""
        if a.op.pattern is Pattern.VIEW:
            return a.with_inputs((self._widened(a.inputs[0]),))
        self.copies.add(wide := ops.cast(a, DType.INT16))
        return wide


def _as_long(node: Node) -> LongMatMul | None:
    """The blocked form of a product of floats, if its operands would not stay in cache."""
    a, b = node.inputs
    steps, below = a.shape[-1], a
    while isinstance(below.op, ops.Reshape):
        [below] = below.inputs
    is_transposed = isinstance(below.op, ops.Transpose) and below.op.permutation[-1] != below.rank - 1
    is_long = bounds(steps)[1] >= PART_STEPS // 2 if is_transposed else typical(steps) >= LONG_STEPS
    if not (is_long and node.dtype.is_float) or _unpacks(b) or min(map(typical, node.shape[-2:])) < ops.PANEL:
        return None
    tasks = -(-typical(node.type.size) // LONG_TILE)
    return LongMatMul(max(min(ENOUGH_PARTS // tasks, typical(steps) // PART_STEPS), 1), is_transposed)


def _summed_again(graph: Graph) -> set[Node]:
    """The nodes that only a sum reads, through elementwise ops."""
    summed: set[Node] = set()
    for node in reversed(graph.nodes):
        if graph.is_read_once(node):
            [reader] = graph.readers[node]
            if isinstance(reader.op, ops.ReduceSum) or (
                reader in summed and reader.op.pattern is Pattern.ELEMENTWISE
            ):
                summed.add(node)
    return summed


def _multiplied(graph: Graph) -> set[Node]:
    """The nodes that a contraction reads, directly or through views."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op.pattern is Pattern.CONTRACTION or (node in found and node.op.pattern is Pattern.VIEW):
            found.update(node.inputs[:3])  # the rest of attention's operands are not multiplied
    return found


def _words_of(b: Node) -> tuple[Node, int] | None:
    """If the matrix is the `Fields` of words, perhaps cut into blocks of rows: the words, and the bits."""
    fields = b.inputs[0] if isinstance(b.op, ops.Reshape) else b
    if not isinstance(op := fields.op, ops.Fields) or op.axis != fields.rank - 2:
        return None
    [words], count = fields.inputs, 32 // op.bits
    if words.dtype is not ops.WORD or b.shape[-1] != fields.shape[-1] or b.shape[-2] % count != 0:
        return None
    return ops.reshape(words, (*b.shape[:-2], b.shape[-2] // count, b.shape[-1])), op.bits


def _unpacks(node: Node) -> bool:
    """Whether its values come from a packed matrix."""
    while node.inputs and not isinstance(node.op, ops.Unpack | ops.Contraction | WordMatMul):
        node = node.inputs[0]
    return isinstance(node.op, ops.Unpack)


def _is_one_panel(matrix: Node) -> bool:
    """Whether the matrix is already laid out as one panel, so that packing would only copy it."""
    source = matrix.inputs[0] if isinstance(matrix.op, ops.Reshape) else matrix
    is_dense = source.op.pattern is not Pattern.VIEW
    return matrix.shape[-1] == 1 or (is_dense and matrix.shape[-1] in range(ops.PANEL + 1))
