"""Control flow and sizes that depend on data: compiled and by the reference, against ONNX Runtime."""

import signal
import tracemalloc

import numpy as np
import onnxruntime
import pytest

import farm
from farm import ops
from farm.compiler.cpu.runner import build_runner
from farm.errors import FarmError
from farm.formats import read
from farm.ir import Graph, document, parameter
from farm.planner.planning import plan_graph
from farm.runtime.plan import Space
from farm.runtime.targets import runnable_targets
from tests.formats.evaluation import model, run
from tests.test_random_graphs import run as run_natively

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2},
    float f0 = {0}, float f9 = {9}, bool yes = {1}, float[3,3] w = {0.5, 0, -1, 0, 1, 0.25, 1, 0, 0}>"""
BODY = "body = b (int64 i, bool c, float[?,?] s) =>"
MODELS = {
    "branches of different shapes": """(float[n,3] x, int64 k) => (float[?,?] y, float[?,?] z) {
        p = Greater(k, i1)
        y, z = If(p) <
            then_branch = t () => (float[?,?] a, float[?,?] b) { a = Concat<axis=0>(x, w) b = MatMul(x, w) },
            else_branch = e () => (float[?,?] a, float[?,?] b) { a = Identity(w) b = Neg(x) }>
    }""",
    "a branch that would fail is not run": """(float[n,3] x, int64 k) => (float[3] y) {
        p = Less(k, i2)
        y = If(p) <then_branch = t () => (float[3] a) { a = Gather(w, k) },
                   else_branch = e () => (float[3] a) { a = ReduceSum<keepdims=0>(x, zero) }>
    }""",
    "a branch within a loop": f"""(float[n,3] x, int64 k) => (float[?,?] y) {{
        y = Loop(k, yes, x) <{BODY} (bool d, float[?,?] t) {{
            m = Mod(i, i2) even = Equal(m, i0)
            t = If(even) <then_branch = t () => (float[?,?] a) {{ a = MatMul(s, w) }},
                          else_branch = e () => (float[?,?] a) {{ a = Sub(s, x) }}>
            top = ReduceSum<keepdims=0>(t) d = Less(top, f9)
        }}>
    }}""",
    "a state that grows": f"""(float[n,3] x, int64 k) => (float[?,?] y, float[?,3] z) {{
        y, z = Loop(k, , x) <{BODY} (bool d, float[?,?] t, float[3] r) {{
            d = Identity(c) t = Concat<axis=0>(s, w) r = ReduceSum<keepdims=0>(t, zero)
        }}>
    }}""",
    "a loop within a loop": f"""(float[n,3] x, int64 k) => (float[?,?] y) {{
        y = Loop(k, yes, x) <{BODY} (bool d, float[?,?] t) {{
            d = Identity(c)
            t = Loop(i, c, s) <body = b (int64 j, bool e, float[?,?] u) => (bool f, float[?,?] v) {{
                f = Identity(e) v = Add(u, x)
            }}>
        }}>
    }}""",
    "a scan": """(float[n,3] x, int64 k) => (float[3] y, float[3,?] z) {
        first = Gather(w, i0) v = Concat<axis=0>(x, w)
        y, z = Scan(first, v) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[3] s, float[3] a) => (float[3] t, float[3] r) { t = Add(s, a) r = Mul(t, a) }>
    }""",
    "masks": """(float[n,3] x, int64 k) => (int64[2,?] y, float[?] z) {
        p = Greater(x, f0) y = NonZero(p) all = Neg(one) f = Reshape(p, all)
        a = Compress(x, f) e = Neg(x) b = Compress(e, f) z = Mul(a, b)
    }""",
    "computed sizes": """(float[n,3] x, int64 k) => (int64[?] r, float[?,?] a, float[?,?] b, float[?,?] c) {
        back = Neg(i2) r = Range(k, back, back)
        v = Unsqueeze(k, zero) last = Neg(one) a = Slice(w, v, last, one)
        s = Concat<axis=0>(v, one) f = ConstantOfShape(s) g = Gather(w, zero) e = Expand(g, s) b = Add(f, e)
        m = Min(v, one) t = Concat<axis=0>(m, last) c = Reshape(w, t)
    }""",
}


def parsed(text):
    head, body = text.split("{", 1)
    return model(f"{head} {CONSTANTS} {{ {body}")


@pytest.mark.parametrize("name", MODELS)
def test_models_match_onnx_runtime(name, tmp_path):
    proto = parsed(MODELS[name])
    farm.compile(proto).save(tmp_path / "model.farm")
    program, source = farm.load(tmp_path / "model.farm"), read(proto, {})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    for n, k in ((2, 1), (5, 0), (0, 2), (40, 9), (1, 3)):
        inputs = {"x": np.random.default_rng(n).normal(size=(n, 3)).astype(np.float32), "k": np.array(k)}
        for results in (program.run(inputs), run(source, inputs)):
            for result, expected in zip(results.values(), session.run(None, inputs), strict=True):
                np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_a_body_reads_matrices_that_were_packed_beforehand():
    graph = read(parsed(MODELS["a branch within a loop"]), {}).graph
    plan, _ = plan_graph(graph, graph.symbols, one_scope=False)
    assert [weight.origin.space for weight in plan.weights] == [Space.OUTPUT]


@pytest.mark.parametrize(
    ("shape", "problem"),
    [([4, 2], r"float32\[6\] and float32\[4, 2\]"), ([-2, 3], "is -2"), ([2**40] * 2, "large")],
)
def test_sizes_that_do_not_fit_are_refused_when_run(shape, problem):
    program = farm.compile(model("(float[6] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }"))
    x = np.arange(6, dtype=np.float32)
    with pytest.raises(FarmError, match=problem):
        program.run({"x": x, "s": np.array(shape)})
    np.testing.assert_array_equal(program.run({"x": x, "s": np.array([-1, 2])})["y"], x.reshape(3, 2))


def test_an_index_into_an_empty_result_is_refused():
    text = "(float[n] x, bool[n] p, int64 i) => (float y, float[?] z) { z = Compress(x, p) y = Gather(z, i) }"
    program = farm.compile(model(text))
    with pytest.raises(FarmError, match="out of range"):
        program.run({"x": np.ones(3, np.float32), "p": np.zeros(3, bool), "i": np.array(0)})


COUNTER = """(int64 k, int64 x) => (int64 y) {
    y = Loop(k, , x) <body = b (int64 i, bool c, int64 s) => (bool d, int64 t) {
        d = Identity(c) t = Add(s, i)
    }>
}"""


def test_a_million_passes_take_constant_memory():
    program = farm.compile(model(COUNTER))
    program.run({"k": np.array(2), "x": np.array(0)})
    tracemalloc.start()
    result = program.run({"k": np.array(1_000_000), "x": np.array(0)})["y"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == sum(range(1_000_000))
    assert peak < 50_000


def test_an_endless_loop_can_be_interrupted():
    program = farm.compile(model(COUNTER))
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        program.run({"k": np.array(2**63 - 1), "x": np.array(0)})
    signal.signal(signal.SIGVTALRM, previous)
    assert program.run({"k": np.array(4), "x": np.array(1)})["y"] == 7


def test_a_switch_calls_the_body_that_its_index_numbers():
    index, x = parameter(ops.INDEX), parameter(ops.INDEX)
    switch = ops.Switch(tuple(Graph((x,), (x * factor,)) for factor in (2, 3, 5)), ((),))
    graph = Graph((index, x), tuple(ops.parts(switch(index, x))))
    machine = runnable_targets()[0], build_runner(runnable_targets()[0])
    for n, expected in ((0, 14), (1, 21), (2, 35), (3, 35), (-1, 35)):
        assert ops.evaluate(graph, [np.array(n), np.array(7)]) == [expected]
        assert run_natively(graph, [np.array(n), np.array(7)], machine, one_scope=False) == [expected]


def test_a_size_cannot_be_used_before_it_is_known():
    graph = read(parsed(MODELS["masks"]), {}).graph
    decoded, symbols = document.decode(document.encode(Graph(graph.inputs, graph.outputs, graph.weights)))
    with pytest.raises(FarmError, match="a run could not tell its value"):
        plan_graph(decoded, symbols, one_scope=False)


def test_bodies_cannot_nest_without_limit():
    index = parameter(ops.INDEX)
    graph = Graph((index,), (index,))
    for _ in range(document.MAX_NESTING + 1):
        graph = Graph((index,), tuple(ops.parts(ops.Switch((graph,), ((),))(index, index))))
    with pytest.raises(FarmError, match="nested more than"):
        document.decode(document.encode(graph))
