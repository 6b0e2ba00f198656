"""How large the cache may grow. Every client reads this, so it imports little."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from farm.errors import UsageError

DEFAULT_SIZE = "5G"
# Fractions of the limit: gc starts above the first, and evicts down to the second.
HIGH_WATER, LOW_WATER = 0.85, 0.75

_BYTES = {"": 1} | {
    unit + mark: base ** (n + 1) for n, unit in enumerate("KMGT") for mark, base in (("", 1000), ("I", 1024))
}
_SECONDS = {"S": 1, "M": 60, "H": 3600, "D": 86_400}


def size_limit() -> int:
    return parse_size(os.environ.get("FARM_CACHE_SIZE", "").strip() or DEFAULT_SIZE, "FARM_CACHE_SIZE")


def parse_size(text: str, name: str) -> int:
    if (size := _amount(text.upper().removesuffix("B"), _BYTES)) is None:
        raise UsageError(f'{name} takes a size such as 500M or 20G, not "{text}"')
    return round(size)


def parse_age(text: str, name: str) -> float:
    if (seconds := _amount(text.upper(), _SECONDS)) is None:
        raise UsageError(f'{name} takes a time such as 90m, 12h or 30d, not "{text}"')
    return seconds


def _amount(text: str, units: Mapping[str, int]) -> float | None:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([A-Z]{0,2})", text)
    return float(match[1]) * units[match[2]] if match and match[2] in units else None
