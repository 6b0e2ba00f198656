import ctypes
import mmap
import random

import numpy as np
import pytest

from farm import ops
from farm.ir import DType, Graph
from farm.runtime.plan import Space
from tests.planner.graphs import assert_runs_like_numpy, natively, planned, tensor
from tests.planner.interpreter import linked

REPLACE, ERROR = ops.Combine.REPLACE, ops.OutOfRange.ERROR


def test_a_counter_changes_neither_the_launches_nor_the_packing_of_an_mlp():
    y = x = tensor(32, 64)
    weights, count = tuple(tensor(64, 64) for _ in range(6)), tensor(dtype=DType.INT64)
    for w in weights:
        y = ops.Tanh(ops.MatMul()(y, w) * 0.01)
    counted = Graph((x, count), (y, count + 1), weights, aliases=((1, 1),))
    (plain, _), (plan, _) = planned(Graph((x,), (y,), weights)), planned(counted)
    assert plan.main.launches[:-1] == plain.main.launches and len(plain.main.launches) == 6
    assert (plan.init, plan.weights) == (plain.init, plain.weights)
    assert all(w.origin.space is Space.OUTPUT for w in plan.weights)
    assert_runs_like_numpy(counted)


def test_a_writer_waits_for_the_readers_of_the_old_value():
    x, w = tensor(8, 8), tensor(8, 8)
    graph = Graph((x,), (x + 1, ops.MatMul()(x, w, name="old")), (w,), aliases=((0, 0),))
    reader, writer = planned(graph)[0].main.launches
    assert reader.nodes == ("old",) and writer.outputs == writer.inputs
    assert_runs_like_numpy(graph)


def test_an_input_that_keeps_its_value_costs_nothing():
    x = tensor(8)
    assert not planned(Graph((x,), (x,), aliases=((0, 0),)))[0].main.launches


def test_inputs_can_swap():
    a, b = tensor(8), tensor(8)
    graph = Graph((a, b), (b, a), aliases=((0, 0), (1, 1)))
    assert len(planned(graph)[0].main.launches) == 3
    assert_runs_like_numpy(graph)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_updates_reads_the_old_values(seed):
    rng = random.Random(seed)
    pool = list(inputs := tuple(tensor(6, 6) for _ in range(3)))
    makers = (
        lambda a, b: a + b,
        lambda a, b: ops.MatMul()(a, b) * 0.1,
        lambda a, _: ops.transpose(a, (1, 0)),
        lambda a, _: ops.Softmax((0,))(a),
        lambda a, b: ops.Concat(0)(ops.cut(a, {0: (0, 1, 2)}), ops.cut(b, {0: (2, 1, 4)})),
        lambda a, b: ops.scatter(a, ops.Iota(2)() * 3, ops.cut(b, {0: (1, 1, 2)}), REPLACE, ERROR),
    )
    for _ in range(rng.randint(1, 7)):
        pool.append(rng.choice(makers)(rng.choice(pool), rng.choice(pool)))
    outputs = tuple(rng.choices(pool, k=5))
    assert_runs_like_numpy(Graph(inputs, outputs, aliases=tuple(enumerate(rng.sample(range(3), 3)))))


ROWS, ROW = 1024, 700
UPDATES = {
    "scatter": lambda x, at, row: ops.scatter(x, at, row, REPLACE, ERROR),
    "read and scatter": lambda x, at, row: ops.scatter(
        x, at, ops.Gather(0, ERROR)(x, at) + row, REPLACE, ERROR
    ),
    "two indices": lambda x, at, row: ops.reshape(
        ops.put(
            ops.reshape(x, (2, ROWS // 2, x.shape[1])), [at * 0 + 1, at - ROWS // 2], row, REPLACE, ERROR
        ),
        x.shape,
    ),
    "twice": lambda x, at, row: ops.scatter(
        ops.scatter(x, at, -row, REPLACE, ERROR), at, row, REPLACE, ERROR
    ),
    "concat": lambda x, at, row: ops.Concat(0)(
        ops.cut(x, {0: (0, 1, ROW)}), row, ops.cut(x, {0: (ROW + 1, 1, ROWS - ROW - 1)})
    ),
}


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT16])
@pytest.mark.parametrize("update", UPDATES)
def test_writing_one_row_of_16_mb_touches_only_that_row(update, dtype):
    width = (16 << 20) // ROWS // dtype.size
    inputs = tensor(ROWS, width, dtype=dtype), tensor(1, dtype=DType.INT64), tensor(1, width, dtype=dtype)
    plan, kernels = linked(*planned(Graph(inputs, (UPDATES[update](*inputs),), aliases=((0, 0),))))
    memory = mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    x = np.frombuffer(memory, dtype.numpy).reshape(ROWS, width)
    arrays = x, np.array([ROW]), np.full((1, width), 3, dtype.numpy)
    [launch] = plan.main.launches
    natively(kernels[launch.kernel], [arrays[buffer.index] for buffer in launch.inputs], [x], [])
    assert touched_rows(x) == {ROW}
    assert (x[ROW] == 3).all() and np.count_nonzero(x) == width


def touched_rows(x):
    """A page of fresh memory becomes resident when it is first read or written."""
    pages = np.zeros(x.nbytes // mmap.PAGESIZE, np.uint8)
    assert ctypes.CDLL(None).mincore(x.ctypes, ctypes.c_size_t(x.nbytes), pages.ctypes) == 0
    return set(np.flatnonzero(pages & 1) * mmap.PAGESIZE // x.strides[0])
