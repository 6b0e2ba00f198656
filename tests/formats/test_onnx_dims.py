"""Shape arithmetic as exporters write it, in nodes and in the names of dimensions."""

import math
import re

import numpy as np
import pytest

import farm
from farm.errors import FarmError
from farm.formats import read
from farm.formats.input_dims import bind_dims
from farm.ir import Symbol
from farm.ir.dims import substitute
from tests.formats.evaluation import assert_matches_onnx_runtime, model, random_inputs, run_onnx_runtime

PAIR = "(float[past,seq] a, float[named] b) => (float[] y, float[] z) { y = Neg(a) z = Neg(b) }"
JOINED = """(float[past] a, float[seq] new, float[named] b) => (float[] y)
    { j = Concat<axis=0>(a, new) y = Add(b, j) }"""
PAST, SEQ = Symbol("past"), Symbol("seq")


def last_dim(text, name, dims=None):
    proto = model(text)
    proto.graph.input[-1].type.tensor_type.shape.dim[0].dim_param = name
    return read(proto, dims or {}).graph.inputs[-1].shape[0]


def promised(name, dims=None):
    """What the name says that its axis is."""
    bound = bind_dims({"a": ["past", "seq"], "b": [name]}, dims or {})
    [dim] = bound.shapes["b"]
    return bound.formulas.get(dim, dim)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("past + seq", lambda past, seq: past + seq),
        ("ceil(seq / 2)", lambda past, seq: math.ceil(seq / 2)),
        ("floor(seq/2 - 1/2) + 1", lambda past, seq: math.floor(seq / 2 - 1 / 2) + 1),
        ("ceiling(3*past/4 + seq/8)", lambda past, seq: math.ceil(3 * past / 4 + seq / 8)),
        ("Min(512, seq)", lambda past, seq: min(512, seq)),
        ("Max(2, past, seq)", lambda past, seq: max(2, past, seq)),
        ("(past*seq)//past", lambda past, seq: seq),
    ],
)
def test_a_name_can_be_a_formula_over_other_dimensions(name, formula):
    dim = promised(name)
    for past, seq in [(1, 1), (3, 8), (9, 7), (2, 600)]:
        assert substitute(dim, {PAST: past, SEQ: seq}) == formula(past, seq)
    assert promised(name, {"past": 5, "seq": 11}) == formula(5, 11)


@pytest.mark.parametrize("name", ["other + 1", "seq / 2", "seq len", "-1", "floor(seq / 0)", "f(seq)"])
def test_any_other_name_is_only_a_name(name):
    assert promised(name) == Symbol(name)


@pytest.mark.parametrize("name", ["past + seq", "seq", "None"])
def test_a_name_promises_nothing_that_no_op_needs(name):
    proto = model(PAIR.replace("named", f'"{name}"'))
    inputs = {"a": np.ones((2, 3), np.float32), "b": np.ones(7, np.float32)}
    assert_matches_onnx_runtime(read(proto, {}), proto, inputs)


@pytest.mark.parametrize("names", [("n", "m"), ("None", "None"), ("?", "?")])
def test_a_dynamic_size_of_one_broadcasts(names):
    proto = model("(float[{},3] a, float[{},3] b) => (float[] y) {{ [sum] y = Add(a, b) }}".format(*names))
    program = farm.compile(proto, verify=True)

    def inputs(*rows):
        return {name: np.arange(n * 3, dtype="f4").reshape(n, 3) for name, n in zip("ab", rows, strict=True)}

    for rows in ((4, 4), (1, 4), (4, 1), (0, 1), (1, 0), (1, 1)):
        np.testing.assert_array_equal(
            program.run(inputs(*rows))["y"], sum(inputs(*rows).values()), strict=True
        )
    with pytest.raises(FarmError, match=r'"sum".* float32\[2, 3\] and float32\[4, 3\]'):
        program.run(inputs(2, 4))


def test_the_user_outranks_a_formula():
    assert last_dim(PAIR, "past + seq", {"b.0": 4}) == 4


def test_the_ops_outrank_a_formula():
    proto = model(JOINED.replace("named", '"past + 1"'))
    inputs = {name: np.ones(size, np.float32) for name, size in (("a", 2), ("new", 3), ("b", 5))}
    assert_matches_onnx_runtime(read(proto, {}), proto, inputs)


