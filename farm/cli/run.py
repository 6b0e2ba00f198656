"""`farm run`."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

import farm
from farm.cli.dims import parse_dims
from farm.cli.options import first_flag
from farm.cli.output import show, show_table, spare_inputs, writing
from farm.errors import FarmError, UsageError, located
from farm.formats import Options
from farm.ir import Array
from farm.runtime.bundle import is_bundle
from farm.runtime.profile import KernelProfile, TimedProgram

_NODES_SHOWN = 3
_FIGURES = attrgetter("calls", "seconds", "flops", "traffic")


def run(
    subject: Path,
    inputs: Sequence[str],
    dims: Sequence[str],
    output: Path | None,
    profile: bool,
    *,
    options: Options,
    seed: int | None = None,
) -> None:
    spare_inputs(output, subject, *(option.partition("=")[2] for option in inputs))
    arrays = _read_arrays(inputs)
    program = _program(subject, dims, options, seed)
    if output and output.suffix == ".npy" and len(program.outputs) != 1:
        problem = f"a .npy file holds one array, and there are {len(program.outputs)} outputs"
        raise UsageError(problem, source=str(output), hint="name a .npz file")
    with located(source=str(subject)):
        kernels = TimedProgram(program).profile(arrays) if profile else []
        results = program.session().run(arrays)
    if output:
        _write_arrays(output, results)
    show_table([(name, f"{array.dtype}{list(array.shape)}") for name, array in results.items()])
    if kernels:
        _show_profile(kernels)


def _show_profile(kernels: Sequence[KernelProfile]) -> None:
    calls, seconds, flops, traffic = map(sum, zip(*map(_FIGURES, kernels), strict=True))
    whole = KernelProfile("total", (), calls, seconds, flops, traffic)

    def row(x: KernelProfile) -> list[object]:
        rates = (f"{amount / (x.seconds or math.inf) / 1e9:.1f}" for amount in (x.flops, x.traffic))
        share = f"{x.seconds / (whole.seconds or math.inf):.1%}"
        rest = f" and {len(x.nodes) - _NODES_SHOWN} more" * (len(x.nodes) > _NODES_SHOWN)
        nodes = ", ".join(x.nodes[:_NODES_SHOWN]) + rest
        return [x.kernel[:12], x.calls, f"{x.seconds * 1e3:.3f}", share, *rates, nodes]

    show("")
    show_table([["kernel", "calls", "ms", "share", "GFLOP/s", "GB/s", "nodes"], *map(row, [*kernels, whole])])


def _program(path: Path, dims: Sequence[str], options: Options, seed: int | None) -> farm.Program:
    if is_bundle(path):
        if dims:
            raise UsageError("a bundle's dimensions were chosen when it was built: leave out --dim")
        if flag := first_flag(options):
            raise UsageError(f"a bundle's options were chosen when it was built: leave out {flag}")
        return farm.load(path, seed=seed)
    choices = parse_dims(dims)
    if any(len(sizes) > 1 for sizes in choices.values()):
        raise UsageError("farm run takes one size or range for each --dim")
    return farm.compile(
        path,
        dims={name: size for name, [size] in choices.items()},
        outputs=options.outputs,
        state=dict(options.state),
        cache_dtype=options.cache_dtype,
        exact=options.exact,
        seed=seed,
    )


def _read_arrays(options: Sequence[str]) -> dict[str, Array]:
    arrays = {}
    for option in options:
        name, _, file = option.partition("=")
        if not file:
            raise UsageError(f"--input {option}: expected NAME=FILE.npy")
        if name in arrays:
            raise UsageError(f"--input {name} is given twice")
        is_archive = file.endswith(".npz")
        try:
            with Path(file).open("rb") as stream:
                arrays[name] = _member(stream, name) if is_archive else np.lib.format.read_array(stream)
        except OSError as error:
            raise FarmError(f"cannot read it: {error.strerror}", source=file) from None
        except (ValueError, SyntaxError, TokenError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise FarmError(
                f"it is not a whole {'.npz' if is_archive else '.npy'} file of numbers: {error}", source=file
            ) from None
    return arrays


def _member(stream: BinaryIO, name: str) -> Array:
    """An archive's array of that name, or else its only one."""
    with zipfile.ZipFile(stream) as archive:
        members = {x.removesuffix(".npy"): x for x in archive.namelist()}
        if name not in members and len(members) != 1:
            raise FarmError(
                f'it has no array "{name}"',
                source=stream.name,
                details=[f"it has: {', '.join(members) or 'none'}"],
            )
        with archive.open(members.get(name) or archive.namelist()[0]) as member:
            array: Array = np.lib.format.read_array(member)
    return array


def _write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    if path.suffix == ".npy":
        with writing(path):
            np.save(path, next(iter(arrays.values())))
        return
    # Not `np.savez`, which takes names as keywords and so cannot store an output called "file".
    with writing(path), zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
