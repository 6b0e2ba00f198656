"""The options that say how an input is read."""

from __future__ import annotations

from collections.abc import Sequence

from farm.cli.dims import parse_dims
from farm.client.api import checked_options
from farm.errors import UsageError
from farm.formats import Dims, Options


def parse_options(
    exact: bool, outputs: Sequence[str] | None, state: Sequence[str] | None, cache_dtype: str | None
) -> Options:
    pairs: dict[str, str] = {}
    for option in state or ():
        given, _, taken = option.partition("=")
        if not given or not taken:
            raise UsageError(f"--state {option}: expected IN=OUT, such as 'past_key_values.*=present.*'")
        if pairs.setdefault(given, taken) != taken:
            raise UsageError(f"--state {given} is given twice")
    return checked_options(exact, outputs or None, pairs, cache_dtype)


def first_flag(options: Options) -> str | None:
    """One of the flags that were given, for a message that refuses it."""
    flags = {
        "--exact": options.exact,
        "--outputs": options.outputs,
        "--state": options.state,
        "--cache-dtype": options.cache_dtype,
    }
    return next((flag for flag, value in flags.items() if value), None)


def refuse_for_bundle(dims: Sequence[str], options: Options) -> None:
    if dims:
        raise UsageError("a bundle's dimensions were chosen when it was built: leave out --dim")
    if flag := first_flag(options):
        raise UsageError(f"a bundle's options were chosen when it was built: leave out {flag}")


def single_dims(options: Sequence[str]) -> Dims:
    choices = parse_dims(options)
    if any(len(sizes) > 1 for sizes in choices.values()):
        raise UsageError("this command takes one size or range for each --dim")
    return {name: size for name, [size] in choices.items()}