def test_a_formula_settles_what_the_ops_cannot():
    text = """(float[past,seq] a, float[named] b) => (float[] y) <int64[1] zero = {0}, int64[1] all = {-1}>
        { n = Size(a) end = Unsqueeze(n, zero) cut = Slice(b, zero, end)
          f = Reshape(a, all) y = Add(cut, f) }"""
    assert last_dim(text, "past*seq") == PAST * SEQ


def sized_by(steps):
    """A model whose output is as long as `size`, which `steps` compute from `n`, or `f` as a float."""
    return model(f"""(float[h] x) => (float[] y) <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}},
        int64 five = {{5}}, float half = {{0.5}}, float three = {{3}}, float tenth = {{0.1}}>
        {{ n = Size(x) f = Cast<to=1>(n) {steps} i = Range(zero, size, one) y = Cast<to=1>(i) }}""")


@pytest.mark.parametrize(
    "steps",
    [
        "q = Div(f, three) r = Ceil(q) size = Cast<to=7>(r)",
        "q = Mul(f, half) r = Floor(q) size = Cast<to=7>(r)",
        "d = Sub(f, three) q = Div(d, three) r = Add(q, three) size = Cast<to=7>(r)",
        "d = Sub(three, f) q = Div(d, three) t = Cast<to=7>(q) size = Add(t, n)",
        "q = Mul(f, half) m = Min(q, three) r = Ceil(m) size = Cast<to=7>(r)",
        "p = Add(f, three) q = Div(f, p) r = Ceil(q) size = Cast<to=7>(r)",
        "r = Range(half, f, three) size = Size(r)",
        "d = Neg(n) size = Mod(d, five)",
        "size = Pow(n, two)",
        "size = Clip(n, two, five)",
    ],
)
def test_computed_sizes_are_right(steps):
    proto = sized_by(steps)
    source = read(proto, {})
    assert bool(source.graph.effects) == bool(re.search(r"\bf\b", steps))  # only a run can round a float
    for h in range(14):
        assert_matches_onnx_runtime(source, proto, random_inputs(proto, h=h))


@pytest.mark.parametrize("steps", ["q = Mul(f, tenth)", "t = Div(f, three) q = Mul(t, three)"])
def test_a_size_that_rounding_decides_is_not_guessed(steps):
    proto = sized_by(f"{steps} r = Ceil(q) size = Cast<to=7>(r)")
    source = read(proto, {})
    assert source.graph.effects  # a run works it out
    for h in range(0, 200, 10):
        assert_matches_onnx_runtime(source, proto, random_inputs(proto, h=h))


def test_a_table_sliced_at_a_sum_of_dimensions_is_checked_when_run():
    program = farm.compile(
        model("""(float[past] old, float[seq] new) => (float[] y) <float[6] table = {1, 2, 3, 4, 5, 6}>
        { start = Shape(old) n = Shape(new) end = Add(start, n) cut = Slice(table, start, end)
          y = Add(new, cut) }""")
    )

    def run(past, seq):
        return program.run({"old": np.zeros(past, np.float32), "new": np.ones(seq, np.float32)})["y"]

    for past, seq in [(0, 6), (2, 3), (5, 1), (6, 0)]:
        np.testing.assert_array_equal(run(past, seq), np.arange(past, past + seq) + 2)
    with pytest.raises(FarmError, match="do not broadcast, 3 and 2"):
        run(4, 3)


def test_formulas_that_differ_only_on_tiny_inputs_are_checked_when_run():
    # ONNX's division rounds towards zero, so these sizes are those of the slices only from 1 on.
    proto = model("""(float[h,w] x) => (float[] y) <int64[2] zeros = {0, 0}, int64[2] axes = {0, 1},
        int64[2] ones = {1, 1}, int64[2] fours = {4, 4}> { s = Shape(x) cut = Slice(x, zeros, s, axes, fours)
        d = Sub(s, ones) q = Div(d, fours) sizes = Add(q, ones) n = ReduceProd(sizes)
        y = Reshape(cut, n) }""")
    source = read(proto, {})
    for h, w in [(1, 1), (4, 5), (13, 8)]:
        assert_matches_onnx_runtime(source, proto, random_inputs(proto, h=h, w=w))
    with pytest.raises(FarmError, match="cannot reshape"):
        farm.compile(proto).run(random_inputs(proto, h=0, w=5))


