"""The ways in which exporters write attention out all reach the one op, whose memory is linear."""

import numpy as np
import pytest

import farm
from farm import ops
from farm.compiler import build
from farm.formats import Options, read
from farm.ir import document
from farm.ir.dim_text import parse_dim
from farm.ops.simplify import simplify
from farm.planner.rewrites import rewrite
from farm.runtime.bytecode import Register
from farm.runtime.cuda.abi import Header
from tests.formats.evaluation import model, random_inputs, run_onnx_runtime
from tests.gpu.graphs import GPUS
from tests.planner.graphs import planned
from tests.planner.interpreter import interpret, linked

CONSTANTS = """float root = {0.6}, float three = {3.0}, float zero = {0.0}, float one = {1.0},
    float lowest = {-3.4028235e38}, int64 i0 = {0}, int64 i1 = {1}, int64[1] a0 = {0}, int64[1] a1 = {1},
    int64[1] a2 = {2}, int64[2] a12 = {1, 2}, int64[5] twice = {1, 1, 2, 1, 1}, int64[1] two = {2},
    int64[4] four = {0, 4, -1, 8}, int64[1] all = {-1}, int64[1] eight = {8},
    float[1] roots = {0.6}, float[1] zeros = {0.0}, float[1] lows = {-3.4028235e38}"""
PRELUDE = """kt = Transpose<perm = [0, 1, 3, 2]>(k)
    sizes = Shape(q) length = Gather(sizes, a2) count = Squeeze(length) batch = Gather(sizes, a0)
    places = Range(i0, count, i1) rows = Unsqueeze(places, a1) causal = LessOrEqual(places, rows)
    flags = Greater(mask, i0) valid = Unsqueeze(flags, a12) seen = And(causal, valid)
    infinity = Log(zero) hard = Where(seen, zero, infinity) soft = Where(seen, zero, lowest)"""
MIX = "p = Softmax(z) y = MatMul(p, v)"
FOLDED = """flat = Concat<axis = 0>(all, length, eight) square = Concat<axis = 0>(all, length, length)
    split = Concat<axis = 0>(batch, two, length, length)
    qs = Mul(q, root) q3 = Reshape(qs, flat) k3 = Reshape(k, flat) v3 = Reshape(v, flat)
    k3t = Transpose<perm = [0, 2, 1]>(k3) x = MatMul(q3, k3t) x4 = Reshape(x, split) z4 = Add(x4, soft)"""
FORMS = {
    "sdpa": """qs = Mul(q, root) ks = Mul(kt, root) x = MatMul(qs, ks) z = Add(x, hard) p = Softmax(z)
        bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, v)""",
    "torchscript": """qs = Mul(q, roots) ks = Mul(kt, roots) x = MatMul(qs, ks)
        bias = Where(seen, zeros, lows) z = Add(x, bias) p = Softmax(z)
        bad = IsNaN(p) w = Where(bad, zeros, p) y = MatMul(w, v)""",
    "added": f"x = MatMul(q, kt) d = Div(x, three) z = Add(d, soft) {MIX}",
    "infinite": f"x = MatMul(q, kt) z = Add(hard, x) {MIX}",
    "selected": f"x = MatMul(q, kt) d = Mul(x, root) z = Where(seen, d, lowest) {MIX}",
    "filled": f"x = MatMul(q, kt) hidden = Not(seen) z = Where(hidden, lowest, x) {MIX}",
    "gpt2": f"""x = MatMul(q, kt) d = Div(x, three) c = Where(causal, d, lowest) kept = Cast<to = 1>(valid)
        gone = Sub(one, kept) padding = Mul(gone, lowest) z = Add(c, padding) {MIX}""",
    "softcap": f"""x = MatMul(q, kt) d = Mul(x, root) e = Div(d, three) t = Tanh(e) c = Mul(t, three)
        z = Add(c, soft) {MIX}""",
    "repeated": """q4 = Concat<axis = 1>(q, v) k5 = Unsqueeze(k, a2) v5 = Unsqueeze(v, a2)
        kr = Expand(k5, twice) vr = Expand(v5, twice) k4 = Reshape(kr, four) v4 = Reshape(vr, four)
        k4t = Transpose<perm = [0, 1, 3, 2]>(k4) x = MatMul(q4, k4t) z = Add(x, soft) p = Softmax(z)
        y = MatMul(p, v4)""",
    "folded": f"{FOLDED} z = Reshape(z4, square) p = Softmax(z) y = MatMul(p, v3)",
    "folded after the softmax": f"{FOLDED} p4 = Softmax(z4) p = Reshape(p4, square) y = MatMul(p, v3)",
    "two layers": f"""x0 = MatMul(q, kt) z0 = Add(x0, soft) p0 = Softmax(z0) y0 = MatMul(p0, v)
        wide = Transpose<perm = [0, 1, 3, 2]>(y0) x = MatMul(q, wide) z = Add(x, soft) {MIX}""",
    "folded before the softmax": f"{FOLDED} p = Softmax(z4) y = MatMul(p, v)",
}


