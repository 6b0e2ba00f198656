"""Real AKG kernels against their expected values."""

import json
import random

import pytest

import farm
from farm import formats, ops
from farm.compiler.codegen import arithmetic
from farm.ir.document import encode
from farm.workers.generate import generate
from tests.corpus import check, submit

PARTS = 4  # so that test processes share the work


@pytest.mark.parametrize("part", range(PARTS))
def test_bert_base_verifies_and_gives_the_expected_values(golden, corpus, part):
    cases = [case for case in corpus if case[1]["name"].startswith("cuda/bert_base")]
    assert len(cases) == 114
    for kernel, record in cases[part::PARTS]:
        outputs = farm.compile(kernel, verify=True).run(golden.make_inputs(kernel, record))
        assert golden.mismatches(record, outputs) == [], record["name"]


def spread(corpus):
    """The smallest kernel for each use of an op on a type, every sixth small one, and those to refuse."""
    cases = sorted(corpus, key=lambda case: (case[1]["status"] != "values", case[1]["max_elements"] or 0))
    chosen = {}
    for kernel, record in cases:
        for op in kernel.get("op_desc") or [kernel]:
            first = (op["input_desc"] or [op["output_desc"]])[0][0]
            chosen.setdefault(
                (op["name"], first["data_type"], first.get("format") == "FRACTAL_NZ"), (kernel, record)
            )
    small = [case for case in corpus if case[1]["status"] == "values" and case[1]["max_elements"] <= 2**16]
    return {record["name"]: (kernel, record) for kernel, record in (*chosen.values(), *small[::6])}


def test_a_spread_of_the_corpus_builds_in_one_batch_and_gives_its_values(golden, corpus, tmp_path):
    cases = list(spread(corpus).values())
    assert len({op["name"] for kernel, _ in cases for op in kernel.get("op_desc", ())}) == 51
    (folder := tmp_path / "kernels").mkdir()
    for n, (kernel, _) in enumerate(cases):
        (folder / f"{n:04}.info").write_text(json.dumps(kernel))
    code, report = submit(folder, "-o", tmp_path / "bundles")
    assert code == 1
    for (kernel, record), result in zip(cases, report["results"], strict=True):
        assert check(golden, kernel, record, result)[1] == [], record["name"]


def test_kernels_from_todays_mindspore_pass_verification(shared):
    code, report = submit(shared / "mindspore" / "fresh", "--verify")
    assert (code, report["unverified"]) == (0, 0)
    assert [result["status"] for result in report["results"]] == ["ok"] * 57


@pytest.mark.parametrize(
    ("rules", "op", "broken"),
    [
        (arithmetic._RULES, ops.Mul, lambda a, b: a * b * 1.01),
        (arithmetic._RULES, ops.Add, lambda a, b: a - b),
        (arithmetic._FLOAT32_RULES, ops.Tanh, lambda x: x / (x.intrinsic("fabs") + 1)),
    ],
    ids=["Mul", "Add", "Tanh"],
)
def test_verifying_catches_a_broken_lowering(corpus, monkeypatch, rules, op, broken):
    kernel = next(
        kernel
        for kernel, record in corpus
        if record["max_elements"] < 100_000 and "Tanh" in (desc["name"] for desc in kernel.get("op_desc", ()))
        if {"Mul", "Add"} <= {desc["name"] for desc in kernel["op_desc"]}
    )
    monkeypatch.setitem(rules, op, broken)
    with pytest.raises(farm.FarmError, match="failed verification"):
        farm.compile(kernel, verify=True)


def test_shuffling_ops_and_arguments_changes_no_key(corpus):
    def key(kernel):
        return generate(encode(formats.read(kernel, {}).graph))[0]

    rng = random.Random(0)
    for kernel, record in corpus:
        # The order of an assignment and a read of its destination is part of the mathematics.
        if record["name"].startswith("cuda/bert_base") and "Assign" not in str(kernel["op_desc"]):
            lists = {name: kernel[name] or [] for name in ("input_desc", "op_desc", "output_desc")}
            shuffled = {name: rng.sample(items, len(items)) for name, items in lists.items()}
            assert key(kernel | shuffled) == key(kernel), record["name"]
