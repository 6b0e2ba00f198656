"""Comparing a compiled function with eager PyTorch."""

import torch
from torch.utils._pytree import tree_leaves

from farm.client import compilation


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="farm", options={"strict": True, **options}, dynamic=dynamic)


def _twin(x):
    """With the same strides and offset, in memory of its own."""
    if not isinstance(x, torch.Tensor):
        return x
    storage = x.untyped_storage().clone()
    twin = torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())
    return twin.requires_grad_(x.requires_grad)


def _observed(function, arguments):
    given = list(map(_twin, arguments))
    results = tree_leaves(function(*given))
    tensors = [x for x in (*results, *given) if isinstance(x, torch.Tensor)]
    memories = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    facts = {
        "strides": [
            [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in tensors
        ],
        "aliases": [memories.index(x) for x in memories],
    }
    ends = [x for x in results if getattr(x, "requires_grad", False)]
    sources = [x for x in given if getattr(x, "requires_grad", False)]
    if not ends:
        return [*results, *given], facts
    seeded = torch.Generator().manual_seed(1)
    tangents = [torch.randn(x.shape, dtype=x.dtype, generator=seeded) for x in ends]
    return [*results, *given, *torch.autograd.grad(ends, sources, tangents)], facts


def assert_as_eager(function, *arguments, through=None, **tolerances):
    """Results, strides, aliasing, the arguments afterwards, and gradients."""
    expected, facts = _observed(function, arguments)
    found, found_facts = _observed(through or compiled(function), arguments)
    torch.testing.assert_close(
        found, expected, equal_nan=True, **(tolerances or {"rtol": 1e-4, "atol": 1e-5})
    )
    assert found_facts == facts


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def record_graphs(monkeypatch):
    """A list that gets each source that is sent to the farm, with its bundle."""
    seen, compile_input = [], compilation.compile_input

    def recording(farm, source, *arguments, **options):
        seen.append((source, compile_input(farm, source, *arguments, **options)))
        return seen[-1][1]

    monkeypatch.setattr(compilation, "compile_input", recording)
    return seen
