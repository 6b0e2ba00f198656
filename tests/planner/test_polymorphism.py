import random

import numpy as np
import pytest

from farm import ops
from farm.compiler import build
from farm.ir import DType, Graph, TensorType, document, parameter
from farm.planner.planning import plan_graph
from farm.planner.polymorphism import with_symbolic_sizes
from farm.runtime.call import call_kernel
from farm.runtime.targets import target_named
from farm.workers.verify.verifier import verify


def tensor(*shape):
    return parameter(TensorType(DType.FLOAT32, shape))


def rearranged(rng):
    """A weight under a few views and sums, whose sizes are equal, multiples of each other or odd by turns."""
    x = weight = tensor(*rng.choices([1, 3, 16, 32, 48, 64], k=rng.randint(1, 3)))
    for _ in range(rng.randint(1, 4)):
        axis = rng.randrange(x.rank)
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        part = rng.choice([n for n in (1, 2, 3, 16, 32) if size % n == 0])
        x = rng.choice(
            [
                ops.transpose(x, rng.sample(range(x.rank), x.rank)),
                ops.reshape(x, (*before, size // part, part, *after)),
                ops.reshape(x, (*before, x.type.size // int(np.prod(before)))),
                ops.crop(x, (*before, part, *after)),
                ops.cut(x, {axis: rng.choice([(size - part, 1, part), (size - 1, -1, size)])}),
                ops.Pack(ops.PANEL)(x) if x.rank == 2 else x + x,
                x + ops.broadcast(ops.constant(1, x.dtype), x.shape),
            ]
        )
    return Graph((weight,), (-x,))


@pytest.mark.parametrize("seed", range(30))
def test_a_general_kernel_computes_its_scope(seed):
    scope = rearranged(random.Random(seed))
    general, sizes = with_symbolic_sizes(scope)
    assert document.encode(general.substitute(sizes)) == document.encode(scope)
    weight = np.random.default_rng(seed).standard_normal(scope.inputs[0].shape, np.float32)
    result, host = np.empty(scope.outputs[0].shape, np.float32), target_named("host")
    call_kernel(
        build(document.encode(general), host), host, [weight], [result], [sizes[s] for s in general.symbols]
    )
    np.testing.assert_array_equal(result, ops.evaluate(scope, [weight])[0])
    kernel = document.encode(general)
    assert verify(kernel, build(kernel, host), host) is None


def test_matrices_of_many_sizes_are_packed_by_one_kernel():
    x = source = tensor(4, 32)
    weights = []
    for width in (64, 256, 48, 512):
        weights.append(tensor(width, x.shape[1]))
        x = ops.MatMul()(x, ops.transpose(weights[-1], (1, 0)))
    plan, _ = plan_graph(Graph((source,), (x,), tuple(weights)), (), one_scope=False)
    assert len(plan.init.launches) == 4
    assert len({launch.kernel for launch in plan.init.launches}) == 1
