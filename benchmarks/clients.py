"""Packages that use ONNX Runtime, unedited, under `farm onnxruntime` and on ONNX Runtime itself.

python -m benchmarks.clients PYTHON     which has Kernel Farm, onnxruntime and the packages
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

from benchmarks.harness import empty_home, interleave, print_table, ratios, spread
from tests.models.published import VOICE

JOBS = {"magika": "magika", "rapidocr": "rapidocr", "piper-tts": "piper", "silero-vad": "silero"}
PAIRS = 5
TOLERANCE = 1e-3  # of scores and of samples, which are at most 1


def largest_difference(ours, theirs):
    """Between their floats. All else must be equal."""
    if isinstance(theirs, list):
        return max(largest_difference(a, b) for a, b in zip(ours, theirs, strict=True))
    assert isinstance(theirs, float) or ours == theirs, f"{ours!r} is not {theirs!r}"
    return abs(ours - theirs) if isinstance(theirs, float) else 0


def measure(package, python, folder, voice):
    def turn(runtime, *wrapper):
        command = [
            *wrapper,
            python,
            "-P",
            Path(__file__).with_name("client_jobs.py"),
            JOBS[package],
            folder,
            voice,
        ]
        answer = json.loads(subprocess.check_output(command).splitlines()[-1])
        assert answer["runtime"] == runtime
        return answer

    wrapper = sys.executable, "-m", "farm", "onnxruntime", "--"
    sides = {"theirs": partial(turn, "onnxruntime"), "ours": partial(turn, "farm.onnxruntime", *wrapper)}
    theirs, ours = interleave(sides, PAIRS).values()
    difference = largest_difference(ours[0]["result"], theirs[0]["result"])
    assert difference <= TOLERANCE, f"{package} differs by {difference}"
    seconds = [[x["seconds"] for x in side] for side in (ours, theirs)]
    return (
        package,
        *(f"{median(x) * 1e3:.1f}" for x in seconds),
        spread(ratios(*seconds)),
        f"{difference:.1g}",
    )


def main(python):
    voice, _ = (hf_hub_download(VOICE[0], VOICE[1] + suffix) for suffix in ("", ".json"))
    with empty_home(), tempfile.TemporaryDirectory() as folder:
        header = ["Package", "Ours, ms", "ONNX Runtime, ms", "Ratio", "Largest difference"]
        print_table(header, (measure(package, python, folder, voice) for package in JOBS))


if __name__ == "__main__":
    main(*sys.argv[1:2] or sys.exit(__doc__))
