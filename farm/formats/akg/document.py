"""The schema of AKG kernel JSON. Fields that are only labels or hints are left out."""

from __future__ import annotations

from itertools import zip_longest
from typing import Annotated, Any, TypeAlias

import msgspec

from farm.errors import FarmError
from farm.ir import DType

NEWEST_VERSION = 2
VARIADIC_OPS = ("AddN", "Concat")  # MindSpore lists all their operands as one input

# Version 2 passes these attributes as constant operands. `None` stands for a data operand.
_OPERANDS: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("Reshape", "BroadcastTo"), (None, "shape")),
    **dict.fromkeys(
        ("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"), (None, "axis", "keep_dims", "skip_mode")
    ),
    **dict.fromkeys(("ExpandDims", "Argmax", "Argmin"), (None, "axis")),
    **dict.fromkeys(("CumSum", "CumProd"), (None, "axis", "exclusive", "reverse")),
    "Transpose": (None, "perm"),
    "Slice": (None, "begin", "size"),
    "Tile": (None, "multiples"),
    "Cast": (None, "dst_type"),
    "OneHot": (None, "depth", None, None, "axis"),
    "StridedSlice": (None, "begin", "end", "strides"),
    "Gather": (None, None, "axis", "batch_dims"),
    "UnsortedSegmentSum": (None, None, "num_segments"),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Squeeze"), (None, "axis")),
    **dict.fromkeys(("LogSoftmaxGrad", "ClipByNorm"), (None, None, "axis")),
    "ReduceMean": (None, "axis", "keep_dims"),
    "LayerNorm": (*[None] * 3, "begin_norm_axis", "begin_params_axis", "epsilon"),
    "LayerNormGrad": (*[None] * 5, "begin_norm_axis", "begin_params_axis"),
    "FillV2": ("shape", None),
}

Number: TypeAlias = bool | int | float


class Tensor(msgspec.Struct):
    tensor_name: str
    data_type: str
    shape: list[int]  # with -1 for a dimension that varies
    format: str | None = None
    ori_shape: list[int] | None = None  # before the format was applied
    symbolic_shape: list[str] | None = None  # a name for each dimension
    value: Number | list[Number] | None = None
    range: list[tuple[int, int]] | None = None  # of each axis of an input; a maximum of -1 is no limit

    @property
    def is_complex(self) -> bool:
        return self.data_type == "complex64"

    @property
    def dtype(self) -> DType:
        """In a graph, a complex tensor is a float32 one with a last axis of 2."""
        try:
            return DType.FLOAT32 if self.is_complex else DType(self.data_type)
        except ValueError:
            raise FarmError(f'"{self.tensor_name}" has the unsupported type "{self.data_type}"') from None

    @property
    def dims(self) -> list[int | str | None]:
        """For each axis in the graph: a size, a name, or `None` for a dimension that has neither."""
        names = self.symbolic_shape or [""] * len(self.shape)
        if min(self.shape, default=0) < -1:
            raise FarmError(f'"{self.tensor_name}" has the shape {self.shape}; a dimension is a size, or -1')
        if self.shape and len(names) != len(self.shape):
            raise FarmError(f'"{self.tensor_name}" has the shape {self.shape}, but the names {names}')
        dims = [names[axis] or None if size == -1 else size for axis, size in enumerate(self.shape)]
        return (dims or [1]) + [2] * self.is_complex


def check_ranges(name: str, shape: list[int], ranges: list[tuple[int, int]]) -> None:
    if len(ranges) != len(shape):
        raise FarmError(f'the range of "{name}" does not have one entry for each axis of {shape}')
    for dim, (low, high) in zip(shape, ranges, strict=True):
        size = low if dim == -1 else dim
        if not 0 <= low <= size or (high != -1 and high < size):
            raise FarmError(f'"{name}" has the range {[low, high]} for a dimension of {dim}')


class Attribute(msgspec.Struct):
    name: str
    value: Any = None


class Operation(msgspec.Struct):
    name: str
    output_desc: Annotated[list[Tensor], msgspec.Meta(min_length=1)]
    input_desc: list[list[Tensor]] | None = None
    attr: list[Attribute] | dict[str, Any] | None = None

    def arguments(self) -> tuple[list[Tensor], dict[str, Any]]:
        """The data operands and the attributes. Version 2's constant operands are returned as attributes."""
        operands = flattened(self.input_desc)
        listed = self.attr or {}
        attributes = dict(listed) if isinstance(listed, dict) else {x.name: x.value for x in listed}
        roles = _OPERANDS.get(self.name, ())
        if len(operands) <= roles.count(None):
            return operands, attributes
        data = []
        for operand, name in zip_longest(operands, roles[: len(operands)]):
            if name is None:
                data.append(operand)
            elif operand.value is None:
                raise FarmError(f'its {name}, "{operand.tensor_name}", must be a constant')
            else:  # an empty operand still carries a value, which means nothing
                attributes[name] = [] if operand.shape == [0] else operand.value
        return data, attributes


class TargetInfo(msgspec.Struct):
    feature: str | None = None  # a CPU's vector instructions, which decide how `pack_b` packs


class GraphKernel(msgspec.Struct):
    """A whole document: the fused subgraph that MindSpore calls a graph kernel."""

    output_desc: list[Tensor]
    input_desc: list[list[Tensor]] | None
    op_desc: list[Operation]
    version: int = 0
    target_info: TargetInfo | None = None


def flattened(groups: list[list[Tensor]] | None) -> list[Tensor]:
    return [tensor for group in groups or () for tensor in group]


def decode(document: dict[str, Any]) -> GraphKernel:
    if document.get("composite") is False:
        raise FarmError(f"unsupported op: {document.get('name')}, which is not a composite kernel")
    try:
        kernel = msgspec.convert(document, GraphKernel)
    except msgspec.ValidationError as error:
        raise FarmError(f"it is not valid AKG kernel JSON: {error}") from None
    if not 0 <= kernel.version <= NEWEST_VERSION:
        raise FarmError(f"it is version {kernel.version} of AKG's JSON; the newest known is {NEWEST_VERSION}")
    return kernel
