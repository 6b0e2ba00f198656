"""Any setting of the knobs gives right answers, and is stored as canonical text."""

import random

import pytest

from farm import ops
from farm.compiler import build
from farm.compiler.cpu import Lowered
from farm.compiler.cpu.knobs import Knobs, StaleSchedule, choices, decode_knobs, encode_knobs
from farm.ir import Graph, Symbol, document
from farm.runtime.targets import runnable_targets
from farm.workers.generate import generate
from farm.workers.verify.verifier import verify
from tests.compiler.kernels import tensor
from tests.random_graphs import random_graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def packed(x, columns):
    panels = tensor(-(-columns // ops.PANEL), x.shape[-1], ops.PANEL, dtype=x.dtype)
    return panels, ops.MatMul()(x, ops.Unpack(columns)(panels))


def dense(size):
    x = tensor(size(90), size(150))
    panels, y = packed(x, size(200))
    return Graph((x, panels), (ops.Tanh(y),))


def convolution(size):
    x = tensor(size(12) + 2, size(20) + 2, size(8))
    windows = ops.Windows(0, 3, 1, 1)(ops.Windows(1, 3, 1, 1)(x))
    rows = (x.shape[0] - 2) * (x.shape[1] - 2)
    panels, y = packed(ops.reshape(windows, (rows, 9 * x.shape[2])), 80)
    return Graph((x, panels), (y,))


def attention(size):
    length, depth = size(50), size(40)
    q, k, v = (tensor(8, length, depth) for _ in range(3))
    scores = ops.MatMul()(q, ops.Transpose((0, 2, 1))(k))
    return Graph((q, k, v), (ops.MatMul()(ops.Softmax((2,))(scores), v),))


def online_softmax(size):
    queries, keys, depth = size(40), size(300), size(40)
    q, k, v = tensor(1, 4, queries, depth), tensor(1, 2, keys, depth), tensor(1, 2, keys, depth)
    stop = ops.reshape(ops.Iota(queries)(), (queries, 1)) * 7 + 1
    y = ops.attend(ops.Attention(0.2), q, ops.repeat_heads(k, 4), ops.repeat_heads(v, 4), stop=stop)
    return Graph((q, k, v), (y,))


def sums(size):
    x = tensor(size(30), size(30), size(100))
    return Graph((x,), tuple(ops.ReduceSum((axis,), False)(x * x) for axis in range(3)))


def transpose(size):
    x = tensor(size(300), size(300))
    return Graph((x,), (ops.Transpose((1, 0))(x + x),))


def check_random_knobs(graph, rng):
    kernel, _ = generate(document.encode(graph))
    lowered = Lowered(kernel, target := rng.choice(runnable_targets()))
    knobs = [Knobs(**{name: rng.choice(x) for name, x in choices().items()}) for _ in lowered.stages]
    schedule = encode_knobs(knobs)
    assert verify(kernel, lowered.build(schedule), target) is None, (target.name, schedule)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("formula", [dense, convolution, attention, online_softmax, sums, transpose])
def test_random_knobs_are_right_on_layers_of_random_sizes(formula, seed):
    rng = random.Random(f"{formula.__name__} {seed}")
    names = iter("abc" * (seed % 2))

    def size(most):
        name = next(names, None)
        return Symbol(name, 1, most) if name and rng.random() < 0.7 else rng.randint(1, most)

    check_random_knobs(formula(size), rng)


@pytest.mark.parametrize("seed", range(30))
def test_random_knobs_are_right_on_random_graphs(seed):
    check_random_knobs(random_graph(seed, symbolic=seed % 2 == 0)[0], random.Random(seed))


def test_the_text_names_only_what_differs_from_the_default():
    stages = [Knobs(), Knobs(width=2, height=4)]
    assert encode_knobs(stages) == '{"stages":[{},{"height":4,"width":2}],"version":1}'
    assert decode_knobs(encode_knobs(stages), 2) == stages
    assert encode_knobs([Knobs(), Knobs()]) == ""


@pytest.mark.parametrize(
    "schedule",
    [
        "fast",
        '{"stages":[{}],"version":2}',
        '{"stages":[{},{}],"version":1}',
        '{"stages":[{"colour":1}],"version":1}',
        '{"stages":[{"width":-1}],"version":1}',
    ],
)
def test_a_schedule_that_does_not_fit_is_stale(schedule):
    x = tensor(64)
    with pytest.raises(StaleSchedule):
        build(document.encode(Graph((x,), (x * x,))), runnable_targets()[0], schedule)
