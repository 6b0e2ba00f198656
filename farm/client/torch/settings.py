"""The `options` of `torch.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

from farm.errors import UsageError


@dataclass(frozen=True)
class Settings:
    strict: bool = False  # an op that we lack is an error, and is not left to eager
    freeze: bool = False  # an inference graph packs its weights once
    exact: bool = False
    verify: bool = False
    profile: bool = False
    local_fallback: bool = False

    @classmethod
    def of(cls, options: Mapping[str, bool]) -> Settings:
        names = [field.name for field in fields(cls)]
        for name, value in options.items():
            if name not in names:
                raise UsageError(
                    f'the option "{name}" is unknown', details=[f"the options are {', '.join(names)}"]
                )
            if not isinstance(value, bool):
                raise UsageError(f'the option "{name}" must be True or False, not {value!r:.80}')
        return cls(**options)
