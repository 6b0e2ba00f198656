"""Code that is built here and runs on an emulated Arm machine."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import farm
from farm import ops
from farm.ir import Graph, Symbol
from farm.runtime.targets import TARGETS, target_named
from farm.workers.verify.tolerance import compare
from tests.arm.checks import assert_minilm_matches, corpus_faults
from tests.arm.machine import HOW_TO_GET, IS_PRESENT, arm_machine
from tests.compiler.fences import call_fenced
from tests.compiler.kernels import compiled, tensor
from tests.corpus import run_bundle, run_steps
from tests.random_graphs import random_graph, static_primitives
from tests.spread import checkable, op_names, spread
from tests.stateful import GROUPED, Oracle

ARM = TARGETS["aarch64"]
KERNEL = Path(__file__).parents[2] / "examples/kernels/row_norms.json"

pytestmark = pytest.mark.skipif(not IS_PRESENT and not os.environ.get("CI"), reason=HOW_TO_GET)


@pytest.fixture(scope="module")
def arm():
    with arm_machine() as call:
        yield call


def test_the_host_is_arm_there(arm):
    assert arm(target_named, "host") == ARM
    assert arm(os.sysconf, "SC_PAGE_SIZE") == 65536


def test_the_cheapest_kernel_with_each_op_gives_its_values(arm, golden, corpus, tmp_path):
    small = [case for case in checkable(corpus) if case[1]["max_elements"] <= 2**20]
    cases = spread(small, traits=lambda kernel: [op["name"] for op in kernel["op_desc"]])
    assert op_names(checkable(corpus)) - op_names(cases) == {"Conv2D"}  # its smallest takes most of a minute
    assert corpus_faults(arm, golden, cases, tmp_path) == []


@pytest.mark.parametrize(("groups", "taps", "stride"), [(1, 3, 2), (1, 3, 1), (22, 3, 1), (22, 5, 2)])
def test_convolutions_match_onnx_runtime(arm, tmp_path, groups, taps, stride):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]> g (float[1, 22, 15, 17] x) => (float[a, b, c, d] y) {{
            y = Conv<group={groups}, strides=[{stride}, {stride}], pads=[1, 1, 1, 1]>(x, w)
        }}""")
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((22, 22 // groups, taps, taps), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    inputs = {"x": rng.standard_normal((1, 22, 15, 17), np.float32)}
    farm.compile(model, target="aarch64").save(tmp_path / "conv.farm")
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(arm(run_bundle, tmp_path / "conv.farm", inputs)["y"], want, atol=1e-4)


def test_a_session_matches_onnx_runtime(arm, tmp_path):
    GROUPED.compile(target="aarch64").save(tmp_path / "decoder.farm")
    oracle = Oracle(GROUPED)
    feeds, expected = zip(
        *((feed := oracle.feed(n), oracle.run(feed)) for n in (11, 1, 3, 250, 1)), strict=True
    )
    for found, wanted in zip(arm(run_steps, tmp_path / "decoder.farm", feeds), expected, strict=True):
        np.testing.assert_allclose(found["y"], wanted, rtol=0, atol=1e-5)


def test_random_ops_give_the_numbers_of_the_host(arm, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]> g () => (float[67] y) {
        y = RandomUniform<shape=[67], low=-1.3, high=2.7, seed=1.0>() }""")
    program = farm.compile(model, target=["aarch64", "host"])
    program.save(tmp_path / "random.farm")
    np.testing.assert_equal(arm(run_bundle, tmp_path / "random.farm", {}), program.run({}))


def test_minilm_matches_onnx_runtime(arm, minilm, tmp_path):
    assert_minilm_matches(arm, minilm, tmp_path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_graphs_give_the_reference_results(arm):
    for seed in range(60):
        graph, arrays = random_graph(seed, symbolic=seed % 2 == 0, aliases=seed % 10 == 1)
        results = compiled(graph, ARM, partial(arm, call_fenced))(*arrays)
        assert compare(static_primitives(graph, arrays), arrays, results) is None, seed


def test_a_product_by_lane_has_every_remainder(arm):
    m, k, n = map(Symbol, "mkn")
    a, b = tensor(m, k), tensor(k, n)
    run = compiled(Graph((a, b), (ops.Tanh(ops.MatMul()(a, b)),)), ARM, partial(arm, call_fenced))
    rng = np.random.default_rng(0)
    for rows, depth, columns in rng.integers(0, 40, (40, 3)):
        x, y = (rng.standard_normal(shape, np.float32) for shape in ((rows, depth), (depth, columns)))
        np.testing.assert_allclose(run(x, y)[0], np.tanh(x.astype(float) @ y), atol=1e-5)


def test_each_machine_takes_its_own_code_and_refuses_the_others(arm, tmp_path):
    inputs = {"x": np.full((1024, 768), 3**0.5, np.float32)}
    for name, targets in {"both": ["x86-64-v2", "aarch64"], "x86": "x86-64-v3", "arm": "aarch64"}.items():
        farm.compile(KERNEL, target=targets).save(tmp_path / name)
    for run in (run_bundle, partial(arm, run_bundle)):
        np.testing.assert_allclose(run(tmp_path / "both", inputs)["norms"], 48, rtol=1e-5)
    with pytest.raises(farm.FarmError, match="built for x86-64-v3, but this machine runs aarch64") as refusal:
        arm(run_bundle, tmp_path / "x86", inputs)
    assert "x86-64-v3 needs an x86_64 CPU, which this aarch64 machine lacks" in str(refusal.value)
    if target_named("host") != ARM:
        with pytest.raises(farm.FarmError, match="aarch64 needs an aarch64 CPU, which this x86_64 machine"):
            run_bundle(tmp_path / "arm", inputs)
