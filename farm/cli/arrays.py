"""The .npy and .npz files that commands read and write."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from farm.cli.output import writing
from farm.errors import FarmError, UsageError
from farm.ir import Array


def read_inputs(options: Sequence[str]) -> dict[str, Array]:
    arrays = {}
    for option in options:
        name, _, file = option.partition("=")
        if not file:
            raise UsageError(f"--input {option}: expected NAME=FILE.npy")
        if name in arrays:
            raise UsageError(f"--input {name} is given twice")
        arrays[name] = _member(file, name) if file.endswith(".npz") else read_array(file)
    return arrays


def read_array(file: str) -> Array:
    with _reading(file, ".npy"), Path(file).open("rb") as stream:
        array: Array = np.lib.format.read_array(stream)
    return array


def read_archive(file: str, only: str | None = None) -> dict[str, Array]:
    """Its arrays by name. With `only`, the array of that name, or else the archive's one array."""
    with _reading(file, ".npz"), zipfile.ZipFile(file) as archive:
        members = {x.removesuffix(".npy"): x for x in archive.namelist()}
        if only is not None and only not in members and len(members) != 1:
            listed = f"it has: {', '.join(members) or 'none'}"
            raise FarmError(f'it has no array "{only}"', source=file, details=[listed])
        names = [only] if only in members else members
        return {name: np.lib.format.read_array(archive.open(members[name])) for name in names}


def _member(file: str, name: str) -> Array:
    [array] = read_archive(file, name).values()
    return array


@contextmanager
def _reading(file: str, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FarmError(f"cannot read it: {error.strerror}", source=file) from None
    except (ValueError, SyntaxError, TokenError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FarmError(f"it is not a whole {kind} file of numbers: {error}", source=file) from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    if path.suffix == ".npy":
        with writing(path):
            np.save(path, next(iter(arrays.values())))
        return
    # Not `np.savez`, which takes names as keywords and so cannot store an output called "file".
    with writing(path), zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
