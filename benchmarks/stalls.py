"""A cached submit and a lookup, on a quiet farm and while another token sends the worst that it may.

Also how soon a worker is free once its job is cancelled. It starts a whole farm on this machine.
"""

import os
import socket
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import msgspec
import onnx

from benchmarks import networks
from benchmarks.graphs import ROLL, chain, model
from benchmarks.harness import print_table, time_calls
from farm.client import submission
from farm.client.inputs import Variant
from farm.client.remote import RemoteFarm
from farm.runtime.targets import target_named
from scripts.cluster import Cluster
from scripts.servers import Postgres, Redis

TARGETS = [target_named("host").name]
SECONDS = 6
FLOOD = 1000


def variant_of(text):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> graph {text}')
    return Variant.read(proto, {})


def body_of(variant, **options):
    request = submission.request_for([variant], TARGETS, None)
    return msgspec.json.encode(msgspec.structs.replace(request, **options))


def pooling(n):
    """Nearly the most work that verification takes on."""
    shape = f"1,1,{1200 + n},1200"
    return variant_of(f"(float[{shape}] x) => (float[] y) {{ y = MaxPool<kernel_shape=[300,300]>(x) }}")


class Hostile(ExitStack):
    """One token's harms. Each goes on until `close`, which also cancels its batches."""

    def __init__(self, cluster):
        super().__init__()
        self._port, self._token = cluster.port, cluster.new_token(f"hostile-{os.urandom(2).hex()}", "submit")
        headers = {"Authorization": f"Bearer {self._token}"}
        self._http = self.enter_context(
            httpx.Client(base_url=f"{cluster.url}/v1", headers=headers, timeout=60, trust_env=False)
        )
        self._stop = threading.Event()

    def _open(self, line, length, body=b""):
        connection = self.enter_context(socket.create_connection(("127.0.0.1", self._port)))
        head = (
            f"{line} HTTP/1.1",
            "Host: x",
            f"Authorization: Bearer {self._token}",
            f"Content-Length: {length}",
        )
        connection.sendall("\r\n".join([*head, "", ""]).encode() + body)
        return connection

    def _submit(self, body):
        batch = os.urandom(6).hex()
        while self._http.put(f"/batches/{batch}", content=body).status_code == 503:
            pass
        self.callback(self._http.post, f"/batches/{batch}/cancel")

    def slow_uploads(self):
        connections = [self._open(f"PUT /v1/batches/slow{n}", 100 << 20) for n in range(8)]

        def trickle():
            with suppress(OSError):
                while not self._stop.wait(0.1):
                    for connection in connections:
                        connection.sendall(b" " * 10_000)

        threading.Thread(target=trickle, daemon=True).start()
        self.callback(self._stop.set)

    def costly_graphs(self):
        for n in range(2):
            self._submit(body_of(variant_of(chain(ROLL, 5000 + n))))
        body = body_of(Variant.read(model(60_000, 1), {}))
        for _ in range(3):
            self._open("POST /v1/resolve", len(body), body)

    def huge_verifications(self):
        for n in range(8):
            self._submit(body_of(pooling(n), verify=True))

    def flood(self):
        for n in range(FLOOD):
            self._submit(
                body_of(variant_of(f"(float[{n + 1}] x) => (float[] y) {{ y = Erf(x) }}"), verify=True)
            )

    def all_at_once(self):
        for harm in (self.huge_verifications, self.flood, self.costly_graphs, self.slow_uploads):
            harm()


HARMS = {
    "Slow uploads": Hostile.slow_uploads,
    "Graphs that are costly to plan": Hostile.costly_graphs,
    "Huge verifications": Hostile.huge_verifications,
    "A flood of batches": Hostile.flood,
    "All at once": Hostile.all_at_once,
}


def submit(farm, variant):
    batch = submission.submit(farm, [variant], TARGETS, verify=False)
    assert farm.wait(batch).state == "done"
    return farm.report(batch)


def times_of(farm, variant):
    calls = (lambda: submit(farm, variant)), (lambda: submission.look_up(farm, [variant], TARGETS))
    return [statistics.median(time_calls(call, SECONDS / 2)) for call in calls]


def seconds_to_free_a_worker(cluster, farm):
    """From cancelling a running verification until the only worker has built another kernel."""
    running = 'farm_pool_running{kind="verify"'
    batch = submission.submit(farm, [pooling(n) for n in range(20, 24)], TARGETS, verify=True)
    headers = {"Authorization": f"Bearer {cluster.token}"}
    while True:
        lines = httpx.get(f"{cluster.url}/v1/metrics", headers=headers, trust_env=False).text.splitlines()
        if any(x.startswith(running) and float(x.split()[-1]) for x in lines):
            break
        time.sleep(0.05)
    start = time.perf_counter()
    farm.cancel(batch)
    submit(farm, variant_of("(float[77] x) => (float[] y) { y = Tanh(x) }"))
    return time.perf_counter() - start


def main():
    case = networks.minilm(1, 128)
    variant, rows = Variant.read(case.path, case.dims), []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres, redis = (stack.enter_context(x.temporary()) for x in (Postgres, Redis))
        cluster = stack.enter_context(Cluster(folder, postgres.new_database(), redis.url)).up()
        farm = stack.enter_context(closing(RemoteFarm(cluster.url, cluster.token, folder)))
        submit(farm, variant)
        print(f"A cancelled job frees its worker within {seconds_to_free_a_worker(cluster, farm):.1f} s\n")
        for name, harm in HARMS.items():
            quiet = times_of(farm, variant)
            with Hostile(cluster) as hostile:
                harm(hostile)
                loud = times_of(farm, variant)
            pairs = zip(quiet, loud, strict=True)
            rows.append(
                [name, *(x for a, b in pairs for x in (f"{a * 1e3:.0f}, {b * 1e3:.0f}", f"{b / a:.1f}"))]
            )
            time.sleep(3)
    print_table(["While another token sends", "Submit, ms", "Ratio", "Lookup, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
