"""`farm check`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from farm.cli.arrays import read_archive, read_array, read_inputs
from farm.cli.output import counted, show, show_json, show_note
from farm.cli.run import program_of
from farm.errors import FarmError, UsageError, located
from farm.formats import Options
from farm.ir import Array
from farm.runtime.interface import TensorInfo

_RTOL = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-3, "complex64": 1e-3, "float64": 1e-9}
_MASK = 1e4  # values this large often only hide a position, and must not loosen the check of the others
_WORST_SHOWN = 5


class Difference(msgspec.Struct):
    index: list[int]
    found: str  # as text, since JSON has no NaN
    expected: str


class Comparison(msgspec.Struct):
    name: str
    ok: bool
    shape: list[int]
    expected_shape: list[int]
    rtol: float | None = None  # these four are None if the shapes differ
    atol: float | None = None
    differing: int | None = None
    largest_difference: float | None = None  # among the finite ones
    worst: list[Difference] = []


def check(
    subject: Path,
    inputs: Sequence[str],
    expect: Sequence[Path],
    target: str | None,
    dims: Sequence[str],
    rtol: float | None,
    atol: float | None,
    *,
    options: Options,
    seed: int | None,
    as_json: bool,
) -> int:
    if not all(math.isfinite(x or 0) for x in (rtol, atol)):
        raise UsageError("--rtol and --atol take finite numbers")
    if len(expect) > 1:
        raise UsageError("--expect is given twice", hint="save all the outputs in one .npz file")
    arrays, program = read_inputs(inputs), program_of(subject, dims, options, seed, target)
    expected = _read_expected(expect[0], program.outputs)
    with located(source=str(subject)):
        results = program.session().run(arrays)
    comparisons = [
        compare(name, x, expected[name], rtol, atol) for name, x in results.items() if name in expected
    ]
    unchecked, is_ok = [name for name in results if name not in expected], all(x.ok for x in comparisons)
    if as_json:
        show_json({"ok": is_ok, "outputs": msgspec.to_builtins(comparisons), "unchecked": unchecked})
    else:
        for comparison in comparisons:
            for line in _lines(comparison):
                show(line)
        if unchecked:
            show_note(f"{expect[0]} has nothing for {', '.join(unchecked)}")
    return 0 if is_ok else 1


def _read_expected(path: Path, outputs: Mapping[str, TensorInfo]) -> dict[str, Array]:
    listed, file = [f"the outputs are: {', '.join(outputs)}"], str(path)
    if path.suffix == ".npy" and len(outputs) != 1:
        problem = f"a .npy file holds one array, and there are {len(outputs)} outputs"
        raise UsageError(problem, source=file, details=listed, hint="name a .npz file")
    arrays = dict.fromkeys(outputs, read_array(file)) if path.suffix == ".npy" else read_archive(file)
    if not arrays:
        raise FarmError("it holds no array, so there is nothing to check", source=file)
    for name, array in arrays.items():
        if name not in outputs:
            hint = "name each array after its output, and leave out any that is state"
            raise FarmError(f'its array "{name}" is no output', source=file, details=listed, hint=hint)
        if array.dtype == "V2" and outputs[name].dtype.name == "bfloat16":  # which .npy has no name for
            arrays[name] = array.view(outputs[name].dtype)
        elif array.dtype.kind not in "biufc":
            raise FarmError(f'its array "{name}" is {array.dtype}, and not of numbers', source=file)
    return arrays


def compare(name: str, found: Array, expected: Array, rtol: float | None, atol: float | None) -> Comparison:
    """An element may differ by `atol + rtol * |expected|`. A NaN or an infinity must be matched."""
    result = Comparison(name, found.shape == expected.shape, list(found.shape), list(expected.shape))
    if not result.ok:
        return result
    wide: Any = np.complex128 if "c" in (found.dtype.kind, expected.dtype.kind) else np.float64
    ours, theirs = (x.ravel().astype(wide) for x in (found, expected))
    sizes = np.abs(theirs)
    result.rtol = rtol = _RTOL.get(found.dtype.name, 0) if rtol is None else rtol
    result.atol = atol = rtol / 10 * float(sizes[sizes < _MASK].max(initial=0)) if atol is None else atol
    with np.errstate(all="ignore"):
        gaps = np.abs(ours - theirs)
        excess = np.where(np.isfinite(gaps), gaps - (atol + rtol * sizes), np.inf)
    is_same = (found.ravel() == expected.ravel()) | (np.isnan(ours) & np.isnan(theirs))
    # Large integers that differ may be equal as floats.
    [wrong] = np.nonzero(~is_same & ((excess > 0) | (atol == rtol == 0)))
    result.ok, result.differing = not wrong.size, wrong.size
    result.largest_difference = float(gaps[np.isfinite(gaps)].max(initial=0))
    for n in wrong[np.argsort(-excess[wrong], kind="stable")[:_WORST_SHOWN]]:
        index = list(map(int, np.unravel_index(n, found.shape)))
        result.worst.append(Difference(index, str(found.flat[n]), str(expected.flat[n])))
    return result


def _lines(x: Comparison) -> Iterator[str]:
    start = f"{'ok    ' if x.ok else 'FAILED'}  {x.name}{x.shape}  "
    if x.shape != x.expected_shape:
        yield f"{start}expected shape {x.expected_shape}"
        return
    largest, limits = (
        f"largest difference {x.largest_difference:.2g}",
        f"--rtol {x.rtol:.2g} --atol {x.atol:.2g}",
    )
    if x.ok:
        yield f"{start}{largest}, within {limits}"
    else:
        elements = counted(math.prod(x.shape), "element")
        yield f"{start}{x.differing:,} of {elements} outside {limits}; {largest}"
        yield from (f"        at {y.index}: {y.found}, expected {y.expected}" for y in x.worst)
