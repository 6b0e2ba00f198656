"""`farm explain`, on this machine and on a remote farm."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from farm.compiler.cpu.knobs import Knobs, encode_knobs
from farm.home import home
from farm.models import cache, compilers
from farm.models.cache import schedules
from farm.models.storage.database import Database
from farm.runtime.targets import target_named
from farm.workers import fingerprints
from tests.batch_inputs import dense_model, write_kernel

HOST = target_named("host").name


def save(path, nodes, shape, dtype="float32", **weights):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = helper.make_tensor_value_info("x", kind, shape), helper.make_tensor_value_info("y", kind, None)
    held = [numpy_helper.from_array(np.asarray(value, dtype), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "g", [x], [y], held)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def scaled(path, columns=24, scale=0.1, dtype="float32", name="scale"):
    """Its mean holds a constant that follows `columns`, and its softmax gains casts in float16."""
    nodes = [
        helper.make_node("Mul", ["x", "k"], ["a"], name=name),
        helper.make_node("Softmax", ["a"], ["b"]),
        helper.make_node("ReduceMean", ["b"], ["y"], axes=[1]),
    ]
    return save(path, nodes, [4, columns], dtype, k=scale)


def stack(path, layers):
    nodes, weights, last = [], {}, "x"
    for n in range(layers):
        weights[f"w{n}"] = np.full((16, 16), n + 1)
        nodes += [
            helper.make_node("MatMul", [last, f"w{n}"], [f"h{n}"], name=f"layer{n}/dense"),
            helper.make_node("Tanh", [f"h{n}"], [last := f"t{n}" if n < layers - 1 else "y"]),
        ]
    return save(path, nodes, [4, 16], **weights)


def differences(result):
    assert result.code == 0, result.err
    kernels = [x for x in result.json["findings"] if x["kernel"] != "runner"]
    return [(x["aspect"], x["here"], x["there"]) for each in kernels for x in each["differences"]]


def only_key(cli, path):
    [key] = cli("submit", path, "--json").json["results"][0]["kernels"]
    return key


def test_each_change_is_named_and_nothing_else(cli, either_farm, monkeypatch):
    def check(path, expected, *options):
        """Before the miss is built, and after."""
        missed = cli("explain", path, *options, "--json")
        assert (differences(missed), missed.json["findings"][0]["state"]) == ([expected], "absent")
        assert "{} {} instead of {}".format(*expected) in cli("explain", path, *options).out
        assert cli("submit", path, *options, "--json").json["built"] == 1
        built = cli("explain", path, *options, "--json")
        assert (differences(built), built.json["findings"][0]["state"]) == ([expected], "cached")

    assert "nothing like it is cached" in cli("explain", scaled("base.onnx")).out
    cli("submit", "base.onnx")
    check(scaled("a.onnx", columns=40), ("dimension", "40", "24"))
    check(scaled("b.onnx", scale=0.3), ("constant", "0.3", "0.1"))
    check(scaled("c.onnx", dtype="float16"), ("dtype", "float16", "float32"))
    check("base.onnx", ("target", "x86-64-v2", HOST), "--target", "x86-64-v2")
    old = fingerprints.current()
    monkeypatch.setattr(fingerprints, "current", lambda: old._replace(compiler="upgraded"))
    check("base.onnx", ("compiler", "upgraded", compilers.fingerprint(old.compiler, HOST)))


def test_what_was_built_in_the_same_batch_is_no_cause(cli):
    cli("submit", *(scaled(f"{n}.onnx", columns=n) for n in range(2, 12)))
    assert [differences(cli("explain", f"{n}.onnx", "--json")) for n in range(2, 12)] == [[]] * 10


def test_against_compares_two_inputs_or_keys(cli, either_farm):
    scaled("a.onnx"), scaled("b.onnx", columns=40, scale=2), stack("c.onnx", 1)
    expected = [("dimension", "24", "40"), ("constant", "0.1", "2.0")]
    assert differences(cli("explain", "a.onnx", "--against", "b.onnx", "--json")) == expected
    assert 'in axis 1 of "x"' in cli("explain", "a.onnx", "--against", "b.onnx").out
    assert "1 kernel shared, 0 only here, 0 only there" in cli("explain", "a.onnx", "--against", "a.onnx").out
    assert "other ops" in cli("explain", "a.onnx", "--against", "c.onnx").out
    keys = cli("explain", only_key(cli, "a.onnx"), "--against", only_key(cli, "b.onnx")[:12], "--json")
    assert [(x["aspect"], x["here"], x["there"]) for x in keys.json["finding"]["differences"]] == expected


def test_a_kernel_by_the_start_of_its_key(cli, either_farm):
    write_kernel(Path("k.json"))
    [key] = cli("submit", "k.json", "--verify", "--json").json["results"][0]["kernels"]
    out = cli("explain", key[:12].upper()).out
    assert f"hit   {key}" in out
    assert "y0: float32[8] = x0 - x1" in out
    assert re.search(r"built    20\d\d-.* by \S+.*\n +verdict  verified\n +schedule default", out)
    assert json.loads(cli("explain", key, "--show", "json").out)["op_desc"][0]["name"] == "Sub"
    assert f"the default for {HOST}" in cli("explain", key, "--show", "schedule").out
    assert "fsub" in cli("explain", key, "--show", "ir").out
    assert "subps" in cli("explain", key, "--show", "assembly").out
    elsewhere = cli("explain", key, "--target", "x86-64-v2", "--show", "assembly")
    assert (elsewhere.code, "has no artifact" in elsewhere.err) == (1, True)
    unknown = cli("explain", "0" * 12)
    assert (unknown.code, "has no kernel 000000000000" in unknown.err) == (1, True)


def test_a_prefix_must_be_unique(cli):
    twins = {}
    for size in range(1, 20_000):
        document = json.dumps({"version": 1, "input_desc": [], "op_desc": [], "output_desc": [size]}).encode()
        if (twin := twins.setdefault(cache.digest(document)[:6], document)) != document:
            break
    with closing(Database.in_folder(home())) as database, database.writing() as db:
        cache.add_kernels(db, {cache.digest(x): x for x in (twin, document)})
    error = cli("explain", cache.digest(document)[:6]).err
    assert "several keys" in error and cache.digest(twin) in error and cache.digest(document) in error


def test_eviction_and_failed_verification_are_named(cli):
    keys = [(only_key(cli, scaled(f"{n}.onnx", columns=n)), HOST) for n in (8, 16)]
    compiler = fingerprints.current().compiler
    with closing(Database.in_folder(home())) as database, database.writing() as db:
        cache.drop_artifacts(db, compiler, keys[:1])
        cache.add_verdicts(db, compiler, {keys[1]: "element 3 is wrong"})
    evicted, failed = cli("explain", "8.onnx").out, cli("explain", "16.onnx").out
    assert "has since been evicted" in evicted and "differs" not in evicted
    assert "it failed verification: element 3 is wrong" in failed and "differs" not in failed


def test_it_writes_nothing(cli):
    def contents():
        with closing(sqlite3.connect(home() / "farm.db")) as db:
            return list(db.iterdump())

    key = only_key(cli, scaled("a.onnx"))
    before = contents()
    for arguments in (["a.onnx"], [stack("b.onnx", 2)], [key], [key, "--show", "assembly"]):
        assert cli("explain", *arguments).code == 0
    assert contents() == before


def test_a_reader_may_explain_and_a_stranger_may_not(cli, remote, monkeypatch):
    monkeypatch.setenv("FARM_TOKEN", remote.token("bob", "read"))
    assert cli("explain", scaled("a.onnx")).code == 0
    assert remote.http.post("/explain").status_code == 401
    assert remote.http.get(f"/kernels/abcdef/{HOST}").status_code == 401


def test_scopes_are_those_that_submit_builds(cli):
    onnx.save(dense_model()[0], "m.onnx")
    answer = cli("explain", "m.onnx", "--dim", "rows=4", "--json").json
    main = [x for x in answer["scopes"] if not x["runs_once"]]
    assert [(x["nodes"], x["inputs"], x["reads"], x["boundary"]) for x in main] == [
        (["first", "squash"], ["x"], [], "a dense MatMul reads each of its elements many times"),
        (["second"], [], [0], "it is an output of the graph"),
    ]
    built = cli("submit", "m.onnx", "--dim", "rows=4", "--json").json["results"][0]["kernels"]
    assert {x["kernel"] for x in answer["findings"]} == {*built, "runner"}


def test_the_scopes_of_branches_are_shown(cli):
    def branch(op):
        result = helper.make_tensor_value_info(op, onnx.TensorProto.FLOAT, [4])
        return helper.make_graph([helper.make_node(op, ["x"], [op], name=f"in {op}")], op, [], [result])

    nodes = [
        helper.make_node("ReduceSum", ["x"], ["sum"], keepdims=0),
        helper.make_node("Less", ["sum", "k"], ["test"]),
        helper.make_node("If", ["test"], ["y"], then_branch=branch("Exp"), else_branch=branch("Tanh")),
    ]
    out = cli("explain", save("m.onnx", nodes, [4], k=0), "--svg", "m.svg").out
    assert "in Exp" in out and "in Tanh" in out and "it is a control op, or one reads it" in out


def test_a_tuned_schedule_is_shown_for_its_cpu_model(cli):
    key, compiler = (only_key(cli, write_kernel(Path("k.json"), 4096)), HOST), fingerprints.current().compiler
    tuned = encode_knobs([Knobs(lanes=4)])
    with closing(Database.in_folder(home())) as database, database.writing() as db:
        cache.add_tuned(db, compiler, "tuner", key, cache.Tuned(tuned, cache.Built(b"code", 1)))
        standing = schedules.Standing(tuned, compiler, 1, 2, 3, True)
        schedules.save(db, "other", key, standing, schedules.Kinship("", []), b"")
    shown = cli("explain", key[0], "--cpu-model", "other", "--show", "schedule").out
    assert f"tuned for {HOST}: {tuned}" in shown and "4 lanes" in shown
    assert "the default" in cli("explain", key[0], "--show", "schedule").out


def test_a_hundred_layers_stay_readable(cli):
    out = cli("explain", stack("m.onnx", 100), "--svg", "m.svg").out
    assert len(out.splitlines()) < 25
    assert "99 times, last at layer99/dense" in out
    texts = [x.text for x in ElementTree.parse("m.svg").iter()]
    assert "100 times" in texts and texts.count("MatMul, Tanh") == 1


@pytest.mark.parametrize("name", ["<script>a</script>", "[red]../x", "\"'&", "\x1b[2J\n\x01\ufffe"])
def test_names_stay_text(cli, name):
    out = cli("explain", scaled("m.onnx", name=name), "--svg", "m.svg").out
    shown = name if name.isprintable() else ascii(name)[1:-1]
    assert shown in out and all(map(str.isprintable, out.split("\n")))
    elements = list(ElementTree.parse("m.svg").iter())
    assert any(shown in (x.text or "") for x in elements)
    assert not any(x.tag.endswith("script") for x in elements)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["m.onnx", "--show", "ir"], 2, "--show applies to a key"),
        (["abcdef", "--svg", "x.svg"], 2, "apply to an input"),
        (["abcdef", "--against", "m.onnx"], 2, "two inputs, or two keys"),
        (["a" * 65], 2, "64 hex digits"),
        (["m.onnx", "--dim", "rows=1,2"], 2, "takes one graph"),
        (["m.onnx", "--dim", "cols=1"], 2, 'no input has a dimension "cols"'),
        (["m.onnx", "--against", "gone.onnx"], 1, "gone.onnx"),
        (["m.onnx", "--svg", "m.onnx/x.svg"], 1, "cannot write it"),
    ],
)
def test_wrong_use_is_put_into_words(cli, arguments, code, message):
    onnx.save(dense_model()[0], "m.onnx")
    result = cli("explain", *arguments)
    assert (result.code, message in result.err) == (code, True), result.err
