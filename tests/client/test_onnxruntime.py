"""`farm.onnxruntime` and `farm onnxruntime`, against ONNX Runtime itself."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as real
import pytest

import farm
from farm import onnxruntime as ort
from farm.onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    InvalidArgument,
    InvalidProtobuf,
    NoSuchFile,
)
from tests.formats.evaluation import model

MODEL = model("""(float[n, ?, 3] x, float[3] w, int32 k) => (float[?, ?, ?] y, int32[] j, float[a, b, c] z)
    <float[3] w = {1, 2, 3}> { y = Add(x, w) j = Neg(k) z = Abs(x) }""")
MODEL.producer_name, MODEL.model_version, MODEL.doc_string = "maker", 3, "about"
onnx.helper.set_model_props(MODEL, {"character": "ä\nb"})
FEED = {"x": -np.arange(6, dtype=np.float32).reshape(2, 1, 3), "k": np.array(4, np.int32)}
STRINGS = model("(float[2] x) => (string[2] y) { y = Cast<to = 8>(x) }")


def both(proto, options=lambda module: None):
    return [module.InferenceSession(proto.SerializeToString(), options(module)) for module in (ort, real)]


def assert_same(found, expected):
    assert type(found) is list
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def described(session):
    metadata = {
        x.name: getattr(session.get_modelmeta(), x.name) for x in dataclasses.fields(ort.ModelMetadata)
    }
    arguments = [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
    return arguments, metadata, session.get_providers(), session.get_provider_options()


def test_a_path_or_bytes_is_described_and_run_alike(tmp_path):
    onnx.save(MODEL, path := tmp_path / "m.onnx")
    theirs = real.InferenceSession(path)
    sessions = [ort.InferenceSession(x) for x in (path, str(path), path.read_bytes())]
    path.unlink()
    for ours in sessions:
        assert described(ours) == described(theirs)
        for names in (None, [], ["z", "y"], ("j", "j")):
            assert_same(ours.run(names, FEED), theirs.run(names, FEED))


def test_a_list_takes_the_dtype_of_its_input_and_a_scalar_may_be_in_an_array():
    ours, theirs = both(MODEL)
    feed = {"x": [[[1, 2, 3]]], "k": np.int32([4])}
    assert_same(ours.run(["y"], feed), theirs.run(["y"], feed))
    assert ours.run(["j"], feed) == [-4] and type(feed["x"]) is list


def test_idioms_of_well_known_packages(tmp_path):
    onnx.save(MODEL, path := str(tmp_path / "m.onnx"))
    ours, theirs = ort.InferenceSession(path), real.InferenceSession(path)
    for name in ("_model_path", "_model_bytes", "_providers", "_provider_options"):
        assert getattr(ours, name) == getattr(theirs, name)
    ours.get_inputs()[0].shape[0] = 1
    assert described(ours) == described(theirs)
    assert_same(ours.run(None, FEED | {"absent": None}), theirs.run(None, FEED | {"absent": None}))
    assert ort.capi.onnxruntime_pybind11_state.EPFail is Fail


def test_bytes_may_have_their_weights_in_a_folder(tmp_path):
    proto = model("(float[3] x) => (float[] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights := np.float32([1, 2, 3]), "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options)
    assert_same(session.run(None, {"x": weights}), [weights * 2])


def test_a_free_dimension_is_fixed():
    def options(module):
        made = module.SessionOptions()
        for name in ("n", "absent"):
            made.add_free_dimension_override_by_name(name, 2)
        return made

    ours, theirs = both(MODEL, options)
    assert ours.get_inputs()[0].shape == theirs.get_inputs()[0].shape == [2, None, 3]
    with pytest.raises(InvalidArgument, match=r"expected shape \[2"):
        ours.run(None, FEED | {"x": FEED["x"][:1]})


def test_inputs_that_give_an_axis_or_have_no_declared_rank_are_compiled_in():
    proto = model("(float[] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    ours, theirs = both(proto)
    for shape, axis in (((2, 3), 0), ((2, 3), 1), ((4, 2, 3), 1), ((5, 3), 0)):
        feed = {"x": np.ones(shape, np.float32), "axes": np.array([axis])}
        assert_same(ours.run(None, feed), theirs.run(None, feed))
    with pytest.raises(InvalidArgument, match='missing input "axes"'):
        ours.run(None, {"x": feed["x"]})
    with pytest.raises(farm.FarmError):
        ours.run(None, feed | {"axes": np.float32([0])})


def test_every_setting_of_onnx_runtime_is_there_with_its_default():
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(real, name)()
        for setting in (x for x in dir(theirs) if not x.startswith("_") and not callable(getattr(theirs, x))):
            expected = getattr(theirs, setting)
            assert getattr(ours, setting) == getattr(expected, "value", expected), setting
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        assert {x.name: x.value for x in getattr(ort, name)} == {
            key: x.value for key, x in getattr(real, name).__members__.items()
        }


def test_the_number_of_threads_is_obeyed():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 13  # no other test has a pool of this size
    ort.InferenceSession(MODEL.SerializeToString())  # which starts whatever compiling needs
    before = set(Path("/proc/self/task").iterdir())
    ort.InferenceSession(MODEL.SerializeToString(), sess_options=options).run(None, FEED)
    assert len(set(Path("/proc/self/task").iterdir()) - before) == 12


def test_a_seed_repeats_the_random_ops(monkeypatch):
    monkeypatch.setattr(ort.session, "_seed", None)
    ort.set_seed(-7)
    data = model("() => (float[] y) { y = RandomUniform<shape = [9]>() }").SerializeToString()
    assert_same(*(ort.InferenceSession(data).run(None, {}) for _ in range(2)))


def test_another_provider_is_a_warning():
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(MODEL.SerializeToString(), providers=providers)
    assert session.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]


def test_what_is_lacking_or_wrong_is_named(tmp_path):
    session, profiled = ort.InferenceSession(MODEL.SerializeToString()), ort.SessionOptions()
    profiled.enable_profiling = True
    (tmp_path / "empty.onnx").touch()
    for use, kind, message in (
        (lambda: ort.OrtValue, AttributeError, 'no "OrtValue"'),
        (lambda: session.io_binding(), AttributeError, 'no "InferenceSession.io_binding"'),
        (lambda: profiled.register_custom_ops_library("x"), AttributeError, "register_custom_ops_library"),
        (lambda: ort.InferenceSession(b"", profiled), farm.FarmError, "enable_profiling"),
        (lambda: ort.InferenceSession(tmp_path / "lost.onnx"), NoSuchFile, "lost.onnx: cannot read it"),
        (lambda: ort.InferenceSession(tmp_path / "empty.onnx"), InvalidProtobuf, "empty.onnx: it is not"),
        (lambda: ort.InferenceSession(b"junk"), InvalidProtobuf, "not a whole ONNX model"),
        (lambda: ort.InferenceSession(STRINGS.SerializeToString()), Fail, "(?i)string"),
        (lambda: session.run(["q"], FEED), InvalidArgument, 'no output "q"'),
        (lambda: session.run(None, {"x": FEED["x"]}), ValueError, 'missing input "k"'),
        (lambda: session.run(None, FEED | {"x": [["a"]]}), InvalidArgument, 'input "x"'),
        (lambda: session.run(None, FEED, ort.RunOptions(terminate=True)), Fail, "terminate"),
    ):
        with pytest.raises(kind, match=message) as caught:
            use()
        assert isinstance(caught.value, farm.FarmError)


def under_farm(script, *flags, python=sys.executable):
    command = [
        sys.executable,
        "-m",
        "farm",
        "onnxruntime",
        *flags,
        "--",
        python,
        "-Pc",
        textwrap.dedent(script),
    ]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""})


@pytest.mark.parametrize("flags", [[], ["--fallback"]])
def test_an_unedited_program_gets_it_and_a_refused_model_is_handed_over_only_on_request(flags):
    ended = under_farm(
        f"""
        import numpy as np, sys
        from onnxruntime import ExecutionMode, InferenceSession, SessionOptions
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, NotImplemented
        options = SessionOptions()
        options.execution_mode, options.intra_op_num_threads = ExecutionMode.ORT_PARALLEL, 1
        print(InferenceSession({MODEL.SerializeToString()}).run(["j"], dict(x=[[[1, 2, 3]]], k=[4]))[0])
        try:
            session = InferenceSession({STRINGS.SerializeToString()}, options)
        except Fail:
            sys.exit(5)
        print(session.get_outputs()[0].type, *session.run(None, dict(x=[1, 2]))[0])
        import onnxruntime
        try:
            session.run(None, dict(x=[1, 2, 3]))
        except InvalidArgument:
            print(onnxruntime.__name__)
        """,
        *flags,
    )
    if flags:
        assert (ended.returncode, ended.stdout) == (0, "-4\ntensor(string) 1 2\nfarm.onnxruntime\n")
        assert "warning: ONNX Runtime runs this model, which Kernel Farm refuses" in ended.stderr
    else:
        assert (ended.returncode, ended.stdout, ended.stderr) == (5, "-4\n", "")


def test_a_python_without_kernel_farm_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    script = "try: import onnxruntime\nexcept Exception: print('hidden')"
    ended = under_farm(script, python=tmp_path / "bare/bin/python")
    assert (ended.returncode, ended.stdout) == (1, "")
    assert (
        f"{tmp_path}/bare/bin/python, lacks Kernel Farm" in ended.stderr and "Traceback" not in ended.stderr
    )
