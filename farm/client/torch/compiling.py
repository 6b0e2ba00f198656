"""From Dynamo's graph to a function: AOTAutograd makes the forward and the backward, and we compile each."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from farm.client.torch.caching import Compiled, cacheable, caching
from farm.client.torch.calls import CompiledPart
from farm.client.torch.settings import Settings
from farm.client.torch.splitting import around, whole
from farm.errors import FarmError
from farm.formats.torch.graphs import Refusal, op_of, read_part, refusals
from farm.formats.torch.saving import DECOMPOSITIONS, partition
from farm.ir.collector import uncollected

_WRAPPERS = re.compile(r"/torch/(_dynamo/|nn/modules/module\.py)|<locals>\.(wrap|inner|decorat)\w*$")

_warned: set[str] = set()


def compile_module(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    settings, title = Settings.of(options), _title(module)
    if any(isinstance(x, nn.Parameter) and x.is_inference() for x in examples):
        settings = replace(settings, freeze=False)  # these have no version to tell of a change
    forward, backward, inference = (
        cacheable(partial(_compile_graph, settings, title, role)) for role in ("forward", "backward", "")
    )
    with caching(settings, title), uncollected():
        compiled: Callable[..., Any] = aot_autograd(
            fw_compiler=forward,
            bw_compiler=backward,
            inference_compiler=inference,
            partition_fn=partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(module, examples)
    return compiled


def _title(module: fx.GraphModule) -> str:
    """The function that Dynamo was tracing, such as `BertModel.forward`."""
    context = TracingContext.try_get()
    traced = context.traced_code if context else []
    # The first may be a wrapper. The functions that it calls follow as they return, so the outermost is last.
    codes = (
        x for x in (*traced[:1], *reversed(traced)) if not _WRAPPERS.search(x.co_filename + x.co_qualname)
    )
    return next((f"torch.compile: {x.co_qualname}" for x in codes), "torch.compile")


def _compile_graph(settings: Settings, title: str, role: str, module: fx.GraphModule, _: object) -> Compiled:
    title = f"{title} ({role})" if role else title
    arguments, frozen = module.graph.find_nodes(op="placeholder"), set()
    facts = TracingContext.get().fw_metadata
    if role:
        facts.bw_donated_idxs = []  # we write over no saved tensor, so `retain_graph` is safe
    elif settings.freeze:
        frozen = {arguments[n] for n in facts.static_input_indices}

    def compiled(
        nodes: Sequence[fx.Node], given: Sequence[fx.Node], results: Sequence[fx.Node]
    ) -> CompiledPart:
        part = read_part(nodes, given, results, frozen, title, exact=settings.exact)
        return CompiledPart(part, settings, bool(role))

    try:
        return Compiled(whole(module, compiled), is_whole=True)
    except Refusal:
        refused = refusals(module.graph)
        _report(refused, settings, title)
        return Compiled(around(module, refused, compiled), is_whole=False)


def _report(refused: Mapping[fx.Node, str], settings: Settings, title: str) -> None:
    reasons = {op_of(node): reason for node, reason in refused.items() if reason}
    if settings.strict and reasons:
        raise FarmError(
            f"Kernel Farm cannot compile {', '.join(sorted(reasons))}",
            source=title,
            details=[f"{op}: {reason}" for op, reason in sorted(reasons.items())],
            hint='without the option "strict", PyTorch runs these itself',
        )
    if new := sorted(reasons.keys() - _warned):
        _warned.update(new)
        listed = "; ".join(f"{op} ({reasons[op]})" for op in new)
        warnings.warn(f"Kernel Farm leaves these ops to PyTorch: {listed}", stacklevel=1)
