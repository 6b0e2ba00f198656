"""`make farm`: the farm of compose.yaml as local processes, until Ctrl-C."""

from __future__ import annotations

import argparse
import fcntl
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from scripts.cluster import Cluster
from scripts.servers import Postgres, Redis


def run(state: Path, port: int) -> None:
    socket.create_server(("127.0.0.1", port)).close()  # or another farm might answer for ours
    state.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((state / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"error: a farm is already running in {state}")
        postgres, redis = Postgres(state / "postgres"), Redis(state / "redis")
        for server in (postgres, redis):
            stack.callback(server.stop)
            server.start()
        cluster = stack.enter_context(Cluster(state / "logs", postgres.url, redis.url, port))
        stack.callback(cluster.stop)
        cluster.run("db", "upgrade")
        cluster.start("scheduler")
        cluster.start("worker", "--concurrency", 1, "--kind", "generate")
        cluster.start("worker", "--kind", "build", "--kind", "verify")
        cluster.start("worker", "--tune")
        token = state / "token"
        if not token.exists():
            secret = cluster.token
            token.touch(mode=0o600)
            token.write_text(secret)
        cluster.serve()  # last, as a farm with no token yet is open to every user of this machine
        print(f"export FARM_URL={cluster.url} FARM_TOKEN={token.read_text()}", flush=True)
        for name, secret in (("database_url", postgres.url), ("broker_url", redis.url)):
            url = (state / name).absolute()  # it holds a password, so it is not printed
            url.touch(mode=0o600)
            url.write_text(secret)
            setting = f"FARM_{name.upper()}=$(cat {shlex.quote(str(url))})"
            print(f"For its operator: export {setting}", file=sys.stderr)
        print(f"The farm is up, with logs in {cluster.folder}. Ctrl-C stops it.", file=sys.stderr)

        processes = [*cluster.processes.values(), *filter(None, (postgres.process, redis.process))]
        while not (ended := [process for process in processes if not process.running]):
            time.sleep(1)
        sys.exit(f"error: {ended[0].log.stem} has stopped; see {ended[0].log}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--state", type=Path, default=".local-farm", help="holds the database and the logs")
    parser.add_argument("--port", type=int, default=8750)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            run(options.state, options.port)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
