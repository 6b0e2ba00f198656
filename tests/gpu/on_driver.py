"""Tests that need the stand-in driver in their own process, which test_runtime.py starts."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import farm
from farm import ops
from farm.compiler import build
from farm.errors import GpuUnavailable
from farm.ir import DType, Graph, TensorType, document, parameter
from farm.runtime.call import call_kernel
from farm.runtime.cuda import workspace
from farm.runtime.cuda.device import _FAULTS_OF_CODE, device
from farm.runtime.cuda.memory import Block
from farm.runtime.profile import TimedProgram
from farm.runtime.targets import TARGETS, target_named
from farm.workers.verify.verifier import verify
from tests.formats.akg_documents import kernel, op, tensor
from tests.gpu import driver
from tests.gpu.test_runtime import NEGATE, X
from tests.models.feeds import normal
from tests.runtime.test_profile import model
from tests.stateful import FIXED, GROUPED, MEANS, MIXED, Oracle

SM80 = TARGETS["cuda-sm80"]
LAYER = model(
    """g (float[n, 24] x) => (float[n, 40] y, float[1, 1] total) {
        a = MatMul(x, w)
        b = Add(a, bias)
        y = Softmax(b)
        total = ReduceSum(b)
    }""",
    w=normal(24, 40),
    bias=normal(40),
)


@pytest.fixture(autouse=True)
def nothing_leaks_or_breaks_a_rule():
    device.cache_clear()
    driver.calls.clear()
    yield
    gc.collect()
    assert not (driver.broken or driver.allocations or driver.graphs or driver.modules)
    assert driver.streams == {driver.DEFAULT_STREAM: []}
    assert driver.thread.contexts == 0


def copies():
    return {name.removeprefix("copy "): n for name, n in driver.calls.items() if name.startswith("copy ")}


class OnDevice:
    """Another library's tensor."""

    def __init__(self, array, offset=0, **described):
        with device().current():
            self._block = Block(array.nbytes + offset)
        memory = driver.allocations[self._block.address][offset : offset + array.nbytes]
        self.array = memory.view(array.dtype).reshape(array.shape)  # only the stand-in allows this
        self.array[...] = array
        data = (self._block.address + offset if array.size else 0, False)
        fields = {"shape": array.shape, "typestr": array.dtype.str, "data": data, "version": 3}
        self.__cuda_array_interface__ = fields | described


def test_random_ops_give_the_numbers_of_a_cpu():
    source = model("""g (float[n, 5] x) => (float[n, 5] u, float[n, 5] z, int32[n, 3] k) {
        u = RandomUniformLike<low=-1.3, high=2.7>(x)  z = RandomNormalLike(x)
        k = Multinomial<sample_size=3>(x)
    }""")
    gpu, cpu = (farm.compile(source, target=name, seed=1) for name in (SM80.name, "host"))
    for rows in (3, 70):
        found, expected = (x.run({"x": np.zeros((rows, 5), np.float32)}) for x in (gpu, cpu))
        np.testing.assert_allclose(found.pop("z"), expected.pop("z"), atol=1e-5)
        np.testing.assert_equal(found, expected)


def compare(source, *all_inputs):
    program = farm.compile(source, target=SM80.name)
    session = onnxruntime.InferenceSession(source.SerializeToString())
    for inputs in all_inputs:
        for found, expected in zip(program.run(inputs).values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)
    assert driver.calls["cuLaunchKernel"]
    return program


def test_sizes_grow_shrink_and_return():
    compare(LAYER, *({"x": normal(n, 24)} for n in (3, 70, 3, 1, 300, 70)))


def test_a_repeated_run_only_copies_launches_and_waits_once():
    program = compare(LAYER, {"x": normal(3, 24)})
    driver.calls.clear()
    program.run({"x": normal(3, 24)})
    assert driver.calls.pop("cuLaunchKernel") >= 2
    assert copies() == {"host to device": 1, "device to host": 3}  # two outputs, and the statuses
    once = dict.fromkeys(["cuCtxPushCurrent", "cuStreamSynchronize", "cuCtxPopCurrent"], 1)
    ignored = ("cuMemcpy", "copy", "cuPointer")
    assert {name: n for name, n in driver.calls.items() if not name.startswith(ignored)} == once
    del program
    assert not driver.allocations  # with no help from the cycle collector


