"""Ports: how each tensor of a fusion is stored in memory, according to its descriptor."""

from __future__ import annotations

from dataclasses import dataclass

from farm import ops
from farm.errors import FarmError, located
from farm.formats.tbe.document import Descriptor, Fusion
from farm.ir import Dim, DType, Node, Shape, Symbol

_CHANNELS_FIRST = ("ND", "DefaultFormat", "NCHW", "NCDHW")


@dataclass(frozen=True)
class Port:
    format: str
    groups: int
    shape: tuple[int, ...]  # as stored, with -1 for what is unknown
    dynamic_axes: dict[int, int]  # for each unknown logical axis, the stored axis that equals it

    def to_device(self, x: Node) -> Node:
        return ops.to_device(x, self.format, groups=self.groups)

    def from_device(self, x: Node, logical_shape: Shape) -> Node:
        return ops.from_device(x, self.format, logical_shape, groups=self.groups)


def ports_of(fusion: Fusion) -> dict[str, Port]:
    """Each tensor's port, from its producer's descriptor. Its consumers' descriptors are checked too."""
    groups = {
        weights.name: attribute.value
        for node in fusion.nodes
        if node.type == "Conv2D"
        for weights in filter(None, node.operands[1:2])
        for attribute in node.attrs
        if attribute.name == "groups" and isinstance(attribute.value, int)
    }
    ports = {}
    for node in fusion.nodes:
        with located(place=f'op "{node.name}" ({node.type})'):
            for x in (*node.operands, *node.results):
                if x and x.const_value is None:
                    port = _port(x, groups.get(x.name, 1))
                    if x in node.results:
                        ports[x.name] = port
    for x in fusion.inputs:
        with located(place=f'Data "{x.name}"'):
            ports[x.name] = _port(x, groups.get(x.name, 1))
    return ports


def _port(x: Descriptor, groups: int) -> Port:
    try:
        ops.check_format(x.format)
        is_plain = x.format == x.ori_format or (x.format == "ND" and x.shape == x.ori_shape)
        if not is_plain and x.ori_format not in _CHANNELS_FIRST:
            raise FarmError(f'to be {x.format}, its "ori_format" must be NCHW or NCDHW, not {x.ori_format!r}')
        port = _laid_out(tuple(x.ori_shape or [1]), x.data_type, "ND" if is_plain else x.format, groups)
        spellings = [port.shape]
        if x.format == "NC1HWC0":  # beside a convolution, H and W may be written as one axis
            n, c1, h, w, c0 = port.shape
            spellings.append((n, c1, -1 if -1 in (h, w) else h * w, c0))
        if tuple(x.shape or [1]) not in spellings:
            raise FarmError(
                f"{x.ori_shape} as {x.format} is {list(port.shape)}, but is declared as {x.shape}"
            )
    except FarmError as error:
        error.message = f'"{x.name}": {error.message}'
        raise
    return port


def _laid_out(shape: tuple[int, ...], dtype: str, format: str, groups: int) -> Port:
    logical: list[Dim] = [Symbol(f"axis{axis}") if dim == -1 else dim for axis, dim in enumerate(shape)]
    if format == "ND":
        stored = tuple(logical)
    elif dtype in tuple(DType):
        stored = ops.device_shape(logical, DType(dtype), format, groups=groups)
    else:
        raise FarmError(f'the type "{dtype}" is not supported in {format}')
    unknown = {axis: dim for axis, dim in enumerate(logical) if isinstance(dim, Symbol)}
    return Port(
        format,
        groups,
        tuple(dim if isinstance(dim, int) else -1 for dim in stored),
        {axis: stored.index(dim) for axis, dim in unknown.items() if dim in stored},
    )
