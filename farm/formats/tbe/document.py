"""The schema of TBE fusion JSON, and decoding it into the inputs, ops and outputs of a scope."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from farm.errors import FarmError, located
from farm.formats.akg.document import check_ranges
from farm.formats.converters import quoted

T = TypeVar("T")

CAST_CODES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "uint64": 10, "bool": 12}

# These ops list their first operands in another order. Entry n is the operand that descriptor n describes.
LISTED_ORDER = {
    **dict.fromkeys(("LogSoftmaxGrad", "LayerNormGrad"), (1, 0)),
    **dict.fromkeys(("MinimumGrad", "MaximumGrad"), (2, 0, 1)),
}


class Descriptor(msgspec.Struct):
    """One use or definition of a tensor. A consumer's `format` may differ from the producer's."""

    name: str
    data_type: str
    shape: list[int]
    ori_shape: list[int]
    format: str = "ND"
    ori_format: str = "NCHW"
    const_value: list[bool | int | float] | None = None
    range: list[tuple[int, int]] | None = None  # of `shape`; a maximum of -1 is no limit
    symbolic_shape: list[str] | None = None  # of `ori_shape`


class Attribute(msgspec.Struct):
    name: str
    dtype: str = ""
    value: Any = None


@dataclass(frozen=True)
class Compute:
    type: str
    name: str
    func_name: str
    operands: list[Descriptor | None]  # in the op's own order; None for one that is left out
    results: list[Descriptor]
    attrs: list[Attribute]


@dataclass(frozen=True)
class Fusion:
    inputs: list[Descriptor]
    nodes: list[Compute]
    outputs: list[Descriptor]


class _Slot(msgspec.Struct):
    """A descriptor, a placeholder for an optional operand, or a stub for a reused output."""

    shape: list[int] | Literal["NULL"]
    ori_shape: list[int] | None = None
    output_index: int = 0

    @property
    def is_stub(self) -> bool:
        return self.shape == [] and self.ori_shape is None


class _Entry(msgspec.Struct):
    type: str
    name: str
    output_desc: list[dict[str, Any]]
    input_desc: list[dict[str, Any]] | None = None
    func_name: str = ""
    attrs: list[Attribute] | None = None
    attr_desc: list[Any] | None = None


class _Document(msgspec.Struct):
    op_list: list[_Entry]
    outputs: list[str] | None = None


def decode(document: dict[str, Any]) -> Fusion:
    top = _convert(document, _Document)
    data: list[Descriptor] = []
    nodes: list[Compute] = []
    reused: set[str] = set()
    for entry in top.op_list:
        with located(place=f'op "{entry.name}" ({entry.type})'):
            if entry.type == "Data":
                data += filter(None, map(_descriptor, entry.output_desc))
            else:
                results, repeated = _results(entry)
                reused |= repeated
                attrs = _attributes(entry, results[0])
                nodes.append(
                    Compute(entry.type, entry.name, entry.func_name, _operands(entry), results, attrs)
                )
    if not nodes:
        raise FarmError('its "op_list" has no op to compute')
    return Fusion(_inputs(data, nodes), nodes, _outputs(nodes, top.outputs, reused))


def reader_counts(nodes: list[Compute]) -> Counter[str]:
    """How many of these nodes read each tensor."""
    return Counter(name for node in nodes for name in {x.name for x in node.operands if x})


def _convert(value: Any, type: type[T]) -> T:
    try:
        return msgspec.convert(value, type)
    except msgspec.ValidationError as error:
        raise FarmError(f"it is not valid TBE fusion JSON: {error}") from None


def _descriptor(fields: dict[str, Any]) -> Descriptor | None:
    if _convert(fields, _Slot).shape == "NULL":
        return None
    x = _convert(fields, Descriptor)
    if x.range is not None:
        check_ranges(x.name, x.shape, x.range)
    return x


def _operands(entry: _Entry) -> list[Descriptor | None]:
    listed = [_descriptor(fields) for fields in entry.input_desc or ()]
    for position, fields in enumerate(entry.input_desc or ()):
        if fields.get("dyn_index") not in (None, position):
            raise FarmError(f'operand {position} has the "dyn_index" {fields["dyn_index"]}')
    order = LISTED_ORDER.get(entry.type, ())
    if len(listed) >= len(order):
        listed[: len(order)] = [listed[order.index(n)] for n in range(len(order))]
    return listed


def _results(entry: _Entry) -> tuple[list[Descriptor], set[str]]:
    """An op's real outputs, and the names of those that a stub marks as having several consumers."""
    slots = [_convert(fields, _Slot) for fields in entry.output_desc]
    real = (fields for fields, slot in zip(entry.output_desc, slots, strict=True) if not slot.is_stub)
    if not (results := list(filter(None, map(_descriptor, real)))):
        raise FarmError("it has no output")
    # MindSpore puts the repeated index on the wrong descriptor, so only how often it occurs is trusted.
    counts = Counter(slot.output_index for slot in slots)
    return results, {x.name for index, x in enumerate(results) if counts[index] > 1}


def _attributes(entry: _Entry, result: Descriptor) -> list[Attribute]:
    attrs = entry.attrs or []
    if entry.type == "Cast":
        for value in [x.value for x in attrs if x.name == "dst_type"] or (entry.attr_desc or [])[:1]:
            if value not in (None, result.data_type, CAST_CODES.get(result.data_type)):
                raise FarmError(f'it casts to {value!r}, but "{result.name}" is {result.data_type}')
    elif entry.attr_desc and not attrs:
        raise FarmError('it has values in "attr_desc", but no "attrs" to name them')
    count = len(entry.input_desc or ())
    for x in attrs:
        if x.name == "dyn_input_sizes" and x.value not in (None, [count]):
            raise FarmError(f'"dyn_input_sizes" is {x.value}, and must be [{count}]')
    return attrs


def _inputs(data: list[Descriptor], nodes: list[Compute]) -> list[Descriptor]:
    """The distinct Data tensors that are not constants. The reader reports any operand that has none."""
    read = {x.name: x for node in nodes for x in node.operands if x}
    if unread := [x.name for x in data if x.name not in read]:
        raise FarmError(f"no op reads the Data {quoted(unread)}")
    inputs: dict[str, Descriptor] = {}
    for x in data:
        if read[x.name].const_value is None:
            first = inputs.setdefault(x.name, x)
            if (first.data_type, first.ori_shape) != (x.data_type, x.ori_shape):
                raise FarmError(f'"{x.name}" is defined twice')
    return list(inputs.values())


def _outputs(nodes: list[Compute], listed: list[str] | None, reused: set[str]) -> list[Descriptor]:
    """The scope's outputs.

    If the file does not list them, they are the results that no op here reads, and those that a stub marks
    as reused but that only one op here reads.
    """
    made = {x.name: x for node in nodes for x in node.results}
    if listed is None:
        readers = reader_counts(nodes)
        listed = [name for name in made if readers[name] < 1 + (name in reused)]
    if unknown := [name for name in listed if name not in made]:
        raise FarmError(f'"outputs" lists {quoted(unknown)}, which no op gives')
    return [made[name] for name in listed]
