"""Cutting a training graph into its forward and its backward, and choosing how activations are saved."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import statically_known_true

from farm.formats.torch.graphs import value_of

aten = torch.ops.aten

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# Our gradient finds each row's softmax again, so it needs neither the result nor the log-sum-exp. This op
# takes neither, and so the forward graph computes and saves less.
_LIBRARY = torch.library.Library("farm", "FRAGMENT")
_LIBRARY.define(
    "attention_backward(Tensor dy, Tensor queries, Tensor keys, Tensor values, bool is_causal, Tensor? mask, "
    "float? scale) -> (Tensor, Tensor, Tensor)"
)


def _eager_backward(
    dy: Any, queries: Any, keys: Any, values: Any, is_causal: bool, mask: Any, scale: Any
) -> Any:
    results = _FORWARD(queries, keys, values, 0.0, is_causal, attn_mask=mask, scale=scale)
    return _BACKWARD(dy, queries, keys, values, *results, 0.0, is_causal, attn_mask=mask, scale=scale)


def _without_results(*args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    return torch.ops.farm.attention_backward(*args[:4], args[7], attn_mask, scale)


_LIBRARY.impl("attention_backward", _eager_backward, "CompositeExplicitAutograd")


def _without_image(dy: Any, x: Any, *settings: Any) -> Any:
    """A max pooling's gradient needs only the shape of its operand."""
    if all(
        statically_known_true((size - 1) * step <= 0) for size, step in zip(x.shape, x.stride(), strict=True)
    ):
        return NotImplemented
    return aten.max_pool2d_with_indices_backward(dy, dy.new_zeros(()).expand(x.shape), *settings)


def _relating_sizes(queries: Any, keys: Any, values: Any, *_: Any, attn_mask: Any = None, **__: Any) -> Any:
    """PyTorch's attention takes its operands' sizes to agree without a guard, and so they differ in name."""
    scores = (*queries.shape[:3], keys.shape[2])
    pairs = [
        *zip(keys.shape, values.shape, strict=True),
        *((queries.shape[n], keys.shape[n]) for n in (0, 3)),
    ]
    if attn_mask is not None:
        pairs += zip(reversed(scores), reversed(attn_mask.shape), strict=False)
    for size, other in pairs:
        torch._check(other == 1 or other == size)
    return NotImplemented


# Each of these but the first lets the forward save less. The tracer decomposes any other op, after the cut.
DECOMPOSITIONS = {
    _FORWARD: _relating_sizes,
    _BACKWARD: _without_results,
    aten.max_pool2d_with_indices_backward.default: _without_image,
    aten.threshold_backward.default: lambda dy, x, threshold: torch.where(x <= threshold, 0, dy),
}


def partition(joint: fx.GraphModule, examples: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """What follows from a convolution is saved channels last, as our kernels write and read it."""
    forward, backward = min_cut_rematerialization_partition(joint, examples, **settings)
    output, images = forward.graph.output_node(), _images(forward.graph)
    returned = list(output.args[0])
    given = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for n, node in enumerate(returned):
        is_private = n >= settings["num_fwd_outputs"] and node not in returned[: settings["num_fwd_outputs"]]
        if is_private and node in images and node.name in given:
            with forward.graph.inserting_before(output):
                returned[n] = _save_last(node, given[node.name])
    output.args = (tuple(returned),)
    for module in (forward, backward):
        module.recompile()
    return forward, backward


def _images(graph: fx.Graph) -> set[fx.Node]:
    """Convolutions, and what is computed from them with as many axes."""
    ranks: dict[fx.Node, int] = {}
    for node in graph.nodes:
        value = value_of(node)
        first = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(first, torch.Tensor) and first.device.type == "cpu":
            follows = any(ranks.get(x) == first.ndim for x in node.all_input_nodes)
            moves = getattr(node.target, "is_view", False) and node.target not in (
                aten.alias.default,
                aten.detach.default,
            )
            if node.target is aten.convolution.default or (follows and not moves):
                ranks[node] = first.ndim
    return {
        node for node in ranks if isinstance(value_of(node), torch.Tensor) and value_of(node).is_contiguous()
    }


def _save_last(node: fx.Node, placeholder: fx.Node) -> fx.Node:
    """The forward's new output. The backward gets the old strides back, in case eager has to read it."""
    rank, graph = value_of(node).ndim, placeholder.graph
    saved = _reordered(node, [0, *range(2, rank), 1])
    readers = list(placeholder.users)
    placeholder.meta["val"] = value_of(saved)
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        restored = _reordered(placeholder, [0, rank - 1, *range(1, rank - 1)])
    for reader in readers:
        reader.replace_input_with(placeholder, restored)
    return saved


def _reordered(node: fx.Node, order: list[int]) -> fx.Node:
    """A row-major copy with its axes permuted. Between our own kernels it costs nothing."""
    for op, args, kwargs in (
        (aten.permute.default, (order,), {}),
        (aten.clone.default, (), {"memory_format": torch.contiguous_format}),
    ):
        with value_of(node).fake_mode:
            value = op(value_of(node), *args, **kwargs)
        node = node.graph.call_function(op, (node, *args), kwargs)
        node.meta["val"] = value
    return node
