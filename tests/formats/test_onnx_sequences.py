"""Sequences, optionals and ranks that vary, compiled and verified, against ONNX Runtime."""

import numpy as np
import pytest

import farm
from farm import ops
from farm.errors import FarmError
from farm.formats import read
from tests.formats.evaluation import model, run_onnx_runtime

CONSTANTS = "<int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64[1] one = {1}, bool yes = {1}>"
BODY = "body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t)"
MODELS = {
    "unbind, and stack on another axis": """
        s = SplitToSequence<keepdims=0>(x) y = ConcatFromSequence<axis=1, new_axis=1>(s)""",
    "ragged pieces": "s = SplitToSequence<axis=1>(x, i2) y = ConcatFromSequence<axis=1>(s)",
    "a position from data": "s = SplitToSequence(x, i2) p = Neg(k) y = SequenceAt(s, p)",
    "lengths from data": """
        n = Shape<end=1>(x) v = ConstantOfShape<value=int64[1] {1}>(n) s = SplitToSequence(x, v)
        e = SequenceErase(s, k) t = SequenceInsert(e, x, i0) y = ConcatFromSequence<axis=0>(t)""",
    "appending in a loop, now and then": f"""
        e = SequenceConstruct(x)
        r = Loop(k, yes, e) <{BODY} {{
            d = Identity(c) odd = Cast<to=9>(i) row = Gather(x, i) rows = Unsqueeze(row, zero)
            t = If(odd) <then_branch = t () => (seq(float[]) a) {{ a = SequenceInsert(s, rows) }},
                         else_branch = e () => (seq(float[]) a) {{ a = Identity(s) }}>
        }}>
        y = ConcatFromSequence<axis=0>(r)""",
    "a loop that reads what it appended": f"""
        e = SequenceConstruct(x)
        r = Loop(k, yes, e) <{BODY} {{
            d = Identity(c) last = SequenceAt(s, i) more = Concat<axis=1>(last, x) t = SequenceInsert(s, more)
        }}>
        y = ConcatFromSequence<axis=1>(r)""",
    "scalars, from a loop within a loop": f"""
        e = SequenceEmpty()
        r = Loop(k, yes, e) <{BODY} {{
            d = Identity(c)
            t = Loop(k, yes, s) <body = b (int64 j, bool f, seq(float[]) u) => (bool g, seq(float[]) v) {{
                g = Identity(f) p = Sub(i, j) q = Cast<to=1>(p) v = SequenceInsert(u, q)
            }}>
        }}>
        y = ConcatFromSequence<axis=0, new_axis=1>(r)""",
    "a map": """
        s = SplitToSequence(x, i2)
        t = SequenceMap(s, x) <body = b (float[] a, float[] w) => (float[] r) { r = Gemm<transB=1>(a, w) }>
        y = ConcatFromSequence<axis=0>(t)""",
    "an optional from a branch": """
        p = Greater(k, i1)
        o = If(p) <then_branch = t () => (optional(float[]) a) { a = Optional(x) },
                   else_branch = e () => (optional(float[]) a) { a = Optional<type=float[]>() }>
        has = OptionalHasElement(o)
        y = If(has) <then_branch = t () => (float[] a) { a = OptionalGetElement(o) },
                     else_branch = e () => (float[] a) { a = Neg(x) }>""",
    "an optional that a loop fills": """
        none = Optional<type=float[]>()
        o = Loop(k, yes, none) <body = b (int64 i, bool c, optional(float[]) s)
                => (bool d, optional(float[]) t) {
            d = Identity(c) has = OptionalHasElement(s)
            v = If(has) <then_branch = t () => (float[] a) { g = OptionalGetElement(s) a = Add(g, x) },
                         else_branch = e () => (float[] a) { a = Neg(x) }>
            t = Optional(v)
        }>
        y = OptionalGetElement(o)""",
    "items of several ranks": """
        v = Gather(x, i0) u = Unsqueeze(x, one) s = SequenceConstruct(x, u, v, x)
        a = SequenceAt(s, k) y = Neg(a)""",
    "branches whose lists differ in rank": """
        p = Greater(k, i1)
        s = If(p) <then_branch = t () => (seq(float[]) a) { a = SequenceConstruct(x, x) },
                   else_branch = e () => (seq(float[]) a) { a = SplitToSequence<keepdims=0>(x) }>
        y = ConcatFromSequence<axis=-1>(s)""",
    "a rank that varies": "a = Slice(x, zero, ks) b = Squeeze(a) y = Softmax(b)",
}


def parsed(body):
    start = "zero = Sub(one, one) ks = Unsqueeze(k, zero)"
    return model(f"(float[n,m] x, int64 k) => (float[] y) {CONSTANTS} {{ {start} {body} }}", 18)


def inputs(n, m, k):
    return {"x": np.arange(n * m, dtype=np.float32).reshape(n, m) / 4, "k": np.array(k)}


@pytest.mark.parametrize("name", MODELS)
def test_models_match_onnx_runtime(name):
    proto, sizes = parsed(MODELS[name]), [(5, 3, 2), (2, 4, 1), (7, 1, 3)]
    programs = [farm.compile(proto, dims=dims, verify=True) for dims in (None, {"n": 5, "m": 3})]
    for program, tried in zip(programs, (sizes, sizes[:1]), strict=True):
        for given in (inputs(*x) for x in tried):
            expected = run_onnx_runtime(proto, given)["y"]
            np.testing.assert_allclose(program.run(given)["y"], expected, rtol=1e-5, strict=True)


def test_a_list_that_is_only_appended_to_is_not_carried():
    def carried(name):
        [loop] = [x for x in read(parsed(MODELS[name]), {}).graph.nodes if isinstance(x.op, ops.Loop)][:1]
        return [x for x in loop.inputs[: loop.op.carried] if x.rank]

    assert not carried("appending in a loop, now and then")
    assert carried("a loop that reads what it appended")


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("a position from data", (3, 2, 5), "out of range"),
        ("lengths from data", (3, 2, 3), "outside a sequence of 3 tensors"),
        ("scalars, from a loop within a loop", (1, 1, 0), "the sequence is empty"),
        ("an optional that a loop fills", (1, 1, 0), "the optional has no value"),
    ],
)
def test_a_run_refuses_what_is_not_there(name, sizes, message):
    with pytest.raises(FarmError, match=message):
        farm.compile(parsed(MODELS[name])).run(inputs(*sizes))


def test_a_run_refuses_to_stack_tensors_of_different_shapes():
    program = farm.compile(parsed("s = SplitToSequence(x, i2) y = ConcatFromSequence<axis=0, new_axis=1>(s)"))
    assert program.run(inputs(4, 3, 0))["y"].shape == (2, 2, 3)
    with pytest.raises(FarmError, match="1 of the tensors differ from the first on axis 0"):
        program.run(inputs(5, 3, 0))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = SequenceConstruct(x) y = Neg(s)", "it needs a tensor, and is given a sequence"),
        ("y = SequenceConstruct(x)", "it needs a tensor, and is given a sequence"),
        (
            "s = SequenceConstruct(x) "
            "y = SequenceMap(s) <body = b (float[] a) => (float[] r) { r = Squeeze(a) }>",
            "varies from run to run",
        ),
        ("y = SequenceAt(x, k)", "it needs a sequence"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, i1)", "outside a sequence of 1 tensors"),
    ],
)
def test_bad_uses_are_refused(body, message):
    with pytest.raises(FarmError, match=message):
        read(parsed(body), {})
