"""The `farm` command. Each command imports its work when it runs, so that `--help` is quick."""

from __future__ import annotations

import math
import os
import re
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated, Literal

import typer

import farm
from farm.cli import cache, servers
from farm.cli.output import show_error
from farm.errors import FarmError, OutOfReach, UsageError, contained

TUNE_SECONDS = 120

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DimOption = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        metavar="NAME=N|A,B,C|LOW:HIGH",
        help="Fix a dimension, build each of several values, or build once for a range. Repeatable.",
    ),
]
CpuOption = Annotated[
    str | None,
    typer.Option(
        "--cpu-model", metavar="NAME", help="Use what is tuned for this CPU model, not for this machine's."
    ),
]
ExactOption = Annotated[
    bool,
    typer.Option("--exact", help="Allow no rewrite that changes results by more than the order of sums."),
]
OutputsOption = Annotated[
    list[str] | None,
    typer.Option("--outputs", metavar="NAME", help="Build only what this output needs. Repeatable."),
]
StateOption = Annotated[
    list[str] | None,
    typer.Option(
        "--state", metavar="IN=OUT", help="Keep these outputs as the next run's inputs. * matches any text."
    ),
]
CacheOption = Annotated[
    Literal["float16"] | None, typer.Option(help="Store the caches that grow with --state in this dtype.")
]
OneDimOption = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N|LOW:HIGH", help="Fix or bound a dimension. Repeatable."),
]
ProgramArgument = Annotated[
    Path, typer.Argument(metavar="BUNDLE|INPUT", help="A bundle, or an input to compile first.")
]
InputsOption = Annotated[
    list[str] | None, typer.Option("--input", metavar="NAME=FILE.npy", help="An input array. Repeatable.")
]
SeedOption = Annotated[int | None, typer.Option("--seed", metavar="N", help="Seed the random ops.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BatchArgument = Annotated[str, typer.Argument(metavar="BATCH", help="A batch's id.")]
OneTarget = Annotated[
    list[str] | None, typer.Option("--target", metavar="T", help="One target. Default: host.")
]


def _one(targets: list[str] | None) -> str:
    if targets and len(targets) > 1:
        raise UsageError("this command takes one --target")
    return targets[0] if targets else "host"


def _version(asked: bool) -> None:
    if asked:
        print(f"farm {farm.__version__}")
        raise typer.Exit


@app.callback()
def farm_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile tensor graphs to native code, building each distinct kernel once."""


@app.command()
def submit(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", readable=False, help="ONNX models, kernel JSON, or folders."),
    ],
    targets: Annotated[
        list[str] | None, typer.Option("--target", metavar="T", help="Build for T, not for host. Repeatable.")
    ] = None,
    dims: DimOption = None,
    outputs: OutputsOption = None,
    state: StateOption = None,
    cache_dtype: CacheOption = None,
    exact: ExactOption = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", file_okay=False, help="Write bundles here."),
    ] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Check each kernel against NumPy.")] = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Search for faster schedules, and store them.")
    ] = False,
    tune_seconds: Annotated[
        float | None,
        typer.Option(metavar="N", help=f"Tune, with this budget for the batch. Default: {TUNE_SECONDS}."),
    ] = None,
    cpu: CpuOption = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print the batch's id, and leave it.")] = False,
    local_fallback: Annotated[
        bool, typer.Option("--local-fallback", help="Build here if the farm is out of reach.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Compile models and kernels, building only what the cache lacks."""
    from farm.cli.options import parse_options
    from farm.cli.submit import Submission
    from farm.cli.tuning import checked_budget, checked_cpu

    if no_wait and output:
        raise UsageError("--no-wait writes no bundles", hint="later, run `farm fetch BATCH -o DIR`")
    budget = TUNE_SECONDS * tune if tune_seconds is None else checked_budget(tune_seconds)
    submission = Submission(
        inputs,
        targets or ["host"],
        dims or [],
        parse_options(exact, outputs, state, cache_dtype),
        verify,
        checked_cpu(cpu),
        budget,
        local_fallback,
        as_json,
    )
    raise typer.Exit(submission.leave() if no_wait else submission.finish(output))


@app.command()
def status(
    batch: Annotated[str | None, typer.Argument(metavar="[BATCH]", help="A batch's id.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the latest batches, or one batch with its errors and why it waits."""
    from farm.cli.batches import status

    status(batch, as_json=as_json)


@app.command()
def wait(
    batch: BatchArgument,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Exit 1 if it has not ended by then.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Wait for a batch to end, resuming it if it was interrupted."""
    from farm.cli.batches import wait

    if timeout and math.isnan(timeout):
        raise UsageError("--timeout takes a number of seconds")
    raise typer.Exit(wait(batch, math.inf if timeout is None else timeout, as_json=as_json))


@app.command()
def cancel(batch: BatchArgument) -> None:
    """Stop a batch. What it has built stays cached."""
    from farm.cli.batches import cancel

    cancel(batch)


@app.command()
def fetch(
    batch: BatchArgument,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", file_okay=False, help="Write bundles here.")
    ],
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[INPUT...]", readable=False, help="Take the weights from these, not the submitted files."
        ),
    ] = None,
    outputs: OutputsOption = None,
    state: StateOption = None,
    cache_dtype: CacheOption = None,
    exact: ExactOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write the bundles of a batch that has ended."""
    from farm.cli.batches import fetch
    from farm.cli.options import parse_options

    raise typer.Exit(
        fetch(
            batch,
            inputs or [],
            output,
            options=parse_options(exact, outputs, state, cache_dtype),
            as_json=as_json,
        )
    )


@app.command()
def lookup(
    subject: Annotated[str, typer.Argument(metavar="KEY|INPUT", help="A kernel's hash, or an input.")],
    target: OneTarget = None,
    dims: DimOption = None,
    outputs: OutputsOption = None,
    state: StateOption = None,
    cache_dtype: CacheOption = None,
    exact: ExactOption = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="PATH", help="Write a key's artifact, or an input's bundle."),
    ] = None,
    cpu: CpuOption = None,
    as_json: JsonOption = False,
) -> None:
    """Exit 0 if it is cached and 1 if not. Never builds."""
    from farm.cli.lookup import lookup
    from farm.cli.options import parse_options
    from farm.cli.tuning import checked_cpu

    raise typer.Exit(
        lookup(
            subject,
            _one(target),
            checked_cpu(cpu),
            dims or [],
            output,
            options=parse_options(exact, outputs, state, cache_dtype),
            as_json=as_json,
        )
    )


@app.command()
def explain(
    subject: Annotated[
        str, typer.Argument(metavar="INPUT|KEY", help="An input, or a kernel's hash or its first digits.")
    ],
    against: Annotated[
        str | None, typer.Option(metavar="OTHER", help="Compare with this input or key, not with the cache.")
    ] = None,
    target: OneTarget = None,
    dims: OneDimOption = None,
    outputs: OutputsOption = None,
    state: StateOption = None,
    cache_dtype: CacheOption = None,
    exact: ExactOption = False,
    cpu: CpuOption = None,
    show: Annotated[
        Literal["json", "schedule", "ir", "assembly"] | None, typer.Option(help="Print only this, of a KEY.")
    ] = None,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw an INPUT's scopes here.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show how an input is split and why its kernels miss, or what a kernel is. Never builds."""
    from farm.cli.explain import explain
    from farm.cli.options import parse_options
    from farm.cli.tuning import checked_cpu

    explain(
        subject,
        against,
        _one(target),
        checked_cpu(cpu),
        dims or [],
        show,
        svg,
        options=parse_options(exact, outputs, state, cache_dtype),
        as_json=as_json,
    )


@app.command()
def cpu_model() -> None:
    """Print the name of this machine's CPU model, for --cpu-model."""
    from farm.runtime import targets

    print(targets.cpu_model())


@app.command()
def run(
    subject: ProgramArgument,
    inputs: InputsOption = None,
    dims: OneDimOption = None,
    outputs: OutputsOption = None,
    state: StateOption = None,
    cache_dtype: CacheOption = None,
    exact: ExactOption = False,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT.npz", help="Write the outputs here.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Run it again, and time each kernel.")] = False,
    seed: SeedOption = None,
) -> None:
    """Run a program once, and list its outputs."""
    from farm.cli.options import parse_options
    from farm.cli.run import run

    run(
        subject,
        inputs or [],
        dims or [],
        output,
        profile,
        options=parse_options(exact, outputs, state, cache_dtype),
        seed=seed,
    )


@app.command()
def inspect(
    subject: Annotated[Path, typer.Argument(metavar="BUNDLE|INPUT", help="A bundle, a model or a kernel.")],
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", metavar="T", help="For an INPUT. Default: host. Repeatable."),
    ] = None,
    dims: OneDimOption = None,
    outputs: OutputsOption = None,
    state: StateOption = None,
    cache_dtype: CacheOption = None,
    exact: ExactOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show the inputs, outputs, state, targets and size, and what is verified and tuned. Never builds."""
    from farm.cli.inspect import inspect
    from farm.cli.options import parse_options

    options = parse_options(exact, outputs, state, cache_dtype)
    inspect(subject, targets or [], dims or [], options=options, as_json=as_json)


@app.command()
def check(
    subject: ProgramArgument,
    expect: Annotated[list[Path], typer.Option(metavar="FILE.npz", help="The expected outputs, by name.")],
    inputs: InputsOption = None,
    target: Annotated[
        list[str] | None, typer.Option("--target", metavar="T", help="Run this target. Default: the best.")
    ] = None,
    rtol: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="Relative tolerance. Default: 1e-3 in float32.")
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(min=0, metavar="X", help="Absolute tolerance. Default: from the output's scale."),
    ] = None,
    dims: OneDimOption = None,
    outputs: OutputsOption = None,
    state: StateOption = None,
    cache_dtype: CacheOption = None,
    exact: ExactOption = False,
    seed: SeedOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a program once, and exit 1 if its outputs are not the expected ones."""
    from farm.cli.check import check
    from farm.cli.options import parse_options

    options = parse_options(exact, outputs, state, cache_dtype)
    raise typer.Exit(
        check(
            subject,
            inputs or [],
            expect,
            _one(target) if target else None,
            dims or [],
            rtol,
            atol,
            options=options,
            seed=seed,
            as_json=as_json,
        )
    )


@app.command()
def convert(
    input: Annotated[
        Path, typer.Argument(metavar="INPUT", readable=False, help="An ONNX model or kernel JSON.")
    ],
    to: Annotated[Literal["akg", "tbe"], typer.Option("--to", help="The format to write.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", file_okay=False, help="Write the files here.")
    ],
    dims: OneDimOption = None,
    exact: ExactOption = False,
) -> None:
    """Write each scope as MindSpore's kernel JSON, with a manifest."""
    from farm.cli.convert import convert_file

    raise typer.Exit(convert_file(input, to, dims or [], output, exact=exact))


@app.command(context_settings={"allow_interspersed_args": False})
def mindspore(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python train.py")],
) -> None:
    """Run a MindSpore script with fusion on, and its kernels built by the farm."""
    from farm.client.mindspore.command import run_with_mindspore

    run_with_mindspore(command)


@app.command(context_settings={"allow_interspersed_args": False})
def onnxruntime(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python serve.py")],
    fallback: Annotated[
        bool, typer.Option("--fallback", help="Hand a refused model to ONNX Runtime, with a warning.")
    ] = False,
) -> None:
    """Run a Python program that imports onnxruntime, with Kernel Farm in its place."""
    from farm.client.wrapping import become

    hooks = Path(farm.__file__).with_name("onnxruntime") / "hook"
    become(command, hooks, {"FARM_ONNXRUNTIME_FALLBACK": "1"} if fallback else {})


app.add_typer(cache.app, name="cache")
app.add_typer(servers.app)


def _keep_interrupts(unraisable: sys.UnraisableHookArgs) -> None:
    """Python drops a Ctrl-C that lands in a finaliser, so send it again once that has returned."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _with_home(arguments: list[str]) -> list[str]:
    """Expand a `~` that quotes, or a `NAME=` before it, kept from the shell. A command after `--` is left."""
    own = arguments.index("--") if "--" in arguments else len(arguments)
    tilde = re.compile(r"^((?:[^=/]*=)*)~(?=/|$)")
    return [
        *(tilde.sub(lambda x: f"{x[1]}{Path.home()}", word) for word in arguments[:own]),
        *arguments[own:],
    ]


def main() -> None:
    sys.unraisablehook = _keep_interrupts
    try:
        with contained():
            app(_with_home(sys.argv[1:]), prog_name="farm")
    except FarmError as error:
        show_error(error)
        sys.exit(2 if isinstance(error, UsageError) else 3 if isinstance(error, OutOfReach) else 1)
