"""Writing TBE fusion JSON as MindSpore would."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from farm.formats.akg.document import VARIADIC_OPS
from farm.formats.tbe.document import LISTED_ORDER, Compute, Descriptor, Fusion, reader_counts

Json = dict[str, Any]

MAX_REPEATED_NAME = 4096

_FIXED: Json = {
    **dict.fromkeys(("L1_addr_offset", "addr_type", "split_index"), 0),
    **dict.fromkeys(("L1_fusion_type", "L1_workspace_size"), -1),
    **dict.fromkeys(("slice_offset", "total_shape", "valid_shape"), ()),
}
_CONVOLUTIONS = ("Conv2D",)
_PATTERNS = {
    **dict.fromkeys(("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean"), "CommReduce"),
    **dict.fromkeys(("MatMul", "BatchMatMul"), "Matmul"),
    "Conv2D": "Convolution",
    "BroadcastTo": "PureBroadcast",
    "UnsortedSegmentSum": "Segment",
    **dict.fromkeys(("Transpose", "Softmax", "LogSoftmax", "CumSum", "CumProd", "Assign"), "Opaque"),
}


def encode(fusion: Fusion, scope_id: int) -> Json:
    full_name = "_".join(["FusionOp", *(node.type for node in fusion.nodes)])
    data, computes = _entries(fusion)
    functions = "_".join(node.func_name for node in fusion.nodes)
    outputs = [x.name for x in fusion.outputs]
    name = f"te_fusion_{functions}_{_hash([*data, *computes], outputs)}_0"
    # Every op repeats these names, which grow with the scope. Truncating them keeps the file's size linear.
    labels = {"op_name": name[-MAX_REPEATED_NAME:], "ori_name": [full_name[:MAX_REPEATED_NAME]]}
    return {
        "SocInfo": {},
        "full_name": full_name,
        "fusion_op_name": name,
        "graph_name": "",
        "l1_size": -1,
        "scope_id": scope_id,
        "op_list": [*data, *(entry | labels for entry in computes)],
        "outputs": outputs,
    }


def _entries(fusion: Fusion) -> tuple[list[Json], list[Json]]:
    indices = {x.name: index for node in fusion.nodes for index, x in enumerate(node.results)}
    readers = reader_counts(fusion.nodes)
    readers.update({x.name for x in fusion.outputs})
    inputs = {x.name: x for x in fusion.inputs}
    has_convolution = any(node.type in _CONVOLUTIONS for node in fusion.nodes)
    placeholders = ({"name": f"optional_{n}", "shape": "NULL", "data_type": 0} for n in itertools.count())
    data: dict[str, Json] = {}
    computes = []
    for node in fusion.nodes:
        operands = _input_desc(node, indices, placeholders)
        for position, operand in enumerate(operands):
            if (name := operand["name"]) not in indices and name not in data:
                port = _descriptor(inputs[name], 0) if name in inputs else operand
                if has_convolution and (node.type == "AddN" or (node.type, position) == ("Add", 0)):
                    port = _with_one_spatial_axis(port)
                data[name] = {"type": "Data", "name": name, "output_desc": [port]}
        computes.append(_compute(node, operands, readers))
    return list(data.values()), computes


def _with_one_spatial_axis(port: Json) -> Json:
    match port:
        case {"format": "NC1HWC0", "shape": [n, c1, h, w, c0]} if "range" not in port and min(h, w) >= 0:
            return port | {"shape": [n, c1, h * w, c0]}
    return port


def _descriptor(x: Descriptor, output_index: int) -> Json:
    fields = _FIXED | {"dtype": x.data_type, "output_index": output_index}
    fields |= {name: value for name in x.__struct_fields__ if (value := getattr(x, name)) is not None}
    return fields if x.const_value is None else fields | {"const_value_dtype": x.data_type}


def _input_desc(node: Compute, indices: Mapping[str, int], placeholders: Iterator[Json]) -> list[Json]:
    listed = [_descriptor(x, indices.get(x.name, 0)) if x else next(placeholders) for x in node.operands]
    if node.type in VARIADIC_OPS:
        return [x | {"dyn_index": position} for position, x in enumerate(listed)]
    order = LISTED_ORDER.get(node.type, ())
    return [*(listed[n] for n in order), *listed[len(order) :]]


def _compute(node: Compute, operands: list[Json], readers: Mapping[str, int]) -> Json:
    results = [_descriptor(x, index) for index, x in enumerate(node.results)]
    reused = [x for x in results if readers[x["name"]] > 1]
    stubs = [
        _FIXED | {"name": f"{node.name}_{n}", "shape": []} | {k: x[k] for k in ("output_index", "data_type")}
        for n, x in enumerate(reused, len(results))
    ]
    shapes = [x.ori_shape for x in (*node.operands, *node.results) if x]
    entry = {
        "type": node.type,
        "name": node.name,
        "func_name": node.func_name,
        "module_name": f"impl.{node.func_name}",
        "pattern": _PATTERNS.get(node.type, "ElemWise" if _keeps_shape(node) else "Opaque"),
        "input_desc": operands,
        "output_desc": results + stubs,
        "output_data_desc": [{key: x[key] for key in x if key != "name"} for x in results],
        "unknown_shape": any(dim < 0 for shape in shapes for dim in shape),
        **dict.fromkeys(("dynamic_compile_static", "is_dynamic_impl", "int64mode"), False),
        "py_module_path": "",
        "attrs": [
            {"name": x.name, "dtype": x.dtype, "valid": x.value is not None}
            | ({} if x.value is None else {"value": x.value})
            for x in node.attrs
        ],
        "attr_desc": [x.value for x in node.attrs if x.value is not None and x.name != "isRef"],
    }
    return {key: value for key, value in entry.items() if value or not key.startswith("attr")}


def _keeps_shape(node: Compute) -> bool:
    return len(node.results) == 1 and any(
        x.ori_shape == node.results[0].ori_shape for x in node.operands if x
    )


def _hash(entries: list[Json], outputs: list[str]) -> int:
    """A hash of the entries without their names. Tensors are numbered, so that the wiring still counts."""
    numbers: dict[str, int] = {}

    def anonymous(entry: Json) -> Json:
        numbered = {
            key: [x | {"name": numbers.setdefault(x["name"], len(numbers))} for x in entry.get(key, ())]
            for key in ("input_desc", "output_desc")
        }
        return entry | numbered | {"name": None}

    text = json.dumps([list(map(anonymous, entries)), [numbers[name] for name in outputs]], sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest())
