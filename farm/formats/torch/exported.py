"""Reading an exported program: its ops are traced again, on fake tensors, and that graph is converted.

The stored ops are neither decomposed nor free of mutation. PyTorch's own dispatcher mends both on the way.
"""

from __future__ import annotations

import io
import json
import operator
import re
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.serde import serialize
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from farm.errors import FarmError, located
from farm.formats.input_dims import bind_dims
from farm.formats.source import Dims, Source
from farm.formats.torch.archive import Archive, Body, Step, Union, malformed, size_from
from farm.formats.torch.graphs import GraphReader, name_of, op_of, value_of
from farm.formats.torch.sizes import torch_dtype
from farm.ir import Dim, Graph, Node, Symbol, parameter, topological_order

_ARITHMETIC = {
    **{
        f"_operator.{x}": getattr(operator, x)
        for x in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg")
    },
    **{f"torch.{x}": getattr(torch, x) for x in ("sym_max", "sym_min", "sym_int", "sym_float")},
}
_ENUMS = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
}
_ASSERTIONS = re.compile(r"torch\.ops\.aten\.(_assert_|sym_constrain_range)")
_LISTS = "as_sym_ints", "as_sym_floats", "as_sym_bools", "as_optional_tensors"
_PLAIN = "as_int", "as_ints", "as_bool", "as_bools", "as_string", "as_strings"


def read_exported(input: Any, dims: Dims) -> Source:
    if not isinstance(input, Path):  # which gives both forms one reader
        torch.export.save(input, input := io.BytesIO())
    with malformed():
        return _Reader(Archive(input), dims).read()


