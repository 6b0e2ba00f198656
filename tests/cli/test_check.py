"""`farm check`."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from farm.cli.check import compare
from tests.formats.evaluation import model

X = np.float32([[1, 2, 3], [4, 5, 6]])
RIGHT = {"y": np.exp(X.astype(np.float64)), "best": X.argmax(1)}


@pytest.fixture
def check(cli):
    text = (
        "(float[n, 3] x) => (float[] y, int64[] best) { y = Exp(x) best = ArgMax<axis = 1, keepdims = 0>(x) }"
    )
    onnx.save(model(text), "m.onnx")
    np.save("x.npy", X)
    assert cli("submit", "m.onnx", "-o", ".").code == 0

    def run(expected, *flags, subject="m.farm"):
        np.savez("expected.npz", **expected)
        return cli("check", subject, "--input", "x=x.npy", "--expect", "expected.npz", *flags)

    return run


def test_right_outputs_pass_and_those_left_out_are_noted(check):
    for subject in ("m.farm", "m.onnx"):
        ended = check(RIGHT, subject=subject)
        assert (ended.code, ended.err, [x.split()[0] for x in ended.out.splitlines()]) == (
            0,
            "",
            ["ok", "ok"],
        )
    ended = check({"y": RIGHT["y"]})
    assert ended.code == 0 and "has nothing for best" in ended.err


def test_the_worst_differences_come_first(check):
    wrong = RIGHT | {"y": RIGHT["y"] + [[0, 1, 0], [0, 0, 50]]}
    ended = check(wrong)
    assert ended.code == 1 and "FAILED  y[2, 3]  2 of 6 elements" in ended.out
    assert ended.out.index("at [1, 2]: 403.4") < ended.out.index("at [0, 1]: 7.38")
    answer = check(wrong, "--json").json
    assert [(x["ok"], x["differing"]) for x in answer["outputs"]] == [(False, 2), (True, 0)] and not answer[
        "ok"
    ]
    assert [check(wrong, *flags).code for flags in (["--atol", 51], ["--rtol", 0.2], ["--atol", 2])] == [
        0,
        0,
        1,
    ]


def test_a_wrong_file_never_passes(check, cli):
    for expected, message in (
        ({"y": RIGHT["y"][:1]}, "expected shape [1, 3]"),
        ({"best": RIGHT["best"] - 1}, "at [0]: 2, expected 1"),
        ({}, "nothing to check"),
        ({"arr_0": X}, 'its array "arr_0" is no output'),
        ({"y": np.array(["a"])}, "not of numbers"),
    ):
        ended = check(expected)
        assert ended.code == 1 and message in ended.out + ended.err
    assert check(RIGHT, "--rtol", "nan").code == check(RIGHT, "--atol", "inf").code == 2
    assert check(RIGHT, "--expect", "other.npz").code == 2
    assert 'not for "aarch"' in check(RIGHT, "--target", "aarch").err
    assert "cannot read it" in cli("check", "m.farm", "--input", "x=x.npy", "--expect", "lost.npz").err


@pytest.mark.parametrize(
    ("found", "expected", "is_ok"),
    [
        (np.float32([np.nan, np.inf, 0]), [np.nan, np.inf, 0], True),
        (np.float32([np.nan]), [1], False),
        (np.float32([1]), [np.inf], False),
        (np.float32([1e-9, 2e-9]), [1e-9, 3e-9], False),
        (np.float32([1, 2, 3, -3e38]), [1, 2, 4, -3e38], False),
        (np.float32([1, -1e9, -1e9]), [1.5, -1e9, -1e9], False),
        (np.float32([1, 3e-6, 3e-6]), [1, 2e-6, 2e-6], True),
        (np.int64([2**62]), [2**62 + 1], False),
        (np.array([1.01], ml_dtypes.bfloat16), [1], True),
        (np.float32(2), 2.001, True),
        (np.zeros((0, 2)), np.zeros((0, 2)), True),
    ],
)
def test_the_default_tolerance(found, expected, is_ok):
    assert compare("y", np.asarray(found), np.asarray(expected), None, None).ok is is_ok


@given(arrays(np.float32, (2, 6), elements=st.floats(width=32) | st.sampled_from([1, 1.25, 2])))
def test_given_tolerances_are_numpys(pair):
    found, expected = pair.astype(np.float64)
    with np.errstate(all="ignore"):
        close = np.isclose(found, expected, rtol=0.25, atol=0.5, equal_nan=True)
    assert compare("y", *pair, 0.25, 0.5).differing == (~close).sum()
