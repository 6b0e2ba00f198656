"""Work on weights is hoisted out of a body, but fails only if that body runs."""

import numpy as np
import onnx.parser
import pytest

import farm
from farm import formats
from farm.planner.planning import plan_graph

W = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
PICKS = {"gather": "Gather(w, i)", "scatter": "ScatterND(w, j, u)"}


def model(pick, index):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 19]>
    g (float[1,3] x, bool c) => (float[1,2] y)
    <float[3,2] w = {{1,2,3,4,5,6}}, int64[3] i = {{0,1,{index}}}, int64[1,1] j = {{{index}}},
     float[1,2] u = {{1,2}}, float[3,2] v = {{0,0,0,0,1,1}}> {{
        y = If(c) <then_branch = t () => (a) {{ p = {PICKS[pick]}  a = MatMul(x, p) }},
                   else_branch = e () => (b) {{ b = MatMul(x, v) }}>
    }}""")


def run(program, taken):
    return program.run({"x": np.float32([[1, 10, 100]]), "c": np.array(taken)})["y"]


@pytest.mark.parametrize("pick", PICKS)
def test_a_bad_index_fails_only_its_own_branch(pick):
    program = farm.compile(model(pick, 7))
    assert run(program, False).tolist() == [[100, 100]]
    with pytest.raises(farm.FarmError, match="an index is out of range"):
        run(program, True)


@pytest.mark.parametrize("pick", PICKS)
def test_a_good_index_is_still_hoisted(pick):
    picked = W[[0, 1, -1]] if pick == "gather" else W[[0, 1, 0]]
    np.testing.assert_array_equal(run(farm.compile(model(pick, -1)), True), [[1, 10, 100]] @ picked)
    graph = formats.read(model(pick, -1), {}).graph
    plan, scopes = plan_graph(graph, (), one_scope=False)
    each_run = b"".join(scopes[x.kernel] for x in plan.main.launches)
    assert not any(name in each_run for name in (b'"Gather"', b'"Scatter"', b'"Pack"'))
