"""ONNX's node cases, and what becomes of each."""

import fcntl
import pickle
import re
import traceback
import warnings
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import platformdirs

from farm import FarmError, Program
from farm.client import submission
from farm.client.api import target_names
from farm.client.connection import connect
from farm.client.inputs import Variant
from farm.client.specialising import specialise
from tests.formats import evaluation

PASSING = Path(__file__).with_name("passing.txt")
# These expect the numbers that NumPy's generator draws, which ONNX does not specify.
NUMPY_STREAM = re.compile("test_bernoulli|test_training_dropout(?!_zero_ratio)")


class Case(NamedTuple):
    model: bytes
    inputs: list
    outputs: list
    rtol: float
    atol: float


@cache
def load():
    """The cases whose inputs and outputs are all NumPy arrays. Generating them is slow, so they are kept."""
    folder = platformdirs.user_cache_path("kernel-farm-tests", ensure_exists=True)
    path = folder / f"nodes-{onnx.__version__}-{np.__version__}.pickle"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            partial.write_bytes(pickle.dumps(_generate()))
            partial.rename(path)
    cases = pickle.loads(path.read_bytes())
    return {name: _corrected(name, x) for name, x in cases.items() if not NUMPY_STREAM.match(name)}


def _corrected(name, case):
    """The inverse DFT's cases expect 1.9e-7 for an exact zero, with an `atol` of 1e-7. So use float64."""
    if not name.startswith("test_dft_inverse"):
        return case
    exact = np.fft.ifft(case.inputs[0].astype(np.float64).view(np.complex128), axis=1)
    return case._replace(outputs=[np.concatenate([exact.real, exact.imag], -1).astype(np.float32)])


def _generate():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return {
        case.name: Case(case.model.SerializeToString(), *data, case.rtol, case.atol)
        for case in sorted(cases, key=lambda case: case.name)
        for (data,) in [case.data_sets]
        if all(isinstance(x, np.ndarray | np.generic) for side in data for x in side)
    }


def outcomes(cases, *, reference=False):
    """For each name, "pass", "refused", "WRONG" or "CRASH", and the reason.

    This does what `farm.onnx_backend` does, but builds all the cases in one batch.
    """
    found, variants, inputs = {}, {}, {}
    for name, case in cases.items():
        with _judging(found, name):
            model = onnx.load_from_string(case.model)
            given = {
                x.name: np.asarray(value) for x, value in zip(model.graph.input, case.inputs, strict=False)
            }
            variants[name], constants = specialise(model, given, _read)
            inputs[name] = {key: value for key, value in given.items() if key not in constants}
    runners = (_evaluated if reference else _compiled)(list(variants.values()))
    for name, run in zip(variants, runners, strict=True):
        with _judging(found, name):
            found[name] = _compared(list(run(inputs[name]).values()), cases[name])
    return found


@contextmanager
def _judging(found, name):
    try:
        yield
    except FarmError as error:
        found[name] = (
            ("CRASH", str(error)) if "internal error" in error.message else ("refused", error.message)
        )
    except Exception as error:
        found[name] = "CRASH", f"{error!r} at {traceback.extract_tb(error.__traceback__)[-1]}"


def _read(model):
    variant = Variant.read(model, {})
    if variant.error:
        raise variant.error
    return variant


def _evaluated(variants):
    return [partial(evaluation.run, variant.source) for variant in variants]


def _compiled(variants):
    if not variants:
        return []
    targets = target_names("host")
    with connect() as farm:
        batch = submission.submit(farm, variants, targets, verify=False)
        report = submission.final_report(farm, submission.wait(farm, batch))
        compiled = submission.match(variants, targets, report)
        artifacts = submission.download(farm, report, compiled)
    return [lambda inputs, each=each: Program(each.bundle(artifacts)).run(inputs) for each in compiled]


def _compared(results, case):
    try:
        assert len(results) == len(case.outputs), f"{len(results)} outputs, not {len(case.outputs)}"
        for result, expected in zip(results, case.outputs, strict=True):
            _compare(result, np.asarray(expected), case)
    except AssertionError as error:
        return "WRONG", " ".join(str(error).split())[:400]
    return "pass", ""


def _compare(found, expected, case):
    """As onnx's own runner does, which allows bfloat16 two units in the last place."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (
        f"{found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
    )
    rtol = case.rtol
    if expected.dtype.name == "bfloat16":
        found, expected, rtol = found.astype(np.float32), expected.astype(np.float32), max(rtol, 2**-6)
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=case.atol)
