"""Reading a TBE fusion, by way of the AKG reader.

A TBE op works on logical tensors, whatever their formats. So the ops are read without formats, and then only
the scope's inputs and outputs are converted from and to their device layouts.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from farm.formats.akg.reader import read_decoded
from farm.formats.input_dims import bind_dims
from farm.formats.source import Dims, Source
from farm.formats.tbe.document import decode
from farm.formats.tbe.kernels import to_kernel
from farm.formats.tbe.operators import CONVERTERS
from farm.formats.tbe.ports import ports_of
from farm.ir import Graph, parameter


def read_fusion(document: dict[str, Any], dims: Dims) -> Source:
    fusion = decode(document)
    ports = ports_of(fusion)
    symbol_names = {name for x in fusion.inputs for name in x.symbolic_shape or () if not name.isdigit()}
    # The user's keys number the stored axes, so translate them to the logical axes that the ops see.
    logical_dims = {name: dims[name] for name in dims if name in symbol_names} | {
        f"{x.name}.{axis}": dims[key]
        for x in fusion.inputs
        for axis, stored in ports[x.name].dynamic_axes.items()
        if (key := f"{x.name}.{stored}") in dims
    }
    source = read_decoded(to_kernel(fusion, ports), CONVERTERS, logical_dims)
    logical = source.graph
    inputs = [parameter(ports[x.name].to_device(x).type, x.name) for x in logical.inputs]
    views = {
        x: ports[x.name].from_device(port, x.shape) for x, port in zip(logical.inputs, inputs, strict=True)
    }
    results = zip(source.output_names, logical.replace_tensors(views).outputs, strict=True)
    graph = Graph(
        tuple(inputs), tuple(ports[name].to_device(x) for name, x in results), aliases=logical.aliases
    )
    stored_shapes = {x.name: [None if dim < 0 else dim for dim in ports[x.name].shape] for x in fusion.inputs}
    return replace(source, graph=graph, dim_names=bind_dims(stored_shapes, dims).names | symbol_names)
