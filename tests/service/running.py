"""The real service on a real socket, in a thread so that tests can see its requests and hold its builds."""

import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import httpx
import msgspec
import uvicorn

from farm.client.inputs import Variant
from farm.models import tokens
from farm.models.queue import batches as rows
from farm.runtime.targets import target_named
from farm.scheduler import batches
from farm.service.app import create_app
from farm.workers import jobs, local
from tests.batch_inputs import kernel

HOST = target_named("host").name


def request_for(*sizes, name="k.json"):
    """A submission as plain JSON values, for tests to spoil."""
    graphs = [msgspec.json.decode(Variant.read(kernel(size), {}).document) for size in sizes]
    entries = [{"name": name, "graph": n, "one_scope": True, "target": HOST} for n in range(len(sizes))]
    return {"graphs": graphs, "entries": entries, "host": HOST}


class Recorder:
    """Wraps an ASGI application, and keeps each request's method, path and body."""

    def __init__(self, app):
        self.app, self.requests = app, []

    async def __call__(self, scope, receive, send):
        body = bytearray()
        self.requests.append((scope["method"], scope["path"], body))

        async def recording():
            message = await receive()
            body.extend(message.get("body", b""))
            return message

        await self.app(scope, recording, send)


@contextmanager
def listening(app):
    """Gives its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


class Service(ExitStack):
    def __init__(self, database, folder, on_loopback=True):
        super().__init__()
        self.database, self._folder = self.enter_context(closing(database)), folder
        database.upgrade()
        self.recorder = Recorder(create_app(database, on_loopback=on_loopback, stopping=lambda: False))
        self.url = self.enter_context(listening(self.recorder))
        self.http = self.enter_context(httpx.Client(base_url=f"{self.url}/v1", timeout=30, verify=False))

    def token(self, name, role):
        with self.database.writing() as db:
            return tokens.create(db, name, tokens.Role[role])

    def headers(self, name, role):
        return {"Authorization": f"Bearer {self.token(name, role)}"}

    def build(self):
        """Finish every batch, as a scheduler and a worker would."""
        with self.database.reading() as db:
            live = [row.id for row in rows.read_live(db)]
        for batch in live:
            with local.local_worker(self.database, self._folder) as worker:
                while not batches.advance(self.database, batch, [HOST]):
                    if chunk := jobs.claim(self.database, worker, batch, retries=False):
                        jobs.run(self.database, worker, chunk)

    def keep_building(self):
        done = threading.Event()

        def loop():
            while not done.is_set():
                self.build()
                time.sleep(0.01)

        thread = threading.Thread(target=loop)
        thread.start()
        self.callback(thread.join)
        self.callback(done.set)
