"""Building a graph from a kernel's ops, and checking each tensor against its declared type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from farm import ops
from farm.errors import FarmError, located
from farm.formats.akg import complex_numbers, composites, images, matrices, movement, operators
from farm.formats.akg.call import UNSTATED, Call, Table
from farm.formats.akg.document import GraphKernel, Operation, Tensor, check_ranges, decode, flattened
from farm.formats.constraints import solve_shapes
from farm.formats.converters import Converters
from farm.formats.input_dims import InputDims, bind_dims
from farm.formats.ordering import in_order
from farm.formats.source import Dims, Source
from farm.ir import Dim, Graph, Node, Shape, Symbol, TensorType, parameter
from farm.ir.dims import substitute, symbols_of
from farm.ir.types import equate

MAX_CONSTANT_ELEMENTS = 256  # each is a node of the graph

CONVERTERS: Table = Converters(
    complex_numbers.CONVERTERS,
    composites.CONVERTERS,
    images.CONVERTERS,
    matrices.CONVERTERS,
    movement.CONVERTERS,
    operators.CONVERTERS,
)


def read_kernel(document: dict[str, Any], dims: Dims) -> Source:
    return read_decoded(decode(document), CONVERTERS, dims)


def read_decoded(kernel: GraphKernel, converters: Table, dims: Dims) -> Source:
    """Read a decoded kernel. The TBE reader also calls this, with its own converters."""
    converters.check_supported((op.name, _result_name(op)) for op in kernel.op_desc)
    inputs = flattened(kernel.input_desc)
    bound = _within_ranges(bind_dims({tensor.tensor_name: tensor.dims for tensor in inputs}, dims), inputs)
    graph, output_names = solve_shapes(lambda shapes: _Reader(kernel, converters, shapes).read(), bound)
    complex_names = dict.fromkeys(x.tensor_name for x in (*inputs, *kernel.output_desc) if x.is_complex)
    return Source(
        graph, output_names, one_scope=True, dim_names=bound.names, complex_names=tuple(complex_names)
    )


def _within_ranges(bound: InputDims, inputs: Sequence[Tensor]) -> InputDims:
    """Apply the file's ranges to the dimensions for which the user gave no size or range."""
    limited: dict[Symbol, Dim] = {}
    for x in inputs:
        if x.range is not None:
            check_ranges(x.tensor_name, x.shape, x.range)
            for dim, (low, high) in zip(bound.shapes[x.tensor_name], x.range, strict=False):
                if isinstance(dim, Symbol) and dim not in bound.requested:
                    limited[dim] = low if low == high else Symbol(dim.name, low, None if high == -1 else high)
    shapes = {name: tuple(substitute(dim, limited) for dim in x) for name, x in bound.shapes.items()}
    return replace(bound, shapes=shapes)


