"""Writing AKG kernel JSON as MindSpore would."""

from __future__ import annotations

from typing import Any

import msgspec

from farm.formats.akg.document import VARIADIC_OPS, GraphKernel, Operation, Tensor, flattened

Json = dict[str, Any]


def encode(kernel: GraphKernel, name: str) -> Json:
    """The JSON in version 1 of the format, in which constant arguments are attributes."""
    return {
        "op": name,
        "version": 1,
        "composite": True,
        "platform": "AKG",
        "process": "cpu",
        "input_desc": [[_tensor(x)] for x in flattened(kernel.input_desc)] or None,
        "op_desc": [_operation(op) for op in kernel.op_desc],
        "output_desc": [_tensor(x) for x in kernel.output_desc],
    } | _present({"target_info": msgspec.to_builtins(kernel.target_info)})


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _tensor(x: Tensor) -> Json:
    return {"format": "DefaultFormat"} | _present(msgspec.structs.asdict(x))


def _operation(op: Operation) -> Json:
    tensors, attributes = op.arguments()
    operands = [_tensor(x) | {"name": f"input_{n}"} for n, x in enumerate(tensors)]
    attr = [
        {"name": name, "data_type": _data_type(x), "value": x} for name, x in _present(attributes).items()
    ]
    return {
        "name": op.name,
        "impl_path": "",
        "attr": attr or None,
        "input_desc": [operands] if op.name in VARIADIC_OPS else [[x] for x in operands],
        "output_desc": [_tensor(x) | {"name": f"output_{n}"} for n, x in enumerate(op.output_desc)],
    }


def _data_type(value: object) -> str:
    if isinstance(value, list):
        return "listStr" if value and isinstance(value[0], str) else "listInt"
    return type(value).__name__
