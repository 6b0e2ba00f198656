"""The back end of `torch.compile(backend="farm")`. PyTorch finds it by an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farm.formats.torch.versions import private_api


def backend(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` tunes Inductor, and means nothing here."""
    with private_api():
        from farm.client.torch.compiling import compile_module

        return compile_module(module, examples, options or {})
