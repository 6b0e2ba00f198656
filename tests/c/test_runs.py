"""Programs give the same bits from C as from Python."""

import random
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.runtime.threads import thread_count
from tests.arm import machine
from tests.c.client import FORK, OVER_THE_INPUT, CError, serving
from tests.c.conftest import require
from tests.c.twins import FOR_ARM, SANITIZED, THREAD_SANITIZED, Twins, bits, server
from tests.formats.evaluation import model
from tests.integer_model import X, integer_model
from tests.runtime.programs import weighted_sum
from tests.runtime.test_outputs import ASSIGN
from tests.runtime.test_threads import meeting
from tests.stateful import FIXED, GROUPED, GROWING, MIXED, REPLACED, WORDS, Oracle
from tests.test_minilm import padded_batch

LOOP = model("""(float[3] x, int64 n) => (float[3] y, float[?, 3] rows) {
    y, rows = Loop(n, "", x) <body = b (int64 i, bool go, float[3] a) => (bool on, float[3] b, float[3] row)
        { on = Identity(go) b = Add(a, x) row = Mul(b, b) }> }""")
ROW = np.float32([1, 2, 3])


def looped(count):
    rows = ROW * np.arange(2, count + 2, dtype=np.float32)[:, None]
    return {"y": ROW * (count + 1), "rows": rows * rows}


def test_minilm_at_dynamic_sizes(twins, minilm):
    program = twins(farm.compile(minilm))
    assert program.c.inputs["input_ids"] == (np.int64, ("batch_size", "sequence_length"))
    for sizes in [(1, 1), (3, 17), (1, 130), (2, 5)]:
        assert program.run(padded_batch(*sizes))["last_hidden_state"].shape == (*sizes, 384)


def test_an_int8_model(twins, tmp_path):
    expected = integer_model(tmp_path / "m.onnx")
    np.testing.assert_array_equal(twins(farm.compile(tmp_path / "m.onnx")).run({"x": X})["y"], expected)


def test_a_loop_whose_output_grows(twins):
    program = twins(farm.compile(LOOP))
    for count in (3, 0, 1000, 1):
        assert bits(program.run({"x": ROW, "n": np.array(count)})) == bits(looped(count))


def test_ranks_that_vary_and_the_functions_of_libm(twins):
    names = [
        "Exp",
        "Log",
        "Tanh",
        "Erf",
        "Sin",
        "Cos",
        "Tan",
        "Asin",
        "Acos",
        "Atan",
        "Sinh",
        "Cosh",
        "Atanh",
    ]
    steps = " ".join(f"{name.lower()} = {name}(x)" for name in names)
    outputs = "".join(f", double[] {name.lower()}" for name in names)
    program = twins(
        farm.compile(model(f"(double[n, 2] x) => (double[] y{outputs}) {{ y = Squeeze(x) {steps} }}"))
    )
    for rows, shape in ((1, (2,)), (3, (3, 2))):
        assert program.run({"x": np.linspace(0.1, 0.9, rows * 2).reshape(rows, 2)})["y"].shape == shape


def test_a_seed_gives_the_same_runs_and_none_gives_new_ones(twins):
    compiled = farm.compile(model("() => (float[] y) { y = RandomUniform<shape = [9]>() }"))
    seeded, unseeded = twins(compiled, seed=2**64 - 5), twins(compiled)
    draws = [x.run({})["y"].tobytes() for x in (seeded, seeded, unseeded.c, unseeded.c)]
    assert len(set(draws)) == 4


def test_an_assigned_input_stays_as_it_was(twins):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(twins(farm.compile(ASSIGN)).run({"x": x})["x"], x * x)


def test_a_bundle_in_memory_and_an_output_in_the_callers(runtime, tmp_path):
    weighted_sum().write(path := tmp_path / "m.farm")
    program, feed = runtime.load(path.read_bytes()), {"x": np.arange(3), "y": np.arange(3)}
    assert program.run(feed, capacity=24)["z"].tolist() == [0, 5, 10]
    for options, status, message in (
        (
            {"capacity": 23},
            "no_room",
            r'output "z": its shape would be \[3\]: that takes 24 bytes, but .* 23',
        ),
        ({"capacity": OVER_THE_INPUT}, "bad_argument", 'output "z": its data overlaps an input'),
        ({"cut": 16}, "bad_input", r'input "x": int64\[3\] takes 24 bytes, but its size is 16'),
    ):
        with pytest.raises(CError, match=message) as refused:
            program.run(feed, **options)
        assert refused.value.status == status
    with pytest.raises(CError, match="must be 2 and 1, not 1 and 1"):
        program.run({"x": feed["x"]})


