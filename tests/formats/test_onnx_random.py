"""The random ops: their generator, their distributions, and where each key comes from."""

import math

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import farm
from farm import ops
from farm.cli import app
from farm.formats import read
from farm.ir.state import RANDOM_KEY
from tests.compiler.kernels import each_target, run_formula
from tests.formats.evaluation import model, run

# Key, counter and result, from Random123's known answers for threefry2x32 with 20 rounds.
KNOWN = [
    (0, 0, 0x99BA4EFE_6B200159),
    (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
    (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
]
TWINS = """(float[n] x) => (float[] a, float[] b, float[] own) {
    a = RandomUniformLike<low=-1.3, high=2.7>(x)  b = RandomUniformLike<low=-1.3, high=2.7>(x)
    own = RandomNormalLike<seed=3.0>(x) }"""
X = {"x": np.zeros(100_003, np.float32)}


def drawn(text, **inputs):
    return run(read(model(text, 22), {}), {RANDOM_KEY: np.uint64([1, 0]), **inputs})


def assert_distributed(samples, cdf):
    """The Kolmogorov-Smirnov test, at a level of 0.1%."""
    ranks = (np.arange(samples.size) + 0.5) / samples.size
    assert np.abs(cdf(np.sort(samples.astype(np.float64), None)) - ranks).max() < 1.95 / samples.size**0.5


@each_target
def test_threefry_gives_the_published_answers(target):
    keys, counters, expected = np.array(KNOWN * 13, np.uint64).T.copy()
    np.testing.assert_array_equal(ops.Threefry().reference(keys, counters), expected)
    np.testing.assert_array_equal(run_formula(ops.Threefry(), target, keys, counters), expected)


@pytest.mark.parametrize("dtype", [1, 10, 11, 16])
def test_uniform_and_normal_have_their_distributions(dtype):
    found = drawn(f"""() => (float[] u, float[] n) {{
        u = RandomUniform<shape=[100, 200], low=-2.0, high=3.0, dtype={dtype}>()
        n = RandomNormal<shape=[100, 200], mean=1.0, scale=2.0, dtype={dtype}>() }}""")
    assert found["u"].min() >= -2
    assert found["u"].max() < 3
    assert_distributed(found["u"], lambda x: (x + 2) / 5)
    assert_distributed(found["n"], np.vectorize(lambda x: (1 + math.erf((x - 1) / 8**0.5)) / 2))


def test_bernoulli_and_multinomial_follow_their_chances():
    chances = np.float32([0, 0.1, 0.9, 0, 1])
    coins = drawn("(float[n,5] p) => (float[] y) { y = Bernoulli(p) }", p=np.tile(chances, (20_000, 1)))["y"]
    np.testing.assert_allclose(coins.mean(0), chances, rtol=0.08)
    text = "(float[n,c] x) => (int32[] y) { y = Multinomial<sample_size=20000>(x) }"
    logits = np.float32([[-np.inf, 500, 500 + math.log(3), -np.inf]])
    [classes] = drawn(text, x=logits)["y"]
    np.testing.assert_allclose(np.bincount(classes, minlength=4) / 20_000, [0, 0.25, 0.75, 0], rtol=0.05)


@pytest.mark.parametrize(("training", "rate"), [(True, 0.75), (False, 0)])
def test_dropout_scales_what_it_keeps(training, rate):
    x = np.arange(20_000, dtype=np.float32)
    text = "(float[n] x, float r, bool t) => (float[] y, bool[] mask) { y, mask = Dropout(x, r, t) }"
    found = drawn(text, x=x, r=np.array(0.75, np.float32), t=np.array(training))
    assert found["mask"].mean() == pytest.approx(1 - rate, rel=0.05)
    np.testing.assert_array_equal(found["y"], x * found["mask"] / (1 - rate))


def test_a_seed_repeats_the_runs_on_any_threads_and_without_one_they_differ(tmp_path):
    path = tmp_path / "twins.farm"
    program = farm.compile(model(TWINS), seed=7, threads=1, verify=True)
    program.save(path)
    assert list(program.inputs) == ["x"]
    first, second = program.run(X), program.run(X)
    assert abs(np.corrcoef([first["a"], first["b"], second["a"]]) - np.eye(3)).max() < 0.02
    assert not np.array_equal(first["own"], second["own"])
    again = farm.load(path, threads=3, seed=7)
    np.testing.assert_equal([again.run(X), again.session().run(X)], [first, second])
    reference = run(read(model(TWINS), {}), {RANDOM_KEY: np.uint64([7, 0]), **X})
    np.testing.assert_array_equal(first["a"], reference["a"])
    others = [farm.load(path, seed=seed).run(X) for seed in (None, None, 8)]
    assert len({x["a"].tobytes() for x in (first, *others)}) == 4
    assert len({x["own"].tobytes() for x in (first, *others)}) == 1


def test_each_iteration_and_each_call_of_a_function_draws_afresh():
    proto = model("""(int64 n) => (float[] y) {
        y = Loop(n, ) <body = outer (int64 i, bool c) => (bool c, float[] rows) {
        rows = Loop(n, ) <body = inner (int64 j, bool d) => (bool d, float[] both) {
            p = my.F()  q = my.F()  both = Concat<axis=0>(p, q) }> }> }""")
    function = '<domain: "my", opset_import: ["" : 17]> F() => (u) { u = RandomUniform<shape=[2]>() }'
    proto.functions.append(onnx.parser.parse_function(function))
    y = farm.compile(proto, seed=1).run({"n": np.array(3)})["y"]
    assert y.shape == (3, 3, 4)
    assert np.unique(y).size == y.size


def test_the_key_lies_beside_a_sessions_state():
    text = """(float[2] sum, float[p] past, float[1] x)
        => (float[] u, float[] next, float[] present, float[] all) {
        u = RandomUniformLike(x)  next = Add(sum, u)  present = Concat<axis=0>(past, u)
        all = Concat<axis=0>(next, present) }"""
    session = farm.compile(model(text), state={"sum": "next", "past": "present"}).session()
    steps = [session.run({"x": np.zeros(1, np.float32)}) for _ in range(3)]
    draws = [x["u"].item() for x in steps]
    assert len(set(draws)) == 3
    np.testing.assert_allclose(steps[-1]["all"], [sum(draws), sum(draws), *draws], rtol=1e-6)


def test_the_command_line_takes_the_seed(tmp_path):
    program = farm.compile(model("() => (float[] y) { y = RandomNormal<shape=[9]>() }"), seed=5)
    program.save(path := tmp_path / "noise.farm")
    done = CliRunner().invoke(app, ["run", str(path), "--seed", "5", "-o", str(tmp_path / "y.npz")])
    assert done.exit_code == 0, done.output
    with np.load(tmp_path / "y.npz") as saved:
        np.testing.assert_array_equal(saved["y"], program.run({})["y"])


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, True])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(farm.FarmError, match="the seed must be a whole number"):
        farm.compile(model(TWINS), seed=seed)