def test_launches_that_come_again_become_a_graph_that_outlasts_other_sizes():
    text = """g (float[n, 9] x) => (float[n, 9] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  d = MatMul(c, w)  y = MatMul(d, w)
    }"""
    program = compare(
        model(text, w=normal(9, 9) / 3), *({"x": normal(n, 9) + k} for k, n in enumerate([5, 5, 3, 5, 3, 5]))
    )
    assert (driver.calls["cuGraphInstantiateWithFlags"], driver.calls["cuGraphLaunch"]) == (1, 2)
    moved = [OnDevice(normal(5, 9) + k) for k in range(2)]
    for x in moved:
        driver.calls.clear()
        found = program.run({"x": x})["y"]
        assert (driver.calls["cuGraphLaunch"], driver.calls["cuLaunchKernel"]) == (1, 2)
        np.testing.assert_array_equal(found, program.run({"x": x.array.copy()})["y"])


@pytest.mark.parametrize(("rows", "offset"), [(3, 0), (3, 4), (0, 0)])
def test_tensors_on_the_gpu_stay_there(rows, offset):
    given = normal(rows, 24)
    program = farm.compile(LAYER, target=SM80.name)
    expected = farm.compile(LAYER).run({"x": given})
    out = {name: OnDevice(np.zeros_like(x), offset) for name, x in expected.items()}
    program.run({"x": given})
    driver.calls.clear()
    assert program.run({"x": OnDevice(given, offset)}, out) == out
    assert copies() == {"device to host": 1} | ({"device to device": 3} if offset else {})  # the statuses
    for name, x in expected.items():
        np.testing.assert_allclose(out[name].array, x, atol=1e-4)


def test_a_tensor_on_the_gpu_may_be_bfloat16_or_be_assigned_to():
    x, t, fake = (tensor(name, dtype="bfloat16") for name in ("x", "t", "fake"))
    steps = op("Mul", [x, x], t), op("Assign", [x, t], fake, fake_output=True)
    program = farm.compile(kernel(*steps, inputs=[x], outputs=[fake]), target=SM80.name)
    given, copy = (OnDevice(X.astype(DType.BFLOAT16.numpy), typestr="<V2") for _ in range(2))
    assert program.run({"x": given})["x"] is given
    assert program.run({"x": given}, {"x": copy})["x"] is copy
    given.__cuda_array_interface__["data"] = given.array.ctypes.data, True  # read-only
    np.testing.assert_array_equal(program.run({"x": given})["x"], given.array * given.array)
    np.testing.assert_array_equal(given.array, (X**4).astype(given.array.dtype))
    np.testing.assert_array_equal(copy.array, given.array)


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"strides": (4, 8)}, "must be contiguous"),
        ({"data": (X.ctypes.data, False)}, "not on the Stand-in that runs"),
        ({"typestr": "<i4"}, "expected dtype float32, but got int32"),
        ({"shape": (3, 2)}, r"expected shape \[2, 3\]"),
    ],
)
def test_an_unfit_tensor_on_the_gpu_is_named(described, message):
    program = farm.compile(NEGATE, target=SM80.name)
    with pytest.raises(farm.FarmError, match=f'input "x": .*{message}'):
        program.run({"x": OnDevice(X, **described)})
    with pytest.raises(farm.FarmError, match=f'out "y": .*{message}'):
        program.run({"x": X}, {"y": OnDevice(X, **described)})


def test_what_is_kept_for_each_shape_is_bounded(monkeypatch):
    monkeypatch.setattr(workspace, "_KEPT", 0)
    [(kept, _)] = compare(LAYER, *({"x": normal(n, 24)} for n in range(30, 0, -1)))._idle
    assert len(kept.workspace._sizes) < 10 and len(kept.workspace._prepared) < 10


def test_a_loop_gathers_rows_at_odd_offsets_and_grows_its_state():
    text = """g (float[3] x, int64 n) => (float[3] y, float[?] all, float[?, 3] rows) {
        y, all, rows = Loop(n, "", x, x) <body = b (int64 i, bool go, float[3] a, float[?] seen)
            => (bool on, float[3] c, float[?] more, float[3] row) {
            on = Identity(go)
            row = MatMul(a, w)
            c = Softmax(row)
            more = Concat<axis = 0>(seen, c)
        }>
    }"""
    compare(model(text, w=normal(3, 3)), *({"x": normal(3), "n": np.array(n)} for n in (2, 9, 0, 1)))


