"""What the readers share, used as a new reader would use it: with no model of any format."""

import subprocess
import sys

import numpy as np
import pytest

from farm import FarmError, ops
from farm.formats.builder import build_source
from farm.formats.control_flow import Iteration, branch, loop
from farm.formats.folding import DependsOnInput
from farm.formats.input_dims import bind_dims
from farm.ir import DType, TensorType, parameter
from farm.ir.types import equate
from tests.formats.evaluation import run

TRUE = ops.constant(True, DType.BOOL)


def build(function, **declared):
    """The source for `function(builder, *inputs)`, with int64 inputs of these shapes and one output."""

    def convert(builder, shapes):
        inputs = [parameter(TensorType(DType.INT64, shape), name) for name, shape in shapes.items()]
        return inputs, [function(builder, *inputs)]

    return build_source(convert, bind_dims(declared, {}), ["y"])


def result(source, **inputs):
    return run(source, {name: np.array(x, np.int64) for name, x in inputs.items()})["y"].tolist()


def weight(builder, values, load=None):
    return builder.constant(
        TensorType(DType.INT64, np.shape(values)), load or (lambda: np.array(values)), "w"
    )


def arange(builder, count):
    return ops.Iota(builder.sizes.as_dim(count, "range"))()


def test_the_shared_modules_do_not_import_onnx():
    script = "import sys, farm.formats.control_flow; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def checked(convert):
    return lambda builder, *inputs: builder.sizes.checked("it", inputs, lambda xs: convert(*xs))


def test_dimensions_that_must_be_equal_become_one_symbol():
    graph = build(checked(ops.Add), a=["m"], b=["n"]).graph
    assert graph.inputs[0].shape == graph.inputs[1].shape
    assert len(graph.symbols) == 1


def test_a_dimension_that_must_divide_is_checked_by_the_run():
    def pairs(x):
        equate(x.shape[0], x.shape[0] // 2 * 2, "it is odd")
        return ops.reshape(x, [x.shape[0] // 2, 2])

    source = build(checked(pairs), x=["n"])
    assert result(source, x=[1, 2, 3, 4]) == [[1, 2], [3, 4]]
    with pytest.raises(FarmError):
        result(source, x=[1, 2, 3])


def test_only_a_weight_that_is_folded_is_loaded():
    def reshaped(builder, x):
        unread = weight(builder, [0], load=lambda: pytest.fail("it was loaded"))
        shape = builder.folder.value(weight(builder, [1, 2]) * ops.dim_value(x.shape[0], DType.INT64))
        return ops.broadcast(unread, shape.tolist())

    graph = build(reshaped, x=["n"]).graph
    [n] = graph.inputs[0].shape
    assert graph.outputs[0].shape == (n, 2 * n)
    assert [x.shape for x in graph.weights] == [(1,)]


def test_folding_an_input_names_it():
    with pytest.raises(DependsOnInput, match='"count"'):
        build(lambda builder, x: builder.folder.value(x + 1), count=[])


def test_a_scalar_is_a_weight_only_on_request():
    assert not build(lambda builder, x: x * weight(builder, 3), x=[2]).graph.weights
    source = build(lambda builder, x: x * builder.as_weight(weight(builder, 3)), x=[2])
    assert source.weight(0) == 3
    assert result(source, x=[1, 2]) == [3, 6]


def test_a_size_can_come_from_data():
    source = build(arange, count=[])
    assert [result(source, count=n) for n in (0, 3)] == [[], [0, 1, 2]]


def test_a_size_from_data_that_must_equal_another_is_checked_by_the_run():
    def added(builder, count, x):
        return checked(ops.Add)(builder, arange(builder, count), x)

    source = build(added, count=[], x=["n"])
    assert source.graph.outputs[0].shape == source.graph.inputs[1].shape
    assert result(source, count=2, x=[10, 20]) == [10, 21]
    with pytest.raises(FarmError):
        result(source, count=3, x=[10, 20])


def test_branches_capture_outer_tensors_and_may_differ_in_shape():
    def choose(builder, flag, x):
        square, w = x * x, weight(builder, [5, 6, 7])
        return branch(builder, "if", flag > 0, lambda: [square + 1], lambda: [-w], [square])[0]

    source = build(choose, flag=[], x=[2])
    [switch] = source.graph.effects
    assert ops.Mul in [x.op for x in switch.inputs]
    assert ops.Mul not in [x.op for body in switch.op.bodies for x in body.nodes]
    assert [result(source, flag=flag, x=[2, 3]) for flag in (1, 0)] == [[5, 10], [-5, -6, -7]]


def test_a_constant_condition_converts_only_its_branch():
    def choose(builder, x):
        return branch(builder, "if", TRUE, lambda: [-x], lambda: pytest.fail("it was converted"), [x])[0]

    assert build(choose, x=[2]).graph.outputs[0].op == ops.Neg


def test_the_state_of_a_loop_may_grow():
    def repeat(builder, count, x):
        def step(n, state):
            return Iteration(TRUE, [ops.concatenate(0, state[0], x + n)])

        return loop(builder, "loop", step, count, TRUE, [x], [x])[0]

    assert result(build(repeat, count=[], x=[1]), count=3, x=[7]) == [7, 7, 8, 9]


def test_a_loop_stacks_its_rows_until_its_condition_fails():
    def powers(builder, end):
        def step(_, state):
            return Iteration(state[0] * 2 < end, [state[0] * 2], rows=state)

        return loop(builder, "loop", step, None, TRUE, [ops.constant(1, DType.INT64)], [end])[1]

    assert result(build(powers, end=[]), end=10) == [1, 2, 4, 8]