class _Reader:
    def __init__(self, kernel: GraphKernel, converters: Table, shapes: Mapping[str, Shape]) -> None:
        self.kernel, self.converters = kernel, converters
        self.values: dict[str, Node] = {}  # what each name holds now
        self.sizes: dict[str | None, Dim] = {}  # what each name in a `symbolic_shape` stands for
        self.complex: set[str] = set()
        self.fake: set[str] = set()  # MindSpore's "fake outputs": results of assignments, never returned
        self.assigned: set[str] = set()
        for tensor in flattened(kernel.input_desc):
            with located(place=f'input "{(name := tensor.tensor_name)}"'):
                self._define(tensor, parameter(self._type(tensor).with_shape(shapes[name]), name))
        self.inputs = dict(self.values)

    def read(self) -> tuple[Graph, tuple[str, ...]]:
        for op in in_order(self.kernel.op_desc, _operand_names, _result_names, _result_name):
            with located(place=f'op "{_result_name(op)}" ({op.name})'):
                self._apply(op)
        outputs = {}
        for tensor in self.kernel.output_desc:
            if (name := tensor.tensor_name) not in self.fake:
                with located(place=f'output "{name}"'):
                    outputs[name] = _as_declared(self._operand(tensor), self._type(tensor), "it")
        written = {name: position for position, name in enumerate(self.inputs) if name in self.assigned}
        outputs |= {name: self.values[name] for name in written}
        if not outputs:
            raise FarmError("the kernel has no outputs and assigns to no input")
        aliases = tuple((n, written[name]) for n, name in enumerate(outputs) if name in written)
        return Graph(tuple(self.inputs.values()), tuple(outputs.values()), aliases=aliases), tuple(outputs)

    def _apply(self, op: Operation) -> None:
        tensors, attributes = op.arguments()
        operands = [self._operand(tensor) for tensor in tensors]
        call = Call(
            op.name,
            attributes,
            tuple(tensor.format for tensor in tensors),
            tuple(x.shape for x in operands),
            tuple(map(_original_shape, tensors)),
            tuple(map(self._type, op.output_desc)),
            tuple(tensor.format for tensor in op.output_desc),
            self.kernel.target_info.feature if self.kernel.target_info else None,
        )
        is_fake = op.name == "Assign" or call.flag("fake_output")
        complex_numbers.check_use(op.name, tensors, [] if is_fake else op.output_desc)
        converted = self.converters.convert(op.name, call, operands)
        results = [converted] if isinstance(converted, Node) else converted
        if len(results) < len(op.output_desc):
            raise FarmError(f"it names {len(op.output_desc)} outputs, but gives {len(results)}")
        for position, value in call.assignments.items():
            self._store(tensors[position].tensor_name, value)
        for tensor, type, result in zip(op.output_desc, call.results, results, strict=False):
            name = tensor.tensor_name
            if is_fake:
                self.fake.add(name)
            else:
                result = _as_declared(result, type, f'the result "{name}"')
            self._define(tensor, result if result.name else result.named(name))

    def _type(self, tensor: Tensor) -> TensorType:
        if tensor.format is not None:
            try:
                ops.check_format(tensor.format)
            except FarmError as error:
                raise FarmError(f'"{tensor.tensor_name}" has the {error.message}', hint=error.hint) from None
        dims = (dim if isinstance(dim, int) else self.sizes.get(dim, UNSTATED) for dim in tensor.dims)
        return TensorType(tensor.dtype, tuple(dims))

    def _define(self, tensor: Tensor, value: Node) -> None:
        name = tensor.tensor_name
        if name in self.values:
            raise FarmError(f'"{name}" is defined twice')
        if UNSTATED in symbols_of(value.shape):
            raise FarmError(f'nothing decides the shape of "{name}"', hint='give it a "symbolic_shape"')
        self.values[name] = value
        if tensor.is_complex:
            self.complex.add(name)
        if name not in self.fake:
            for dim, size in zip(tensor.dims, value.shape, strict=True):
                if isinstance(dim, str):
                    equate(self.sizes.setdefault(dim, size), size, f'"{dim}" stands for two sizes')

    def _store(self, name: str, value: Node) -> None:
        if name not in self.inputs:
            raise FarmError(f'it assigns to "{name}", which is not an input of the kernel')
        type = self.inputs[name].type
        filled = value if value.rank else ops.broadcast(value, type.shape)
        self.values[name] = _as_declared(filled, type, f'the value for "{name}"')
        self.assigned.add(name)

    def _operand(self, tensor: Tensor) -> Node:
        name, type = tensor.tensor_name, self._type(tensor)
        if tensor.value is not None:
            return _constant(tensor, type)
        if name not in self.values:
            raise FarmError(f'"{name}" is never defined')
        if tensor.is_complex != (name in self.complex):
            raise FarmError(f'"{name}" is complex in one place, and real in another')
        return _as_declared(self.values[name], type, f'"{name}"')


def _result_name(op: Operation) -> str:
    return op.output_desc[0].tensor_name


def _result_names(op: Operation) -> list[str]:
    return [tensor.tensor_name for tensor in op.output_desc]


def _operand_names(op: Operation) -> list[str]:
    return [tensor.tensor_name for tensor in flattened(op.input_desc) if tensor.value is None]


def _original_shape(tensor: Tensor) -> Shape | None:
    return tuple(UNSTATED if size == -1 else size for size in tensor.ori_shape or ()) or None


def _constant(tensor: Tensor, type: TensorType) -> Node:
    """A constant operand. A single value is broadcast to the declared shape."""
    name, values = tensor.tensor_name, tensor.value if isinstance(tensor.value, list) else [tensor.value]
    if tensor.is_complex or UNSTATED in type.shape:
        raise FarmError(f'the constant "{name}" must be real, and have a known shape')
    if len(values) == 1:
        scalar = ops.constant(values[0], type.dtype)
        return scalar if type.shape == (1,) else ops.broadcast(scalar, type.shape)
    if len(values) != type.size or not 0 < len(values) <= MAX_CONSTANT_ELEMENTS:
        raise FarmError(
            f'the constant "{name}" is a {type} with {len(values)} values',
            hint=f"give one value, or one for each of at most {MAX_CONSTANT_ELEMENTS} elements",
        )
    elements = [ops.broadcast(ops.constant(value, type.dtype), (1,)) for value in values]
    return ops.reshape(ops.concatenate(0, *elements), type.shape)


def _as_declared(value: Node, declared: TensorType, what: str) -> Node:
    """Check `value` against its declared type, and reshape it if they differ only in axes of length 1."""
    if value.type == declared:
        return value
    problem = f"{what} is {value.type}, but is declared as {declared}"
    actual, stated = value.shape, declared.shape
    if value.rank != declared.rank:
        actual, stated = (tuple(dim for dim in shape if dim != 1) for shape in (actual, stated))
    if value.dtype != declared.dtype or len(actual) != len(stated):
        raise FarmError(problem)
    for size, dim in zip(actual, stated, strict=True):
        if dim != UNSTATED:
            equate(size, dim, f"{problem}: the sizes differ")
    if value.rank == declared.rank:
        return value
    sizes = iter(actual)
    return ops.reshape(value, [1 if dim == 1 else next(sizes) for dim in declared.shape])