def test_branches_differ_in_shape():
    text = """g (float[n] x, bool c) => (float[?] y) {
        y = If(c) <then_branch = t () => (float[?] a) { a = Concat<axis = 0>(x, x) },
                   else_branch = e () => (float[?] b) { b = Neg(x) }>
    }"""
    compare(model(text), *({"x": normal(n), "c": np.array(c)} for n in (5, 0, 9) for c in (False, True)))


def test_a_size_from_data_is_checked():
    text = "g (float[1] x, int64[1] size) => (float[?] y) { [fill] y = Expand(x, size) }"
    program = compare(model(text), *({"x": normal(1), "size": np.array([n])} for n in (4, 1, 300)))
    with pytest.raises(farm.FarmError, match="the data gives is -2, but must be at least 0"):
        program.run({"x": normal(1), "size": np.array([-2])})


def test_an_assignment_reaches_the_callers_array():
    x, t, fake = tensor("x"), tensor("t"), tensor("fake")
    steps = op("Mul", [x, x], t), op("Assign", [x, t], fake, fake_output=True)
    program, array = farm.compile(kernel(*steps, outputs=[fake]), target=SM80.name), X.copy()
    for power in (2, 4):
        assert program.run({"x": array})["x"] is array
        np.testing.assert_array_equal(array, X**power)


def test_a_bad_index_names_its_node_and_spoils_no_later_run():
    text = """g (float[4, 8] x, int64[2] i) => (float[4, 8] a, float[2, 8] y, float[4, 8] b) {
        [product] a = MatMul(x, w)
        [pick] y = Gather(x, i)
        [negate] b = Neg(x)
    }"""
    good = {"x": normal(4, 8), "i": np.array([3, -4])}
    program = compare(model(text, w=normal(8, 8)), good)
    before = program.run(good)["y"]
    with pytest.raises(farm.FarmError, match='node "pick": an index is out of range'):
        program.run(good | {"i": np.array([0, 4])})
    np.testing.assert_array_equal(program.run(good)["y"], before)


def test_threads_share_the_kernels_and_the_weights():
    inputs = [{"x": normal(n, 24)} for n in range(1, 17)]
    program, on_cpu = farm.compile(LAYER, target=SM80.name), farm.compile(LAYER)
    with ThreadPoolExecutor(4) as pool:
        for given, found in zip(inputs, pool.map(program.run, inputs), strict=True):
            np.testing.assert_allclose(found["y"], on_cpu.run(given)["y"], atol=1e-5)
    assert driver.calls["cuModuleLoadDataEx"] == len(program._bundle.code[SM80.name].kernels)


@pytest.mark.parametrize("case", [GROUPED, MIXED, FIXED["scatter nd"]], ids=["grouped", "mixed", "fixed"])
def test_a_session_is_stepped_copied_and_reset(case):
    session, oracle = case.compile(target=SM80.name).session(), Oracle(case)
    oracle.check(session, 9, 1)
    twin, before = session.copy(), oracle.snapshot
    oracle.check(session, 1, 120 if case is MIXED else 2, 1)
    oracle.snapshot = before
    oracle.check(twin, 1)
    session.reset()
    Oracle(case).check(session, 1)


def test_a_cache_stays_on_the_device():
    session, oracle = MEANS.compile(target=SM80.name).session(), Oracle(MEANS)
    oracle.check(session, 3, 1)
    driver.calls.clear()
    oracle.check(session, 2)
    assert copies() == {"host to device": 2, "device to host": 2}  # the inputs; the output and the statuses


def test_a_forked_child_is_refused():
    program = compare(LAYER, {"x": normal(3, 24)})
    if (child := os.fork()) == 0:
        try:
            program.run({"x": normal(3, 24)})
        except farm.FarmError as error:
            os._exit("forked after CUDA had started" not in str(error) or bool(driver.broken))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("capability", "chosen"), [(75, None), (86, "cuda-sm80"), (100, "cuda-sm90")])
