"""The online softmax, against attention written out in float64."""

import itertools
import re

import numpy as np
import pytest

from farm import ops
from farm.compiler import build, llvm_ir
from farm.compiler.codegen.llvm import emit_assembly
from farm.ir import DType, Graph, Symbol, TensorType, document, parameter
from farm.runtime.call import call_kernel
from farm.runtime.targets import TARGETS, target_named
from farm.workers.generate import generate
from farm.workers.verify.verifier import verify

HOST = target_named("host")
F32, I64 = DType.FLOAT32, DType.INT64


def written_out(op, q, k, v, bias, first, stop, sink):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1).astype(np.float64) for x in (k, v))
    result = np.zeros((*q.shape[:3], v.shape[3]))
    shape = (*q.shape[:3], k.shape[2])
    bias = np.broadcast_to(bias, shape)
    first, stop, sink = (np.broadcast_to(x, (*shape[:3], 1)) for x in (first, stop, sink))
    for b, h, i in np.ndindex(*shape[:3]):
        seen = slice(max(first[b, h, i, 0], 0), max(stop[b, h, i, 0], 0))
        scores = k[b, h, seen] @ q[b, h, i] * op.scale
        scores = (op.softcap * np.tanh(scores / op.softcap) if op.softcap else scores) + bias[b, h, i, seen]
        weights = np.exp(scores)
        if total := weights.sum() + np.exp(sink[b, h, i, 0]):
            result[b, h, i] = weights @ v[b, h, seen] / total
    return result


def case(seed, dynamic):
    """A graph with one attention, and a function that draws its operands at some lengths."""
    rng = np.random.default_rng(seed)
    shared, group, depth = (int(rng.choice(x)) for x in ((1, 2), (1, 3), (4, 19, 64)))
    heads, width = shared * group, int(rng.choice((depth, 7)))
    stored = rng.choice([F32, F32, DType.FLOAT16], 1)[0]
    op = ops.Attention(0.2, float(rng.choice((0, 0, 1.5))), zeroes_nans=True)
    has_bias, has_range, has_sink = rng.integers(0, 3), rng.integers(0, 2), rng.integers(0, 2)

    def types(s, t):
        bias = ((), (2, 1, 1, t), (1, heads, s, t))[has_bias]
        ends = [(I64, (2, 1, s, 1))] * 2 * has_range
        caches = [(DType(stored), (2, shared, t, n)) for n in (depth, width)]
        found = [(F32, (2, heads, s, depth)), *caches, (F32, bias), *ends, *[(F32, (heads, 1, 1))] * has_sink]
        return [TensorType(*x) for x in found]

    def graph(s, t):
        q, k, v, bias, *rest = inputs = tuple(map(parameter, types(s, t)))
        k, v = (ops.repeat_heads(ops.cast(x, F32), heads) for x in (k, v))
        first, stop = rest[:2] if has_range else (None, None)
        y = ops.attend(op, q, k, v, bias=bias, first=first, stop=stop, sink=rest[-1] if has_sink else None)
        return Graph(inputs, (ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (2, s, heads * width)),))

    def draw(s, t):
        arrays = [
            np.asarray(
                rng.normal(0, 1, x.shape) if x.dtype.is_float else rng.integers(-2, t + 3, x.shape),
                x.dtype.numpy,
            )
            for x in types(s, t)
        ]
        ends = arrays[4:6] if has_range else (0, t)
        y = written_out(op, *arrays[:4], *ends, arrays[-1] if has_sink else -np.inf)
        return arrays, y.transpose(0, 2, 1, 3).reshape(2, s, heads * width)

    lengths = [(1, 1), (1, 700), (3, 97), (9, 0), (9, 20), (33, 200), (70, 96), (0, 5)]
    if dynamic:
        return graph(Symbol("s"), Symbol("t")), lengths, draw
    fixed = lengths[seed % 7]
    return graph(*fixed), [fixed], draw


@pytest.mark.parametrize(
    ("seed", "dynamic"), [*itertools.product(range(21), [False]), *itertools.product(range(8), [True])]
)
def test_it_equals_the_formula(seed, dynamic):
    graph, lengths, draw = case(seed, dynamic)
    kernel, binding = generate(document.encode(graph))
    artifact = build(kernel, HOST)
    for s, t in lengths:
        arrays, expected = draw(s, t)
        result = np.full(expected.shape, np.nan, np.float32)
        dims = [{"s": s, "t": t}[graph.symbols[n].name] for n in binding.symbols]
        call_kernel(artifact, HOST, [arrays[n] for n in binding.inputs], [result], dims)
        np.testing.assert_allclose(result, expected, rtol=0, atol=5e-6)
    if not dynamic or seed < 2:
        assert verify(kernel, artifact, HOST) is None


@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize(
    ("name", "product", "stack"), [("x86-64-v4", r"vfmadd\w+ps.*zmm", "%rsp"), ("aarch64", "fmla", r"\[sp")]
)
def test_other_cpus_keep_the_sums_of_both_products_in_registers(name, product, stack, queries):
    inputs = tuple(parameter(TensorType(F32, (2, n, 64))) for n in (queries, Symbol("t"), Symbol("t")))
    kernel, _ = generate(document.encode(Graph(inputs, (ops.attend(ops.Attention(0.2), *inputs),))))
    assembly = emit_assembly(llvm_ir(kernel, TARGETS[name]), TARGETS[name])
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:b\.|cbn?z|j).*\1$", assembly, re.M)
    products = [body for _, body in loops if re.search(product, body) and not re.search("max|min", body)]
    assert len(products) >= 2
    assert not any(re.search(stack, body) for body in products)
