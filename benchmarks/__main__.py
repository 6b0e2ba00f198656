"""Measure Kernel Farm beside its peers, and write each section into the page as soon as it ends."""

import argparse
import os
from pathlib import Path

from benchmarks import akg, contention, language, latency, low_precision, networks, overheads, startup
from benchmarks.harness import PAIRS
from benchmarks.report import machine, write_section

SECTIONS = {
    "latency": latency,
    "low-precision": low_precision,
    "language": language,
    "contention": contention,
    "startup": startup,
    "overheads": overheads,
    "akg": akg,
}


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="what to measure")
    add("--only", default="", help="the models whose names hold this text")
    add("--threads", type=positive, nargs="+", default=[1, 2], help="the numbers of threads")
    add("--pairs", type=positive, default=PAIRS, help="turns of each side")
    add("--rounds", type=positive, default=5, help="turns of each side, where a turn is a whole process")
    add("--tune-seconds", type=positive, default=15, help="for each model")
    add("--torch-python", help="an interpreter that has torch and transformers")
    add("--torch-rounds", type=positive, default=1, help="turns of torch.compile")
    add("--mindspore-python", help="an interpreter that has MindSpore")
    add("--akg-builds", type=Path, help="a folder in which to keep and reuse AKG's builds and their times")
    add("--page", type=Path, default=Path("docs/benchmarks.md"), help="the chart goes beside it")
    options = parser.parse_args()
    if not options.page.is_file():
        parser.error(f"there is no {options.page}: run this from the top of the repository")
    models = [*networks.CASES, *networks.LOW_PRECISION, language.NAME]
    if not any(options.only in name for name in models):
        parser.error(f"--only matches none of {', '.join(models)}")
    if "akg" in options.sections and not (options.mindspore_python or options.akg_builds):
        print("Leaving out AKG: give --mindspore-python.\n")
        options.sections.remove("akg")
    return options


def main():
    options = parse_options()
    for name in ("FARM_URL", "PYTHONDONTWRITEBYTECODE"):  # an installed package has its bytecode
        os.environ.pop(name, None)
    for name in options.sections:
        if parts := list(SECTIONS[name].section(options)):
            text = "\n\n".join([*parts, machine()])
            print(f"## {name}\n\n{text}\n", flush=True)
            write_section(options.page, name, text)


if __name__ == "__main__":
    main()
