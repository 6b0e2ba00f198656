"""A real model, unchanged, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import farm
from farm import compiler


def padded_batch(batch, length):
    rng = np.random.default_rng(length)
    mask = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int64)
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": rng.integers(0, 2, ids.shape)}


def assert_matches(program, session, batch, length):
    inputs = padded_batch(batch, length)
    (want,) = session.run(None, inputs)
    np.testing.assert_allclose(program.run(inputs)["last_hidden_state"], want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("batch", "length"), [(1, 128), (2, 37)])
def test_fixed_shapes_verify_and_match(minilm, batch, length):
    program = farm.compile(minilm, dims={"batch_size": batch, "sequence_length": length}, verify=True)
    assert_matches(program, onnxruntime.InferenceSession(minilm), batch, length)


def test_one_dynamic_build_serves_every_shape(minilm):
    program, session = farm.compile(minilm), onnxruntime.InferenceSession(minilm)
    for batch, length in [(1, 1), (3, 17), (1, 512)]:
        assert_matches(program, session, batch, length)


def test_other_weights_build_nothing_and_give_their_own_outputs(minilm, monkeypatch):
    dims = {"batch_size": 1, "sequence_length": 16}
    farm.compile(minilm, dims=dims)
    model, rng = onnx.load(minilm), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if (array := numpy_helper.to_array(tensor)).dtype == np.float32:
            tensor.raw_data = (array + rng.normal(0, 0.01, array.shape)).astype(np.float32).tobytes()
    monkeypatch.delattr(compiler, "build")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert_matches(farm.compile(model, dims=dims), session, 1, 16)