def test_the_best_target_is_chosen(monkeypatch, tmp_path, capability, chosen):
    monkeypatch.setenv("STAND_IN_CAPABILITY", str(capability))
    farm.compile(NEGATE, target=["host", "cuda-sm80", "cuda-sm90"]).save(tmp_path / "a.farm")
    program = farm.load(tmp_path / "a.farm")
    np.testing.assert_array_equal(program.run({"x": X})["y"], -X)
    assert program.target == (chosen or target_named("host").name)
    assert bool(driver.calls["cuLaunchKernel"]) == bool(chosen)


def test_a_named_target_is_used_or_refused(monkeypatch, tmp_path):
    path = tmp_path / "a.farm"
    farm.compile(NEGATE, target=["host", "cuda-sm80", "cuda-sm90"]).save(path)
    for name in ("host", target_named("host").name):
        program = farm.load(path, target=name)
        np.testing.assert_array_equal(program.run({"x": X})["y"], -X)
        assert TimedProgram(program).target == target_named("host").name and not driver.calls
    assert farm.load(path, target="cuda-sm80").target == "cuda-sm80"
    with pytest.raises(farm.FarmError, match=r'a\.farm: the code is built for .*, and not for "cuda"'):
        farm.load(path, target="cuda")
    device.cache_clear()
    monkeypatch.setenv("STAND_IN_CAPABILITY", "86")
    with pytest.raises(GpuUnavailable, match="cuda-sm90 needs a GPU of compute capability 9"):
        farm.load(path, target="cuda-sm90")


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        (
            "CAPABILITY",
            86,
            "cuda-sm90 needs a GPU of compute capability 9.0 or more, but this Stand-in has 8.6",
        ),
        ("CAPABILITY", 0, "finds none to use: CUDA_ERROR_NO_DEVICE"),
        ("VERSION", 11040, "CUDA 12.0 or later is needed, but this one is for CUDA 11.4"),
        ("MEMORY", 100, r"out of GPU memory: 512 bytes are needed, but the Stand-in has \d+ free, of 100"),
    ],
)
def test_a_machine_that_falls_short_is_described(monkeypatch, setting, value, message):
    monkeypatch.setenv(f"STAND_IN_{setting}", str(value))
    with pytest.raises(GpuUnavailable, match=message):
        farm.compile(NEGATE, target="cuda-sm90").run({"x": X})


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(GpuUnavailable, match="pip install cuda-bindings"):
        farm.compile(NEGATE, target=SM80.name).run({"x": X})


def test_a_profile_is_refused():
    with pytest.raises(farm.FarmError, match="only a run on a CPU can be profiled"):
        TimedProgram(farm.compile(NEGATE, target=SM80.name))


def test_one_kernel_is_called_and_its_faults_are_its_own():
    x = parameter(TensorType(DType.FLOAT32, (6,)))
    source = document.encode(Graph((x,), (ops.Neg(x),)))
    driver.KERNELS[artifact := build(source, SM80)] = source
    assert verify(source, artifact, SM80) is None
    with pytest.raises(farm.FarmError, match="output 0: the kernel wrote past its end"):
        call_kernel(artifact, SM80, [X], [np.empty(5, np.float32)])
    verdict = verify(source, artifact.replace(b".target", b"?"), SM80)
    assert "Stand-in's driver, for CUDA 13.0, failed in cuModuleLoadDataEx: CUDA_ERROR_INVALID_PTX" in verdict
    assert "ptxas fatal : no target that this GPU runs" in verdict
    with pytest.raises(farm.FarmError, match=r"(?s)version 2 of the GPU header.*upgrade"):
        call_kernel(artifact.replace(b'"version":1', b'"version":2'), SM80, [X], [np.empty_like(X)])


def test_every_fault_of_code_is_a_status_of_the_driver():
    for name in _FAULTS_OF_CODE:
        status = getattr(device().api.CUresult, name)
        assert type(device().failure("cuLaunchKernel", status)) is farm.FarmError


def test_a_driver_that_lacks_a_function_is_too_old(monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", "12020")
    with pytest.raises(GpuUnavailable, match=r"12\.2, is too old .*cuCtxSynchronize(?s:.*)bindings==12\.\*"):
        device().call("cuCtxSynchronize")
