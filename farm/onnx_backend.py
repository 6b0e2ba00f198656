"""The standard ONNX backend interface: `prepare`, `run_model`, `run_node` and `supports_device`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

import farm
from farm.client.specialising import Specialiser
from farm.errors import FarmError
from farm.formats.folding import DependsOnInput
from farm.formats.onnx.nodes import given_inputs
from farm.ir import Array

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: ModelProto) -> None:
        self._model, self._specialiser = model, Specialiser(model, farm.compile)
        self._names = [x.name for x in given_inputs(model)]
        with suppress(DependsOnInput):
            self._specialiser.program_for({})

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        program, rest = self._specialiser.program_for(self._named(inputs))
        results, names = program.run(rest), [x.name for x in self._model.graph.output]
        return namedtupledict("Outputs", names)(*(results[name] for name in names))

    def _named(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._names):
                raise FarmError(f"the model takes {len(self._names)} inputs, not {len(values)}")
            inputs = dict(zip(self._names, values, strict=True))
        if missing := [name for name in self._names if name not in inputs]:
            raise FarmError("it is missing", place=f'input "{missing[0]}"')
        return {name: np.asarray(x) for name, x in inputs.items()}


class _Backend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise FarmError(f'the device "{device}" is not supported', hint='use "CPU"')
        return _Prepared(model)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = list(filter(None, node.input))
        if len(names) != len(inputs):
            raise FarmError(f"the node takes {len(names)} inputs, not {len(inputs)}")
        given = dict(zip(names, map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.run_model(model, given, device)


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device
