"""`farm.compile`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.client.connection import connect, is_remote, on_farm
from farm.client.prepared import Prepared
from farm.errors import FarmError, UsageError
from farm.formats import Dims, Options, is_model
from farm.ir import DType
from farm.protocol.messages import Farm, Report, Request
from farm.runtime.bundle import Bundle
from farm.runtime.program import Program, placed_for_cpu
from farm.runtime.seeds import checked_seed
from farm.runtime.targets import target_named
from farm.runtime.threads import thread_count

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram


def compile(
    input: str | os.PathLike[str] | ModelProto | ExportedProgram | dict[str, Any],
    *,
    dims: Dims | None = None,
    target: str | Sequence[str] = "host",
    outputs: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    cache_dtype: str | None = None,
    exact: bool = False,
    verify: bool = False,
    threads: int | None = None,
    seed: int | None = None,
    local_fallback: bool = False,
) -> Program:
    """Compile an ONNX model, a PyTorch program or an AKG kernel, building only the kernels that are new.

    The result is kept in FARM_HOME, weights included, unless FARM_KEEP_WEIGHTS is 0.

    `dims` gives a dimension a size or an inclusive range `(low, high)`; one left out stays dynamic.
    `target` may be several, for a program that will be saved and run on other machines.
    `outputs` chooses among the outputs. What they do not need is neither built nor run.
    `state` pairs inputs with the outputs that are their next values, for `Program.session`.
    In a pair's two names, `*` matches any text.
    `cache_dtype` may be "float16", to halve the memory and the traffic of the caches that grow.
    `exact` turns off each rewrite that changes a result by more than the order of sums does.
    `verify` checks each kernel that has no verdict yet against the NumPy reference.
    `seed` makes the random ops give the same sequence of runs each time. A saved bundle does not keep it.
    `local_fallback` builds on this machine if the farm at FARM_URL is out of reach.
    """
    targets, threads, dims = target_names(target), thread_count(threads), _checked_dims(dims)
    seed = checked_seed(seed)
    source, options = _checked_input(input), checked_options(exact, outputs, state, cache_dtype)
    prepared = Prepared(source, (sorted(dims.items()), options, targets, bool(verify)))

    def obtain(farm: Farm) -> Bundle:
        if is_remote() and (bundle := prepared.load(farm.cached)):
            return placed_for_cpu(bundle)
        from farm.client.compilation import compile_input  # the readers take longer to import than a load

        return compile_input(farm, source, dims, options, targets, prepared, verify=verify)

    # The embedded farm too is slow to import, and so is opened only if its database has changed.
    if not is_remote() and (bundle := prepared.load(_cached_here)):
        return Program(placed_for_cpu(bundle), threads, seed)
    return Program(on_farm(obtain, local_fallback=local_fallback), threads, seed)


def _cached_here(request: Request) -> Report | None:
    with connect() as farm:
        return farm.cached(request)


def target_names(targets: str | Sequence[str]) -> list[str]:
    """The distinct target names, with `host` replaced by this machine's target."""
    names = targets if isinstance(targets, list | tuple) else [targets]
    if not names:
        raise UsageError("no target is given")
    try:
        return list(dict.fromkeys(target_named(str(name)).name for name in names))
    except FarmError as error:
        raise UsageError(**error.fields()) from None


def checked_options(exact: object, outputs: object, state: object, cache_dtype: object) -> Options:
    def are_names(names: Iterable[object]) -> bool:
        return all(isinstance(name, str) for name in names)

    if outputs is not None and not (isinstance(outputs, list | tuple) and outputs and are_names(outputs)):
        raise UsageError(f"outputs must be a list of one or more names, not {outputs!r:.80}")
    if state is not None and not (isinstance(state, Mapping) and are_names([*state, *state.values()])):
        raise UsageError(
            f"state must be a dict from patterns of inputs to patterns of outputs, not {state!r:.80}"
        )
    if cache_dtype not in (None, "float16"):
        raise UsageError(f'a cache can be stored as "float16", and not as {cache_dtype!r:.80}')
    chosen, pairs = None if outputs is None else tuple(outputs), tuple((state or {}).items())
    return Options(bool(exact), chosen, pairs, DType.FLOAT16 if cache_dtype else None)


def _checked_input(input: object) -> object:
    if isinstance(input, str | os.PathLike):
        return Path(os.path.expanduser(os.fsdecode(input)))  # noqa: PTH111 (it never raises)
    if isinstance(input, dict) or is_model(input):
        return input
    raise UsageError(
        f"expected a path, a ModelProto, an ExportedProgram or a dict of JSON, not {type(input).__name__}"
    )


def _checked_dims(dims: object) -> Dims:
    """Validate `dims`, and convert its sizes to plain integers, as they often come from NumPy."""
    if not isinstance(dims, Mapping | None):
        raise UsageError(f"dims must be a dict from names to sizes, not {type(dims).__name__}")
    checked: dict[str, int | tuple[int, int]] = {}
    for name, size in (dims or {}).items():
        match size:
            case Integral() if not isinstance(size, bool):
                checked[str(name)] = int(size)
            case (Integral() as low, Integral() as high):
                checked[str(name)] = int(low), int(high)
            case _:
                raise UsageError(f"{name}={size!r} is neither a size nor a range (low, high) of sizes")
    return checked