def written(form):
    inputs = ", ".join(f"float[b, 2, s, 8] {name}" for name in "qkv")
    return model(f"({inputs}, int64[b, s] mask) => (float y) <{CONSTANTS}> {{ {PRELUDE} {FORMS[form]} }}")


def feed_of(proto, length):
    """One sequence is padded on the left, so that its first queries see no key."""
    mask = np.arange(length) >= np.array([[0], [3]])
    return random_inputs(proto, b=2, s=length) | {"mask": mask.astype(np.int64)}


def ops_of(proto, **options):
    return [x.op for x in rewrite(simplify(read(proto, {}, Options(**options)).graph))[0].nodes]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_plan_equals_onnx_runtime_even_on_fully_masked_rows(form, exact):
    proto = written(form)
    source, feed = read(proto, {}, Options(exact)), feed_of(proto, 12)
    weights = [source.weight(n) for n in range(len(source.graph.weights))]
    dims = [{"b": 2, "s": 12}[x.name] for x in source.graph.symbols]
    [result] = interpret(*linked(*planned(source.graph)), list(feed.values()), weights, dims)
    np.testing.assert_allclose(result, run_onnx_runtime(proto, feed)["y"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("form", ["sdpa", "folded after the softmax"])
def test_the_kernels_equal_onnx_runtime_in_linear_scratch(form):
    proto = written(form)
    program = farm.compile(proto)
    for length in (1, 5, 150):
        feed = feed_of(proto, length)
        np.testing.assert_allclose(program.run(feed)["y"], run_onnx_runtime(proto, feed)["y"], 0, 2e-5)

    def scratch(length):
        program.run(feed_of(proto, length))
        return program._idle[0][0].registers[Register.SCRATCH_SIZE]

    assert 4.5 * scratch(400) >= scratch(1600)


@pytest.mark.parametrize("form", FORMS)
def test_it_is_one_op_and_no_mask_is_stored(form):
    proto = written(form)
    found = [op for op in ops_of(proto) if isinstance(op, ops.Contraction | ops.Softmax)]
    assert [type(op) for op in found] == [ops.Attention] * FORMS[form].count("Softmax")
    graph = read(proto, {}).graph
    plan, _ = planned(graph)

    def arena(length):
        sizes = {f"s{n}": {"b": 2, "s": length}[x.name] for n, x in enumerate(graph.symbols)}
        return sum(parse_dim(size, sizes) for size in plan.main.arena)

    assert arena(8000) <= 4 * arena(2000)


@pytest.mark.parametrize("form", ["gpt2", "two layers", "folded before the softmax"])
def test_scratch_is_linear_on_a_gpu(form):
    plan, kernels = linked(*planned(read(written(form), {"b": 2}).graph))

    def scratch(launch, length):
        kernel = kernels[launch.kernel]
        values = (parse_dim(dim, {"s0": length}) for dim in launch.dims)
        sizes = {x.name: n for x, n in zip(document.decode(kernel)[1], values, strict=True)}
        return parse_dim(headers[launch.kernel].scratch, sizes)

    headers = {x.kernel: Header.of(build(kernels[x.kernel], GPUS[0])) for x in plan.main.launches}
    for launch in plan.main.launches:
        assert scratch(launch, 8000) <= 4.5 * scratch(launch, 2000)


def test_exact_keeps_a_division_and_a_selection_as_they_are():
    assert ops.Div in ops_of(written("added"), exact=True)
    for form in ("added", "selected"):
        assert not any(isinstance(op, ops.Attention) for op in ops_of(written(form), exact=True))
    assert any(isinstance(op, ops.Attention) for op in ops_of(written("sdpa"), exact=True))
