"""The pure parts of an explanation: differences, formulas and folding."""

import random
from collections import defaultdict
from itertools import pairwise

import pytest

from farm import ops
from farm.cli.explain.folding import fold
from farm.cli.explain.picture import MAX_ROWS, draw
from farm.client.inputs import Variant
from farm.errors import FarmError
from farm.explain.differences import differences
from farm.explain.formula import formula
from farm.ir import DType, Graph, Symbol, TensorType, document, parameter
from farm.models.cache.summaries import summarise
from farm.protocol.explanations import Explanation, Finding, Scope
from farm.workers.generate import generate


def kernel(function, *shapes, dtype=DType.FLOAT32):
    inputs = tuple(parameter(TensorType(dtype, shape)) for shape in shapes)
    results = function(*inputs)
    graph = Graph(inputs, results if isinstance(results, tuple) else (results,))
    return document.decode(generate(document.encode(graph))[0])[0]


def named(here, there):
    return [(x.aspect, x.here, x.there) for x in differences(here, there)]


def test_the_order_of_outputs_does_not_hide_a_cause():
    def several(x):
        return x * 2, ops.Exp(x), x + 3, ops.Tanh(x)

    for size in range(3, 20):
        assert named(kernel(several, (size,)), kernel(several, (2,))) == [("dimension", str(size), "2")]


def test_a_range_is_named_as_it_is_widened():
    here, there = (kernel(ops.Exp, (size,)) for size in (Symbol("n", 1, 500), 7))
    assert named(here, there) == [("dimension", "1:512", "7")]


def test_any_two_real_kernels_can_be_compared(corpus):
    families = defaultdict(set)
    for source, _ in corpus[::25]:
        if not (variant := Variant.read(source, {})).error:
            data, _ = generate(variant.document)
            families[summarise(data).family].add(data)
    pairs = [pair for family in families.values() for pair in pairwise(sorted(family))]
    assert len(pairs) > 5
    for pair in pairs:
        found = differences(*(document.decode(data)[0] for data in pair))
        assert found is None or all(x.here != x.there for x in found)


def test_an_attribute_and_a_rewiring_are_named():
    rows, columns = (kernel(ops.ReduceSum((axis,), False), (4, 4)) for axis in (0, 1))
    assert named(rows, columns) == [("attribute", "[0]", "[1]")]
    square, product = kernel(lambda x: x * x, (4,)), kernel(lambda x, y: x * y, (4,), (4,))
    assert [aspect for aspect, *_ in named(square, product)] == ["structure"]
    assert differences(square, rows) is None


def test_another_op_is_shown_in_its_formula():
    here, there = (kernel(lambda x, op=op: op(x * 2), (4,)) for op in (ops.Exp, ops.Tanh))
    assert named(here, there) == [
        ("structure", *(f"y0: float32[4] = {op}(x0 * 2.0)" for op in ("Exp", "Tanh")))
    ]
    assert differences(kernel(ops.Exp, (4,)), kernel(ops.Tanh, (4,))) is None


def test_a_constant_is_not_lost_in_an_integer_dtype():
    here, there = kernel(lambda x: x + 2, (4,), dtype=DType.INT32), kernel(lambda x: x + 2.5, (4,))
    assert named(here, there) == [("dtype", "int32", "float32"), ("constant", "2", "2.5")]


@pytest.mark.parametrize("seed", range(20))
def test_a_formula_is_the_arithmetic_that_it_reads_as(seed):
    rng = random.Random(seed)
    pool = [(parameter(TensorType(DType.FLOAT64, ())), rng.uniform(1, 2)) for _ in range(3)]
    for _ in range(12):
        (a, m), (b, n) = rng.sample(pool, 2)
        pool.append(
            rng.choice([(a + b, m + n), (a - b, m - n), (a * b, m * n), (a / b, m / (n or 1))][: 3 + bool(n)])
        )
    values = {f"x{n}": value for n, (_, value) in enumerate(pool[:3])}
    for line in formula(Graph(tuple(x for x, _ in pool[:3]), (pool[-1][0],)))[3:]:
        name, expression = line.split(" = ")
        values[name.partition(":")[0]] = eval(expression, {}, values)
    assert values["y0"] == pool[-1][1]


@pytest.mark.parametrize("seed", range(20))
def test_folding_loses_nothing(seed):
    rng = random.Random(seed)
    items = [x for _ in range(4) for x in rng.choices("abc", k=rng.randint(1, 5)) * rng.randint(1, 4)]
    runs = list(fold(items))
    assert [x for run in runs for x in items[run.start : run.start + run.period] * run.times] == items


def test_a_picture_has_a_limit():
    count = MAX_ROWS + 1
    scopes = [Scope([], [], [], "", False, [], [], n) for n in range(count)]
    with pytest.raises(FarmError, match="the limit is 1,000"):
        draw(Explanation(scopes, [Finding("", "", "absent")] * count, ""), "")