BRANCHES = (
    "y = If(c) <then_branch = t () => (float[] p) {{ {} }}, else_branch = e () => (float[] q) {{ {} }}>"
)
SQUARE = "s = Shape(a) u = Concat<axis=0>(s, s) o = Expand(a, u) r = CumSum(o, i0)"


@pytest.mark.parametrize(
    ("names", "sizes", "taken", "untaken"),
    [
        ("nn", (2, 3), "q = Concat<axis=0>(a, b)", "p = Add(a, b)"),
        ("nm", (1, 3), "s = Add(a, b) q = Neg(s)", "s = Add(a, b) d = MatMul(s, a) p = Mul(s, d)"),
        ("nm", (1_000_000, 1), "q = Neg(b)", f"{SQUARE} w = MatMul(r, r) p = Gather(w, i0)"),
        ("nm", (2, 3), "q = Neg(b)", "n = Size(a) s = Div(n, i0) r = Range(i0, s, n) p = Cast<to=1>(r)"),
    ],
)
def test_an_untaken_branch_constrains_nothing_and_takes_no_memory(names, sizes, taken, untaken):
    head = "(bool c, float[{}] a, float[{}] b) => (float[] y) <int64 i0 = {{0}}>".format(*names)
    inputs = {name: np.arange(size, dtype=np.float32) for name, size in zip("ab", sizes, strict=True)}
    expected = run_onnx_runtime(
        model(f"{head} {{ {taken} y = Identity(q) }}"), inputs | {"c": np.array(False)}
    )
    program = farm.compile(model(f"{head} {{ {BRANCHES.format(untaken, taken)} }}"))
    np.testing.assert_array_equal(
        program.run(inputs | {"c": np.array(False)})["y"], expected["y"], strict=True
    )


@pytest.mark.parametrize("first", ["p = MatMul(a, b)", "p = MatMul(b, a)"])
def test_a_size_that_both_branches_need_sizes_a_sessions_state(first):
    branches = BRANCHES.format(first, "m = MatMul(a, b) q = Neg(m)")
    head = "(bool c, float[n] a, float[k] b) => (float y, float[k] next) <float one = {1}>"
    proto = model(f"{head} {{ {branches} next = Add(b, one) }}")
    session = farm.compile(proto, state={"b": "next"}).session()
    steps = [session.run({"c": np.array(c), "a": np.float32([1, 2, 3])})["y"] for c in (True, True, False)]
    assert steps == [0, 6, -12]


@pytest.mark.parametrize(
    ("body", "numbers"),
    [
        ("b = Slice(v, zero, one) s = Concat<axis=0>(b, rest) y = Reshape(x, s)", [4, 9]),
        ("y, places = TopK(x, v)", [2]),
        ("y = Tile(x, v)", [1, 2]),
        ("y = Pad(x, v)", [1, 0, -1, 2]),
        ("y, z = Split<axis=1>(x, v)", [1, 3]),
        ("y = Slice(x, v, rest, one)", [1]),
        ("y = Trilu(x, v)", [1]),
        ("q = Cast<to=3>(x) s = Cast<to=1>(v) y = DequantizeLinear(q, s)", [3]),
        ("e = ConstantOfShape(v) s = Shape(e) t = Concat<axis=0>(s, rest) y = Reshape(x, t)", [0]),
    ],
)
def test_sizes_may_come_from_a_vector_of_dynamic_length(body, numbers):
    length = 1 if "ConstantOfShape" in body else "k"
    proto = model(f"""(float[n,4] x, int64[{length}] v) => (float[] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] rest = {{-1}}> {{ {body} }}""")
    inputs = {"x": np.arange(12, dtype=np.float32).reshape(3, 4), "v": np.array(numbers)}
    assert_matches_onnx_runtime(read(proto, {}), proto, inputs)


def test_a_range_of_floats_is_the_same_at_fixed_and_dynamic_sizes():
    proto = model("""(float[n] x) => (float[] y) <float start = {0.1}, float step = {0.7}>
        { n = Size(x) f = Cast<to=1>(n) y = Range(start, f, step) }""")
    fixed, dynamic = (
        farm.compile(proto, dims=x).run(random_inputs(proto, n=100))["y"] for x in ({"n": 100}, {})
    )
    np.testing.assert_array_equal(dynamic, fixed, strict=True)
    np.testing.assert_allclose(fixed, np.arange(0.1, 100, 0.7), 1e-6)
