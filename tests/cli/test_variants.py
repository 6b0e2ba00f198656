"""A variant is an artifact like any other, for the clients that ask for it."""

import os
from contextlib import closing
from pathlib import Path

import msgspec
import onnx
import pytest

from farm.client.inputs import Variant
from farm.client.submission import request_for
from farm.models import cache
from farm.models.storage.database import Database
from farm.runtime.bundle import Bundle
from farm.runtime.targets import target_named, variants_of
from farm.workers import fingerprints
from tests.batch_inputs import dense_model
from tests.integer_model import integer_model

# No worker here runs it, whatever the CPU is.
TARGET = "x86-64-v3" if target_named("host").name == "aarch64" else "aarch64"
[VARIANT] = (x.name for x in variants_of(TARGET))


@pytest.fixture
def submit(cli):
    integer_model("m.onnx")
    return lambda *options: cli("submit", "m.onnx", "--target", TARGET, "--json", *options).json


def varied(path):
    """The one kernel that a bundle has a variant of."""
    [key] = Bundle.read(path).code[VARIANT].kernels
    return key


def test_a_bundle_holds_the_variant_of_the_kernel_that_gains(cli, either_farm, submit):
    first, second = submit("--verify", "-o", "first"), submit("-o", "second")
    assert first["unverified_by_target"] == {TARGET: 2, VARIANT: 1}
    assert [(x["kernels"], x["built"]) for x in (first, second)] == [(3, 3), (3, 0)]
    key, code = varied("first/m.farm"), Bundle.read("first/m.farm").code
    assert sorted(first["results"][0]["kernels"]) == sorted(code[TARGET].kernels)
    assert code[VARIANT].kernels[key] != code[TARGET].kernels[key]

    cli("fetch", first["batch"], "-o", "fetched")
    cli("lookup", "m.onnx", "--target", TARGET, "-o", "found.farm")
    for path in ("second/m.farm", "fetched/m.farm", "found.farm"):
        assert Path(path).read_bytes() == Path("first/m.farm").read_bytes()
    for target in (TARGET, VARIANT):
        cli("lookup", key, "--target", target, "-o", "k.o")
        assert Path("k.o").read_bytes() == code[target].kernels[key]

    assert cli("explain", "m.onnx", "--target", TARGET).out.count(f"variant  {VARIANT}, a hit") == 1
    listing = cli("explain", key, "--target", VARIANT, "--show", "assembly").out
    assert "sdot" in listing or "vpdpbusd" in listing


def test_a_float_model_has_no_trace_of_variants(cli):
    onnx.save(dense_model()[0], "m.onnx")
    assert cli("submit", "m.onnx", "--target", TARGET, "-o", ".").code == 0
    assert list(Bundle.read("m.farm").code) == [TARGET]
    assert b"variant" not in Path("m.farm").read_bytes()


def test_a_variant_that_failed_verification_is_not_served(cli, home, submit):
    submit("-o", ".")
    key = varied("m.farm")
    with closing(Database.in_folder(home)) as database, database.writing() as db:
        cache.add_verdicts(db, fingerprints.current().compiler, {(key, VARIANT): "it saturates"})
    again = submit("-o", ".")
    assert (again["state"], again["cached"], again["failed"]) == ("done", 2, 1)
    assert list(Bundle.read("m.farm").code) == [TARGET]
    assert cli("lookup", key, "--target", VARIANT).code == 1
    assert "it failed verification: it saturates" in cli("explain", "m.onnx", "--target", TARGET).out


def test_a_variant_is_exported_purged_warmed_and_collected(cli, submit):
    def is_cached():
        return cli("lookup", key, "--target", VARIANT).code == 0

    submit("-o", ".")
    key = varied("m.farm")
    cli("cache", "export", "all.cache")
    for restore in (["import", "all.cache"], ["warm"]):
        cli("cache", "purge", key)
        assert not is_cached()
        cli("cache", *restore)
        assert is_cached()
    assert cli("cache", "verify", "--rebuild").code == 0
    assert is_cached()
    cli("cache", "gc", "--max-size", "0")
    assert not is_cached()


def test_a_request_gets_variants_only_if_it_asks(remote, submit):
    def targets(path):
        report = remote.http.get(path, headers=headers).json()
        return {x["target"] for x in report["listing"]["artifacts"]}, report["counts"]["kernels"]

    headers, host = remote.headers("bob", "submit"), target_named("host").name
    remote.http.post(f"{remote.url}/sign-in", data={"token": os.environ["FARM_TOKEN"]})
    request = request_for([Variant.read(Path("m.onnx"), {})], [TARGET], None)
    for batch, asks in (("plain", False), ("asking", True)):
        body = msgspec.json.encode(msgspec.structs.replace(request, cpu_variants=asks))
        assert remote.http.put(f"/batches/{batch}", content=body, headers=headers).is_success
        remote.build()
        page = remote.http.get(f"{remote.url}/batches/{batch}/inputs/0").text
        assert page.count(VARIANT) == asks
    baseline = {host, TARGET}, 2
    assert targets("/batches/plain/report?cpu_variants=true") == targets("/batches/asking/report") == baseline
    assert targets("/batches/asking/report?cpu_variants=true") == ({host, TARGET, VARIANT}, 3)