@pytest.mark.parametrize(
    "case",
    [GROUPED, GROWING["time first"], FIXED["scatter nd"], REPLACED["window"], MIXED],
    ids=["grouped", "time first", "fixed", "replaced", "mixed"],
)
def test_random_uses_of_sessions(twins, case):
    """The oracle only supplies inputs here. Refusals are as common as results."""
    rng, program, oracle = random.Random(0), twins(case.compile()), Oracle(case)
    with pytest.raises(CError, match="the program has state"):
        program.c.run(oracle.feed(1))
    sessions, steps, refusals = [(program.session(), 0)], 0, set()
    for _ in range(80):
        session, length = sessions.pop(rng.randrange(len(sessions)))
        action = rng.choices(["step", "bad id", "bad length", "cut", "copy", "reset"], [8, 1, 1, 2, 2, 1])[0]
        try:
            if action == "cut":
                session.truncate(cut := rng.randint(-1, length + 1))
                length = cut
            elif action == "copy":
                sessions.append((session.copy(), length))
            elif action == "reset":
                length = session.reset() or 0
            else:
                oracle.snapshot = length + (action == "bad length"), {}
                feed = oracle.feed(count := rng.choice((1, 1, 2, 9, 130)))
                session.run(feed | {"ids": feed["ids"] + WORDS * (action == "bad id")})
                length, steps = length + count, steps + 1
        except CError as error:
            refusals.add(error.status)
            if error.status == "needs_reset":
                length = session.reset() or 0
        assert session.length in (0, length)
        sessions.append((session, length))
    assert steps > 5 and refusals >= {"run_failed", "bad_state"}


def test_a_forked_child_starts_its_own_threads(twins, runtime):
    program = twins(meeting(3), threads=3).c
    for _ in range(2):
        assert program.run({"count": np.zeros(1, np.int64)})["who"].tolist() == [0, 1, 2]
        runtime.call(FORK)


@pytest.mark.parametrize(("setting", "threads"), [({"FARM_THREADS": "5"}, 5), ({}, None)])
def test_the_default_threads_are_those_of_python(builds, tmp_path, setting, threads):
    require("gcc")
    weighted_sum().write(tmp_path / "m.farm")
    with serving(server(builds, SANITIZED), **setting) as runtime:
        runtime.load(tmp_path / "m.farm").run({"x": np.arange(3), "y": np.arange(3)})
        assert len(list(Path(f"/proc/{runtime.process.pid}/task").iterdir())) == thread_count(threads)


def test_several_threads_run_one_program_under_thread_sanitizer(builds, tmp_path):
    require("clang")
    farm.compile(LOOP).save(tmp_path / "m.farm")
    # Without address randomisation, which this ThreadSanitizer cannot always map around.
    with serving("setarch", "-R", server(builds, THREAD_SANITIZED)) as runtime:
        program = Twins.load(runtime, tmp_path / "m.farm").c
        assert bits(program.run({"x": ROW, "n": np.array(300)}, callers=6)) == bits(looped(300))


@pytest.mark.parametrize("cpu", ["cortex-a53", "neoverse-n1"])
def test_on_arm(builds, tmp_path, cpu):
    require(FOR_ARM[0], "qemu-aarch64")
    expected = integer_model(tmp_path / "m.onnx")
    for name, source in (("loop", LOOP), ("int8", tmp_path / "m.onnx")):
        farm.compile(source, target=["aarch64", "x86-64-v3"]).save(tmp_path / name)
    GROWING["means"].compile(target="aarch64").save(tmp_path / "state")
    farm.compile(LOOP, target="x86-64-v3").save(tmp_path / "x86")
    with serving(machine.QEMU, "-cpu", cpu, server(builds, FOR_ARM)) as runtime:
        loop = runtime.load(tmp_path / "loop", threads=2)
        assert loop.target == "aarch64" and bits(loop.run({"x": ROW, "n": np.array(50)})) == bits(looped(50))
        np.testing.assert_array_equal(runtime.load(tmp_path / "int8").run({"x": X})["y"], expected)
        Oracle(GROWING["means"]).check(runtime.load(tmp_path / "state").session(), 3, 1, 130)
        with pytest.raises(CError, match="x86-64-v3 needs an x86_64 CPU, which this aarch64 machine lacks"):
            runtime.load(tmp_path / "x86")
