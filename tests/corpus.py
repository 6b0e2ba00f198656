"""The whole AKG corpus: `FARM_SHARED=... python -m tests.corpus [TARGET]`.

One `farm submit` builds all of it with an empty cache. Each bundle that has expected values is then run,
if this machine runs the target.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import farm
from farm.runtime.targets import runnable_targets, target_named


def load_golden(shared):
    spec = importlib.util.spec_from_file_location("golden", shared / "akg" / "golden.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def must_be_refused(kernel):
    return not kernel["composite"] or any(op["name"] == "Custom" for op in kernel["op_desc"])


def submit(folder, *options):
    command = [sys.executable, "-m", "farm", "submit", folder, "--json", *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return done.returncode, json.loads(done.stdout)


def run_bundle(path, inputs, threads=None):
    return farm.load(path, threads=threads).run(inputs)


def run_steps(path, feeds):
    session = farm.load(path, threads=2).session()
    return [session.run(feed) for feed in feeds]


def check(golden, kernel, record, result, run=run_bundle):
    """What became of a kernel, and what is wrong with that. With no `run`, it only has to be built."""
    if must_be_refused(kernel):
        name = "Custom" if kernel["composite"] else kernel["name"]
        return "refused", [] if name in (result["error"] or "") else [f"{name} was not refused by name"]
    if result["status"] != "ok":
        return "failed", [result["error"]]
    if record["status"] != "values" or not run:
        return "built only", []
    outputs = run(result["bundle"], golden.make_inputs(kernel, record))
    problems = golden.mismatches(record, outputs)
    return "wrong values" if problems else "right values", problems


def main(shared, work, target="host"):
    os.environ["FARM_HOME"] = str(work / "home")
    with tarfile.open(shared / "akg" / "corpus.tar.xz") as archive:
        archive.extractall(work / "corpus", filter="data")
    code, report = submit(work / "corpus", "--target", target, "-o", work / "bundles")
    results = {str(Path(x["input"]).relative_to(work / "corpus")): x for x in report["results"]}
    statuses = dict(Counter(x["status"] for x in results.values()))
    print(f"farm submit: {statuses}, {report['kernels']} kernels, {report['seconds']} s, exit code {code}")
    golden, outcomes, faults = load_golden(shared), Counter(), 0
    run = run_bundle if target_named(target) in runnable_targets() else None
    for kernel, record in golden.load():
        outcome, problems = check(golden, kernel, record, results[record["name"]], run)
        outcomes[outcome] += 1
        faults += bool(problems)
        for problem in problems:
            print(f"{record['name']}: {problem}")
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items())))
    return int(faults > 0 or code != 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(os.environ["FARM_SHARED"]), Path(folder), *sys.argv[1:]))
