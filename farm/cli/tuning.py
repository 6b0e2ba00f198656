"""The options about tuning, and the lines that say what it gained."""

from __future__ import annotations

import re

from farm.cli.output import counted, show
from farm.errors import UsageError
from farm.protocol.messages import MAX_TUNE_SECONDS, WORD_PATTERN, Tuning
from farm.runtime.targets import cpu_model


def checked_cpu(name: str | None) -> str:
    if name is None or name == "host":
        return cpu_model()
    if not re.fullmatch(WORD_PATTERN, name):
        raise UsageError(
            f'"{name}" is not the name of a CPU model',
            hint=f"`farm cpu-model` prints a machine's; this one is {cpu_model()}",
        )
    return name


def checked_budget(seconds: float) -> float:
    if not 0 < seconds <= MAX_TUNE_SECONDS:
        raise UsageError(f"--tune-seconds must be above 0 and at most {MAX_TUNE_SECONDS:,}, not {seconds:g}")
    return seconds


def show_tuning(tuning: Tuning, *, asked: bool) -> None:
    # A named CPU model may be mistyped, so say when nothing is tuned for it.
    if asked or tuning.improved or tuning.cpu != cpu_model():
        line = f"{counted(tuning.improved, 'kernel')} tuned for {tuning.cpu}"
        if tuning.improved:
            before, after = 1e3 * tuning.default_seconds, 1e3 * tuning.seconds
            gain = 1 - after / before
            line += f": the timed kernels take {after:.4g} ms, down {gain:.1%} from {before:.4g} ms"
        show(line + f"; {counted(tuning.searches, 'tune job')} run" * asked)
    for reason in tuning.untuned:
        show(f"not tuned: {reason}")
