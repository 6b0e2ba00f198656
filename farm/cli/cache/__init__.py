"""`farm cache`. Its commands use the farm's database, and not FARM_URL."""

from __future__ import annotations

from typing import Annotated

import typer

from farm.cli.cache import integrity
from farm.cli.servers import open_database

app = typer.Typer(no_args_is_help=True, help="Look after the cache.")


@app.command()
def stats(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show its size, and what it holds."""
    from farm.cli.cache.maintenance import stats

    with open_database() as database:
        stats(database, as_json=as_json)


@app.command()
def gc(
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Such as 500M. Default: FARM_CACHE_SIZE.")
    ] = None,
    max_age: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Remove what has not been used for so long, such as 30d."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove what nothing needs, and then the least recently used."""
    from farm.cli.cache.maintenance import collect_garbage

    with open_database() as database:
        collect_garbage(database, max_size, max_age, dry_run=dry_run)


@app.command()
def purge(
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY...]", help="Kernels' hashes.")] = None,
    workers: Annotated[
        list[str] | None,
        typer.Option("--worker", metavar="ID|HOST", help="All that it has built. Repeatable."),
    ] = None,
) -> None:
    """Remove artifacts and their verdicts, so that they are built again."""
    from farm.cli.cache.maintenance import purge

    with open_database() as database:
        raise typer.Exit(purge(database, keys or [], workers or []))


@app.command()
def warm(
    since: Annotated[str, typer.Option(metavar="TIME", help="How far back to look.")] = "7d",
) -> None:
    """Build again what was submitted lately, as after an upgrade."""
    from farm.cli.cache.maintenance import warm

    with open_database() as database:
        raise typer.Exit(warm(database, since))


app.add_typer(integrity.app)
