"""A real model through a real farm."""

import hashlib
import json

import httpx
import numpy as np
import onnx
import onnxruntime
from fastapi import Request, Response

import farm
from farm.client.inputs import Variant
from tests.farm.cluster import client
from tests.service.running import Recorder, listening
from tests.test_minilm import padded_batch

DIMS = {"batch_size": 1, "sequence_length": 32}
OPTIONS = [f"--dim={name}={size}" for name, size in DIMS.items()]


def proxy_to(url):
    async def forward(scope, receive, send):
        request = Request(scope, receive)
        async with httpx.AsyncClient(base_url=url, timeout=60, verify=False) as http:
            path = f"{request.url.path}?{request.url.query}"
            body = await request.body()
            reply = await http.request(request.method, path, content=body, headers=request.headers.raw)
        await Response(reply.content, reply.status_code, reply.headers)(scope, receive, send)

    return Recorder(forward)


def test_minilm(cluster, minilm, redis, tmp_path, monkeypatch):
    cluster.up(workers=2)
    first = client(cluster, "submit", minilm, *OPTIONS, "-o", tmp_path / "remote", "--json")
    summary = json.loads(first.stdout)
    assert (first.returncode, summary["built"], summary["cached"]) == (0, summary["kernels"], 0)

    # A bundle holds the plan, every artifact and the weights.
    farm.compile(minilm, dims=DIMS).save(tmp_path / "embedded.farm")
    embedded = (tmp_path / "embedded.farm").read_bytes()
    assert (tmp_path / "remote/model.farm").read_bytes() == embedded
    inputs = padded_batch(1, 32)
    [want] = onnxruntime.InferenceSession(minilm).run(None, inputs)
    got = farm.load(tmp_path / "remote/model.farm").run(inputs)["last_hidden_state"]
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)

    recorder = proxy_to(cluster.url)
    with listening(recorder) as url, monkeypatch.context() as patch:
        patch.setattr(cluster, "url", url)
        options = [*OPTIONS, "-o", tmp_path / "second", "--json"]
        second = client(cluster, "submit", minilm, *options, home=tmp_path / "empty")
    assert json.loads(second.stdout)["built"] == 0
    assert (tmp_path / "second/model.farm").read_bytes() == embedded
    assert [method for method, _, _ in recorder.requests] == ["PUT", "GET"]

    # Other weights make the very same graph, so it holds none, in any encoding. The farm has it already.
    model = onnx.load(minilm)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims:
            tensor.raw_data = (onnx.numpy_helper.to_array(tensor) + 1).tobytes()
    document = Variant.read(model, DIMS).document
    assert json.loads(recorder.requests[0][2])["graphs"] == [hashlib.sha256(document).hexdigest()]
    assert len(document) < 200_000 and sum(len(body) for _, _, body in recorder.requests) < 1000

    for process in cluster.running("worker") + cluster.running("scheduler"):
        process.kill()
    redis.kill()
    try:
        key, home = summary["results"][0]["kernels"][0], tmp_path / "third"
        assert client(cluster, "lookup", key, "-o", tmp_path / "k.o", home=home).returncode == 0
        assert (tmp_path / "k.o").read_bytes() in embedded
        client(cluster, "lookup", minilm, *OPTIONS, "-o", tmp_path / "found.farm", home=home)
        assert (tmp_path / "found.farm").read_bytes() == embedded
    finally:
        redis.start()
    assert not any(cluster.token in process.output() for process in cluster.processes.values())
