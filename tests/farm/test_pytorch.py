"""`torch.compile` through a real farm."""

import json
import os
import subprocess
import sys

from tests.farm.cluster import client
from tests.farm.test_remote import proxy_to
from tests.service.running import listening

STEP = """import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(300, 400), torch.nn.LayerNorm(400))
x = torch.randn(5, 300)
results = []
for forward in (model, torch.compile(model, backend="farm", options={"strict": True, "verify": True})):
    results.append(torch.autograd.grad(forward(x).exp().sum(), list(model.parameters())))
torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
"""


def test_a_second_process_builds_nothing_and_no_weights_are_sent(cluster, tmp_path):
    cluster.up(workers=1)
    recorder = proxy_to(cluster.url)
    with listening(recorder) as url:
        for home in (tmp_path / "first", tmp_path / "second"):
            places = {"FARM_HOME": str(home), "TORCHINDUCTOR_CACHE_DIR": str(home / "traced"), "PATH": ""}
            settings = {**os.environ, **places, "FARM_URL": url, "FARM_TOKEN": cluster.token}
            done = subprocess.run([sys.executable, "-c", STEP], env=settings, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            batches = json.loads(client(cluster, "status", "--json").stdout)
            names = [f"torch.compile: Sequential.forward ({role})" for role in ("backward", "forward")]
            assert [batch["first"] for batch in batches] == names
    forward = json.loads(client(cluster, "wait", batches[1]["batch"], "--json").stdout)
    explained = [client(cluster, "explain", key).stdout for key in forward["results"][0]["kernels"]]
    assert any("float32[5, 300]" in text and " @ " in text for text in explained), explained
    assert sum(len(body) for _, _, body in recorder.requests) < 30_000
