"""Fuzz the C loader with libFuzzer, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import argparse
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from farm.runtime import container
from farm.runtime.targets import TARGETS
from tests.c.client import INCLUDE
from tests.runtime.programs import bundle, code, launch, weighted_sum


def shortened(path):
    """The same directory over nearly no code, so that mutations fall on what the loader parses."""
    data = path.read_bytes()
    requires, targets, bytecode, weights, _ = msgspec.msgpack.decode(
        data[int.from_bytes(data[32:40], "little") :]
    )
    writer = container.Writer()
    span = writer.store(bytes(8))
    targets = [[name, [[span, [0] * len(entries)] for _, entries in images]] for name, images in targets]
    bytecode[0], bytecode[2] = bytes(32), [0] * len(bytecode[2])
    directory = msgspec.msgpack.encode([requires, targets, bytecode, [span] * len(weights), span])
    return b"".join(writer.finish(directory, 2, 1))


def fuzz(folder, *options):
    """Gives libFuzzer's report. It is an error if that finds anything."""
    gather = launch("gather", "w0 i0 o0", 9, 3, nodes=("lookup", "x" * 40))
    codes = {name: code(target) for name, target in TARGETS.items() if not target.is_gpu}
    seeds = [weighted_sum((1, 300)), bundle([gather], {"ids": [9, 1]}, {"z": []}, weights=[np.arange(3)])]
    seeds += [
        replace(seeds[0], code=codes | {"cuda-sm80": code()}),
        replace(seeds[1], code={"other": code()}),
    ]
    (corpus := folder / "corpus").mkdir()
    for n, seed in enumerate(seeds):
        seed.write(whole := folder / "whole.farm")
        (corpus / str(n)).write_bytes(shortened(whole))
    whole.rename(corpus / "whole")
    sanitizers = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    source, fuzzer = Path(__file__).with_suffix(".c"), folder / "fuzzer"
    subprocess.run(
        ["clang", "-O1", "-g", *sanitizers, "-I", INCLUDE, source, "-lm", "-o", fuzzer], check=True
    )
    ran = subprocess.run(
        [fuzzer, corpus, "-max_len=4096", *options], cwd=folder, stderr=subprocess.PIPE, text=True
    )
    assert ran.returncode == 0, ran.stderr[-6000:]
    return ran.stderr


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.c.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds, kept = parser.parse_args().seconds, Path(tempfile.mkdtemp(prefix="farm-fuzz-"))
    print("The corpus, and any input that fails, go to", kept, flush=True)
    print(*fuzz(kept, f"-max_total_time={seconds}").splitlines()[-40:], sep="\n")
