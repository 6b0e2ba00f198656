"""The commands that run and look after a farm. They use its database, and not FARM_URL."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from farm.cli.output import local_time, show, show_json, show_note, show_table
from farm.errors import FarmError, OutOfReach, UsageError

if TYPE_CHECKING:
    from farm.models.storage.database import Database

app = typer.Typer()
db_app = typer.Typer(no_args_is_help=True, help="Look after the farm's database.")
token_app = typer.Typer(no_args_is_help=True, help="Create, list and revoke access tokens.")
app.add_typer(db_app, name="db")
app.add_typer(token_app, name="token")

# The models' own enums would make `--help` import SQLAlchemy.
KindName = StrEnum("KindName", "generate build verify")
RoleName = StrEnum("RoleName", "read submit admin")
_TUNE_NICENESS = 10  # builds on the same machine come first
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="Who holds it.")]


@app.command()
def worker(
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="Processes. Default: one for each CPU.")
    ] = None,
    kinds: Annotated[
        list[KindName] | None, typer.Option("--kind", help="Take only this kind of job. Repeatable.")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Take only tune jobs, for this CPU model.")] = False,
) -> None:
    """Run a farm's jobs."""
    if tune and (kinds or concurrency not in (None, 1)):
        raise UsageError("a worker with --tune runs one job at a time, and no other kind, to time it fairly")
    _start_server("worker", "celery", "redis")
    from farm.models.queue.jobs import Kind
    from farm.runtime.threads import usable_cpus
    from farm.workers.celery import run_worker

    chosen = [Kind(name) for name in dict.fromkeys(kinds or KindName)]
    if tune:
        chosen, concurrency = [Kind.TUNE], 1
        os.nice(_TUNE_NICENESS)
    run_worker(*_farm_urls(), kinds=chosen, concurrency=concurrency or usable_cpus())


@app.command()
def scheduler() -> None:
    """Split a farm's batches into jobs, and see that each is run."""
    _start_server("scheduler", "celery", "redis")
    from farm.scheduler.daemon import run_scheduler

    run_scheduler(*_farm_urls())


@app.command()
def serve(
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="0 takes a free one.")] = 8750,
) -> None:
    """Serve the HTTP API and the dashboard."""
    _start_server("serve", "fastapi", "jinja2", "prometheus_client", "uvicorn")
    from farm.client.embedded import drive_served_batches
    from farm.home import home
    from farm.service.server import serve
    from farm.service.slots import CONNECTIONS

    with open_database(CONNECTIONS) as database:
        if not os.environ.get("FARM_DATABASE_URL"):
            drive_served_batches(home())
        serve(database, host, port)


@db_app.command()
def upgrade() -> None:
    """Create the tables, or bring them up to date."""
    with _unchecked_database() as database:
        database.upgrade()
    show("the database is up to date")


@token_app.command("create")
def create_token(name: NameArgument, role: Annotated[RoleName, typer.Option(help="What it may do.")]) -> None:
    """Print a new token. It cannot be shown again."""
    from farm.models import tokens

    with open_database() as database, database.writing() as db:
        token = tokens.create(db, name, tokens.Role[role])
    show(token)


@token_app.command("list")
def list_tokens(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the tokens' names and roles."""
    from farm.models import tokens

    with open_database() as database, database.reading() as db:
        rows = tokens.read_all(db)
    if as_json:
        show_json([row._asdict() for row in rows])
    else:
        cells = ((x.name, x.role, local_time(x.created_at), local_time(x.revoked_at)) for x in rows)
        show_table([("NAME", "ROLE", "CREATED", "REVOKED"), *cells])


@token_app.command("revoke")
def revoke_token(name: NameArgument) -> None:
    """Refuse a token from now on."""
    from farm.models import tokens

    with open_database() as database, database.writing() as db:
        tokens.revoke(db, name)
    show(f"revoked {name}")


def _start_server(role: str, *modules: str) -> None:
    from farm.cli.logs import log_as

    _require(*modules)
    log_as(role)


def _require(*modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise FarmError(
            f"this needs {' and '.join(missing)}, from the server extra",
            hint="in a clone of Kernel Farm, run pip install '.[server]'",
        )


def _farm_urls() -> tuple[str, str]:
    names = ("FARM_DATABASE_URL", "FARM_BROKER_URL")
    if unset := [name for name in names if not os.environ.get(name)]:
        raise UsageError(
            f"set {' and '.join(unset)}",
            hint="they look like postgresql://USER:PASSWORD@HOST/DATABASE and redis://HOST:6379",
        )
    _require("psycopg")
    return os.environ[names[0]], os.environ[names[1]]


@contextmanager
def _unchecked_database(connections: int = 10) -> Iterator[Database]:
    from farm.home import home
    from farm.models.storage.database import Database, DatabaseUnavailable

    if url := os.environ.get("FARM_DATABASE_URL"):
        _require("psycopg")
    elif os.environ.get("FARM_URL"):
        show_note(
            "FARM_DATABASE_URL is not set: this uses FARM_HOME's own database, not the farm at FARM_URL"
        )
    try:
        with closing(Database.from_url(url, connections) if url else Database.in_folder(home())) as database:
            yield database
    except DatabaseUnavailable as error:
        raise OutOfReach(**error.fields()) from None


@contextmanager
def open_database(connections: int = 10) -> Iterator[Database]:
    with _unchecked_database(connections) as database:
        database.check()
        yield database