class _Reader:
    def __init__(self, archive: Archive, dims: Dims) -> None:
        self._archive, self._module, self._dims = archive, archive.model.graph_module, dims
        self._reader, self._shapes = GraphReader(()), ShapeEnv()
        self._tracer = self._reader.tracer
        self._mode = FakeTensorMode(shape_env=self._shapes, allow_fallback_kernels=False)
        self._symbols: dict[str, Any] = {}  # a SymInt or a number, by the file's name
        self._varying: dict[Symbol, Any] = {}

    def read(self) -> Source:
        body, tracer = self._module.graph, self._tracer
        specs = [_only(x) for x in self._module.signature.input_specs]
        given = [_only(x["arg"]) for kind, x in specs if kind == "user_input"]
        if any(kind != "as_tensor" for kind, _ in given):
            raise FarmError("one of its inputs is a number that varies", hint="export it as a tensor")
        dim_names = self._declare([x["name"] for _, x in given])
        parameters: dict[object, Node] = {}
        nodes: list[Node | None] = []
        fakes, inputs = [], []
        for kind, spec in specs:
            if kind == "constant_input":
                fakes.append(_argument(spec["value"], {}))
                nodes.append(None)
            elif kind == "user_input":
                meta = body.tensor_values[name := spec["arg"]["as_tensor"]["name"]]
                fakes.append(self._fake([size_from(x, self._symbol) for x in meta.sizes], meta.torch_dtype))
                inputs.append(parameter(tracer.sizes.type(fakes[-1]), name))
                nodes.append(inputs[-1])
            else:
                [name] = (x for key, x in spec.items() if key.endswith("_name"))
                key, type, load = self._archive.weight(name)
                fakes.append(self._fake(type.shape, torch_dtype(type.dtype)))
                nodes.append(parameters.setdefault(key, tracer.weight(type, load, name)))
        traced = self._traced(fakes)
        for symbol, size in self._varying.items():
            if not size.node.expr.is_Symbol or tracer.sizes.dim(size) != symbol:
                raise FarmError(f"its ops need {symbol} to be {size}", hint=f"fix it with --dim {symbol}=N")
        results = zip(self._output_names(), self._converted(traced, nodes), strict=True)
        named = {name: x for name, x in results if x is not None}
        if numbers := [name for name, x in named.items() if not isinstance(x, torch.Tensor)]:
            raise FarmError(f'its output "{numbers[0]}" is not a tensor', hint="return it as one")
        outputs = tuple(map(tracer.converted, named.values()))
        used = tuple(x for x in topological_order(outputs) if x in tracer.weights)
        graph = Graph((*inputs, *tracer.keys.inputs_for(outputs)), outputs, used)
        return Source(graph, tuple(named), lambda n: tracer.weights[used[n]](), dim_names=dim_names)

    def _traced(self, fakes: Sequence[Any]) -> fx.Graph:
        """The program in the ops that AOTAutograd would give."""

        def run(*arguments: Any) -> list[Any]:
            results = self._run(self._module.graph, arguments)
            tensors = (x for x in arguments if isinstance(x, torch.Tensor))
            is_returned = any("user_output" not in x for x in self._module.signature.output_specs)
            if is_returned or any(torch._functionalize_has_data_mutation(x.elem) for x in tensors):
                raise FarmError(
                    "it writes to an input or a buffer",
                    hint="export it in eval mode, and return the new values",
                )
            return results

        with torch.no_grad(), enable_python_dispatcher(), self._mode:
            graph = make_fx(dispatch_functionalize(run, FunctionalTensorMode()))(*fakes).graph
        graph.eliminate_dead_code()
        return graph

    def _converted(self, graph: fx.Graph, parameters: Sequence[Node | None]) -> list[Any]:
        """The graph's results, which the tracer then knows."""
        reader = self._reader
        for node, given in zip(graph.find_nodes(op="placeholder"), parameters, strict=True):
            if given:
                self._tracer.bind(reader.values.setdefault(node, value_of(node)), given)
        for node in (x for x in graph.nodes if x.op == "call_function"):
            with located(place=f'node "{name_of(node)}" ({op_of(node)})'):
                reader.convert(node)
        return [reader.operand(x) if isinstance(x, fx.Node) else x for x in graph.output_node().args[0]]

    def _fake(self, shape: Sequence[Dim], dtype: torch.dtype) -> Any:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def _declare(self, inputs: Sequence[str]) -> frozenset[str]:
        """Make each plain symbol, named after its first axis. Gives the names that `dims` may use."""
        labels: dict[str, str] = {}
        hints: dict[str, int] = {}
        declared: dict[str, list[int | str | None]] = {name: [] for name in inputs}
        derived = set()
        for name in inputs:
            for axis, size in enumerate(self._module.graph.tensor_values[name].sizes):
                found = size_from(size, lambda x, _: Symbol(x))
                if isinstance(found, Symbol):
                    hints[found.name] = size_from(size, lambda _, hint: hint)
                    declared[name].append(labels.setdefault(found.name, f"{name}.{axis}"))
                else:
                    declared[name].append(found if isinstance(found, int) else None)
                    derived |= set() if isinstance(found, int) else {f"{name}.{axis}"}
        bound = bind_dims(declared, self._dims)
        for name, label in labels.items():
            input, _, axis_text = label.rpartition(".")
            self._symbol(name, hints[name], bound.shapes[input][int(axis_text)], label)
        return bound.names - derived

    def _symbol(self, name: str, hint: int, chosen: Dim | None = None, label: str = "") -> Any:
        if name in self._symbols:
            return self._symbols[name]
        limits, label = self._archive.model.range_constraints[name], label or name
        # PyTorch traces for sizes of 2 or more, and lets the program run at 1 too.
        low, high = limits.min_val if limits.min_val and limits.min_val > 2 else 1, limits.max_val
        least, most = (chosen, chosen) if isinstance(chosen, int) else (low, high)
        if isinstance(chosen, Symbol) and isinstance(chosen.high, int):
            least, most = chosen.low, chosen.high
        if least < low or (high and most and most > high):
            allowed = f"{low} or more" if high is None else f"{low} to {high}"
            raise FarmError(f"it was exported for {label} of {allowed}", hint="ask for sizes within that")
        if least == most:
            return self._symbols.setdefault(name, least)
        example, source = max(min(hint, most or hint), least, 2), ConstantSource(f"size{len(self._symbols)}")
        expression = self._shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
        size = self._symbols[name] = self._shapes.create_symintnode(expression, hint=example)
        self._shapes.constrain_symbol_range(expression, max(least, 2), most or 2**62)
        self._varying[symbol := Symbol(label, least, most)] = size
        self._tracer.sizes.declare(size, symbol)
        return size

    def _output_names(self) -> list[str]:
        """The keys, if it returns a dict of tensors."""
        count = len(self._module.graph.outputs)
        tree = json.loads(self._module.module_call_graph[0]["signature"]["out_spec"])[1]
        context = json.loads(tree["context"]) if str(tree["context"]).startswith("[") else []
        keys = [x for x in context if isinstance(x, str)]
        is_flat = len(set(keys)) == len(tree["children_spec"]) == count
        return keys if is_flat else [f"output_{n}" for n in range(count)]

    def _run(self, body: Body, arguments: Sequence[Any]) -> list[Any]:
        values: dict[str, Any] = {}
        for declared, value in zip(body.inputs, arguments, strict=True):
            _assign(declared, value, values)
        for step in body.nodes:
            if _ASSERTIONS.match(step.target) or any("as_sym_bool" in x for x in step.outputs):
                continue  # an assertion, or its condition
            path = step.metadata.get("nn_module_stack", ",").rpartition(";")[2].split(",")[1]
            label = "/".join(filter(None, (path, step.name)))
            with located(place=f'node "{label}" ({step.target.removeprefix("torch.ops.")})'):
                result = self._apply(step, values)
            traced = reversed(get_proxy_mode().tracer.graph.nodes)
            for node in takewhile(lambda x: "label" not in x.meta, traced):
                node.meta["label"] = label
            for declared, value in zip(
                step.outputs, [result] if len(step.outputs) == 1 else result or (), strict=True
            ):
                _assign(declared, value, values)
        return [_argument(x, values) for x in body.outputs]

    def _apply(self, step: Step, values: dict[str, Any]) -> Any:
        args = [_argument(x.arg, values) for x in step.inputs if x.kind != 2]
        kwargs = {x.name: _argument(x.arg, values) for x in step.inputs if x.kind == 2}
        if found := re.fullmatch(
            r"torch\.ops\.higher_order\.wrap_with_(set_grad_enabled|autocast)", step.target
        ):
            count = 4 if found[1] == "autocast" else 1
            with torch.autocast("cpu", *args[1:3]) if count == 4 else nullcontext():
                results = self._run(args[count], args[count + 1 :])
            return results[0] if len(step.outputs) == 1 and len(results) == 1 else results
        try:
            return _function(step.target)(*args, **kwargs)
        except RuntimeError as error:
            problem = "PyTorch cannot work out its result's shape"
            raise FarmError(problem, details=str(error).splitlines()[:1]) from None


