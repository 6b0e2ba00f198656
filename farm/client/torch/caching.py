"""Keeping traced graphs in AOTAutograd's cache, so that a later process need not trace the backward again.

An entry holds our graphs and no kernels. Those come from the farm, which may have tuned them since.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode

from farm.client.prepared import code_digest
from farm.client.torch.settings import Settings
from farm.client.torch.splitting import Boxed


class Compiled(OutputCode):  # type: ignore[misc]
    """A graph's function, as AOTAutograd calls and stores it."""

    def __init__(self, function: Boxed, *, is_whole: bool) -> None:
        self._function, self._is_whole, self._boxed_call = function, is_whole, True

    def __call__(self, arguments: list[Any]) -> list[Any]:
        return self._function(arguments)

    def prepare_for_serialization(self) -> None:
        if not self._is_whole:
            raise BypassAOTAutogradCache("some ops are left to eager, and each process must warn of them")

    def post_compile(self, *_: object) -> None:
        pass


def cacheable(compiler: Callable[..., Compiled]) -> Any:
    return SerializableAOTDispatchCompiler(Compiled, compiler)


@contextmanager
def caching(settings: Settings, title: str) -> Iterator[None]:
    """PyTorch's key leaves out the back end. It also cannot tell which of the inputs would be frozen."""
    config = torch._functorch.config
    tag = f"{torch.compiler.config.cache_key_tag} farm {code_digest()} {settings} {title}"
    is_off = settings.freeze or not code_digest()
    with (
        torch.compiler.config.patch(cache_key_tag=tag),
        config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
        config.patch(
            {"enable_autograd_cache": False, "enable_remote_autograd_cache": False} if is_off else {}
        ),
        # For its key, PyTorch would import all of Inductor's back ends, which takes most of a second.
        patch.object(codecache, "init_backend_registration", lambda: None),
    ):
        yield
