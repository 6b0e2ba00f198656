"""`farm cache verify`, `export` and `import`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from farm.cli.output import counted, show, show_json, show_note, writing
from farm.cli.servers import open_database
from farm.errors import UsageError

app = typer.Typer()
FileArgument = Annotated[Path, typer.Argument(metavar="FILE", readable=False, help="The export.")]


@app.command()
def verify(
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Also build each artifact again, and compare the bytes.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check all that is stored, and remove what is damaged. Exits 1 if anything is."""
    from farm.cache.audit import audit
    from farm.home import remove_damaged_copies
    from farm.workers import fingerprints

    with open_database() as database:
        done = audit(database, fingerprints.current().compiler if rebuild else None)
    damaged = [*map(str, done.damaged), *(f"copy {path}" for path in remove_damaged_copies())]
    different = list(map(str, done.different))
    unchecked = list(map(str, done.unchecked))
    if as_json:
        found = {"damaged": damaged, "rebuilt": done.rebuilt, "different": different, "unchecked": unchecked}
        show_json(
            {
                "checked": done.checked,
                **found,
                "removed": done.removed and bool(damaged or different),
            }
        )
    else:
        for line in [*(f"damaged    {x}" for x in damaged), *(f"different  {x}" for x in different)]:
            show(line)
        for name in unchecked:
            show(f"unchecked  {name}: its kernel is gone; farm cache purge removes it")
        show(f"checked {_listed(done.checked)}: {len(damaged):,} damaged")
        if rebuild:
            show(f"rebuilt {counted(done.rebuilt, 'artifact')}: {len(different):,} different")
        if not done.removed:
            show("the cache cannot be written, so nothing was removed; what is damaged is never served")
        elif damaged or different:
            show("they were removed, and will be made again when they are needed")
    raise typer.Exit(int(bool(damaged or different or unchecked)))


@app.command()
def export(file: FileArgument) -> None:
    """Write the cache to one file, without tokens or weights."""
    from farm.cache import exports
    from farm.home import home

    if (real := file.resolve()).parent == home().resolve() and real.name.startswith("farm.db"):
        raise UsageError("that name belongs to the cache's own database", source=str(file))
    with open_database() as database, writing(file):
        done = exports.write(database, file)
    if done.salvaged:
        show_note("the database is damaged; the export has all of it that could be read")
    if done.damaged:
        show_note(f"left out {counted(done.damaged, 'damaged row')}")
    show(f"wrote {file}: {_listed(done.counts)}")


@app.command("import")
def import_(file: FileArgument) -> None:
    """Add an export to the cache. It holds machine code, so import only what you trust."""
    from farm.cache import exports
    from farm.workers import fingerprints

    with open_database() as database:
        ours = fingerprints.current()  # once the home exists, so that it gets the memo
        done = exports.merge(database, file, ours)
    show(f"imported {_listed(done.counts)}; {counted(done.new_artifacts, 'new artifact')}")
    if done.other_compilers:
        show_note(
            f"this compiler is {ours.compiler}, and will not use "
            f"{counted(done.other_compilers.total(), 'artifact')} from another; "
            "their kernels are built again when they are submitted"
        )


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(counted(n, table.removesuffix("s")) for table, n in counts.items()) or "nothing"