def _function(target: str) -> Any:
    """Only arithmetic, and the ops that a fake tensor makes harmless."""
    if target in _ARITHMETIC:
        return _ARITHMETIC[target]
    if found := re.fullmatch(r"torch\.ops\.(aten|prims)\.(\w+)\.(\w+)", target):
        op: Any = getattr(getattr(getattr(torch.ops, found[1]), found[2], None), found[3], None)
        is_dispatched = isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())
        if is_dispatched and all(x.name != "filename" for x in op._schema.arguments):
            return op
    raise FarmError("it is not supported")


def _only(union: Union) -> tuple[str, Any]:
    [item] = union.items()
    return item


def _argument(union: Union, values: dict[str, Any]) -> Any:
    kind, value = _only(union)
    match kind:
        case "as_none":
            return None
        case "as_name":
            return values[value]
        case "as_tensor":
            return values[value["name"]]
        case "as_tensors":
            return [values[x["name"]] for x in value]
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return _argument(value, values)
        case "as_float":
            return float(value)  # an infinity is text
        case "as_floats":
            return list(map(float, value))
        case "as_device":
            return torch.device("cpu")  # wherever it was exported, it runs on our targets
        case "as_graph":
            return msgspec.convert(value["graph"], Body)
    if kind in _LISTS:
        return [_argument(x, values) for x in value]
    if kind not in (*_ENUMS, *_PLAIN):
        raise FarmError(f"an argument of the kind {kind:.40} is not supported")
    return _ENUMS[kind][value] if kind in _ENUMS else value


def _assign(declared: Union, result: Any, values: dict[str, Any]) -> None:
    match _only(declared):
        case "as_tensors", names:
            values.update(zip((x["name"] for x in names), result, strict=True))
        case (_, {"name": name}) | (_, {"as_name": name}):
            values[name] = result
