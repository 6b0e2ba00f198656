"""`InferenceSession`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from farm.client.api import compile
from farm.errors import FarmError
from farm.formats.onnx.nodes import given_inputs
from farm.formats.onnx.wire import parse_model
from farm.ir import Array
from farm.onnxruntime.declarations import (
    Declarations,
    ModelMetadata,
    NodeArg,
    declarations,
    declared_dtype,
)
from farm.onnxruntime.errors import Fail, InvalidArgument, InvalidProtobuf, Lacking, NoSuchFile, Partial
from farm.onnxruntime.fallback import our_errors, real_session
from farm.onnxruntime.options import GraphOptimizationLevel, RunOptions, SessionOptions
from farm.runtime.program import Program

PROVIDER = "CPUExecutionProvider"
Provider = str | tuple[str, Mapping[str, Any]]
_Run = Callable[[Mapping[str, Any]], Mapping[str, Array]]
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ONLY_ONNX = "a file in the .ort format is not read, and a bundle is for farm.load"
_seed: int | None = None


def set_seed(seed: int) -> None:
    """For the random ops of the sessions that are made from now on."""
    global _seed
    _seed = seed % 2**64


class InferenceSession(Partial):
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"expected a path or bytes, not {type(path_or_bytes).__name__}")
        self._sess_options = deepcopy(sess_options) or SessionOptions()
        for name in ("enable_profiling", "optimized_model_filepath"):
            if getattr(self._sess_options, name):
                raise Lacking(f"SessionOptions.{name}")
        self.set_providers(providers)
        self._dtypes: dict[str, np.dtype[Any] | None] = {}  # for the inputs that are given as lists
        self._scalars: set[str] = set()
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        try:
            self._run, self._declared = self._compiled(source)
        except FarmError as refusal:
            self._run, self._declared = _handed_over(source, self._sess_options, refusal)
        self._names = [x.name for x in self._declared.outputs]
        # ONNX Runtime's private attributes, which well-known packages read.
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._model_bytes = source if isinstance(source, bytes) else None
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        self._inputs_meta, self._outputs_meta = self.get_inputs(), self.get_outputs()

    def _compiled(self, source: Path | bytes) -> tuple[_Run, Declarations]:
        model, options = _parsed(source), self._sess_options
        if isinstance(source, bytes) and (folder := options._entries.get(_DATA_FOLDER)):
            onnx.load_external_data_for_model(model, folder)
        inputs = given_inputs(model)
        names = {dim.dim_param for x in inputs for dim in x.type.tensor_type.shape.dim}
        dims = {name: size for name, size in options._dims.items() if name in names}
        build = partial(
            compile,
            dims=dims,
            threads=max(options.intra_op_num_threads, 0) or None,
            exact=options.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL,
            seed=_seed,
        )
        try:
            program = build(source if isinstance(source, Path) else model)
            run, outputs = program.run, program.outputs
        except FarmError as error:
            run, outputs = _specialising(source, model, build, options, error), {}  # type: ignore[assignment]
        self._dtypes = {x.name: declared_dtype(x) for x in inputs}
        tensors = {x.name: x.type.tensor_type for x in inputs}
        self._scalars = {name for name, x in tensors.items() if x.HasField("shape") and not x.shape.dim}
        return run, declarations(model, dims, outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        if run_options and run_options.terminate:
            raise Fail("the run was not started, as RunOptions.terminate is set")
        feeds = input_feed
        for name, value in input_feed.items():
            if value is None:  # which is how an optional input is left out
                feeds = {other: x for other, x in feeds.items() if other != name}
            elif type(value) is not np.ndarray or name in self._scalars:
                feeds = {**feeds, name: self._array(name, value)}
        try:
            results = self._run(feeds)
        except Fail:
            raise
        except FarmError as error:
            raise InvalidArgument.of(error) from None
        try:
            return list(map(results.__getitem__, output_names or self._names))
        except KeyError as unknown:
            listed = ", ".join(f'"{name}"' for name in self._names)
            problem = f'there is no output "{unknown.args[0]}"'
            raise InvalidArgument(problem, details=[f"the outputs are: {listed}"]) from None

    def _array(self, name: str, value: Any) -> Any:
        """As in ONNX Runtime, a list takes its input's dtype, and a scalar may come in an array of one."""
        if isinstance(value, list) and self._dtypes.get(name) is not None:
            with suppress(TypeError, ValueError, OverflowError):  # the program then says what is wrong
                value = np.array(value, self._dtypes[name])
        is_one = name in self._scalars and isinstance(value, np.ndarray) and value.size == 1
        return value.reshape(()) if is_one else value

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg.copy_of, self._declared.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg.copy_of, self._declared.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None, since an initialiser is always a weight."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._declared.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """As ONNX Runtime's package for CPUs does, this warns of any other provider, and goes on."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
                warnings.warn(f'farm.onnxruntime has no "{name}", and runs on the CPU', stacklevel=3)

    def disable_fallback(self) -> None:
        """From one provider to another, of which there are none."""

    enable_fallback = disable_fallback


def _parsed(source: Path | bytes) -> onnx.ModelProto:
    """Of a file, without its weights."""
    name = str(source) if isinstance(source, Path) else None
    try:
        return parse_model(source)[0] if isinstance(source, Path) else onnx.load_from_string(source)
    except OSError as error:
        raise NoSuchFile(f"cannot read it: {error.strerror}", source=name) from None
    except (FarmError, DecodeError, ValueError):  # the last is for an empty file
        raise InvalidProtobuf("it is not a whole ONNX model", source=name, hint=_ONLY_ONNX) from None


def _specialising(
    source: Path | bytes,
    model: onnx.ModelProto,
    build: Callable[[onnx.ModelProto], Program],
    options: SessionOptions,
    error: FarmError,
) -> _Run:
    """For a model that failed to compile with this error, in case its inputs will supply what was missing."""
    from farm.client.specialising import Specialiser, unranked_inputs
    from farm.formats.folding import DependsOnInput

    if not isinstance(error, DependsOnInput) and not unranked_inputs(model):
        raise Fail.of(error) from None
    specialiser = Specialiser(onnx.load(source) if isinstance(source, Path) else model, build)
    names = [x.name for x in given_inputs(model)]
    handed_over: list[_Run] = []

    def run(feeds: Mapping[str, Any]) -> Mapping[str, Array]:
        if missing := [name for name in names if name not in feeds]:
            raise FarmError(f'missing input "{missing[0]}"')
        if handed_over:
            return handed_over[0](feeds)
        try:
            program, rest = specialiser.program_for(feeds)
        except FarmError as refusal:
            real, _ = _handed_over(source, options, Fail.of(refusal))
            outputs = real(feeds)
            handed_over.append(real)  # only now is it clear that the inputs were not at fault
            return outputs
        return program.run(rest)

    return run


def _handed_over(
    source: Path | bytes, options: SessionOptions, refusal: FarmError
) -> tuple[_Run, Declarations]:
    real = real_session(source, options, refusal)
    names = [x.name for x in real.get_outputs()]
    declared = Declarations(real.get_inputs(), real.get_outputs(), real.get_modelmeta())

    def run(feeds: Mapping[str, Any]) -> Mapping[str, Array]:
        with our_errors():
            return dict(zip(names, real.run(names, feeds), strict=True))

    return run, declared
