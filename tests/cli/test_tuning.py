from contextlib import closing
from pathlib import Path

import onnx
import pytest

import farm
from farm.models.storage.database import Database
from farm.runtime.targets import cpu_model
from tests.tuning_inputs import HOST, assert_multiplies, matmul, store_winner


@pytest.fixture(autouse=True)
def model(cli):
    onnx.save(matmul(), "m.onnx")


def test_embedded_tuning_is_done_once(cli):
    first, second = (cli("submit", "m.onnx", "--tune-seconds", 0.2, "-o", x, "--json") for x in "ab")
    assert [(x.code, x.json["tuned"], x.json["tuning"]["untuned"]) for x in (first, second)] == [
        (0, 1, []),
        (0, 0, []),
    ]
    assert 0 < first.json["tuning"]["seconds"] <= first.json["tuning"]["default_seconds"]
    assert Path("a/m.farm").read_bytes() == Path("b/m.farm").read_bytes()
    assert_multiplies(farm.load("a/m.farm"))


@pytest.mark.parametrize("where", ["embedded", "remote"])
def test_every_way_to_an_artifact_gives_the_winner(cli, request, home, where):
    if where == "remote":
        (service := request.getfixturevalue("remote")).keep_building()
    early = cli("submit", "m.onnx", "-o", "default", "--json").json  # so the client's caches are warm
    farm.compile("m.onnx")
    [key] = early["results"][0]["kernels"]
    with closing(service.database if where == "remote" else Database.in_folder(home)) as database:
        winner = store_winner(database, key)

    submitted = cli("submit", "m.onnx", "-o", "submitted")
    assert (
        f"1 kernel tuned for {cpu_model()}: the timed kernels take 3 ms, down 25.0% from 4" in submitted.out
    )
    cli("fetch", early["batch"], "-o", "fetched")
    cli("lookup", "m.onnx", "-o", "found.farm")
    farm.compile("m.onnx").save("compiled.farm")
    bundle = Path("submitted/m.farm").read_bytes()
    assert winner in bundle
    for path in ("fetched/m.farm", "found.farm", "compiled.farm"):
        assert Path(path).read_bytes() == bundle
    assert_multiplies(farm.load("found.farm"))
    assert cli("lookup", key, "-o", "k.o", "--json").json["schedule"]
    assert Path("k.o").read_bytes() == winner

    cli("submit", "m.onnx", "--cpu-model", "another", "-o", "other")
    cli("lookup", "m.onnx", "--cpu-model", "another", "-o", "other.farm")
    for path in ("other/m.farm", "other.farm"):
        assert Path(path).read_bytes() == Path("default/m.farm").read_bytes() != bundle
    assert not cli("lookup", key, "--cpu-model", "another", "--json").json["schedule"]

    if where == "remote":
        path, headers = f"/artifacts/{key}/{HOST}", service.headers("bob", "read")
        assert service.http.get(path, params={"cpu": cpu_model()}, headers=headers).content == winner
        assert service.http.get(path, headers=headers).content != winner


def test_with_no_machine_of_that_model_the_batch_ends_and_says_so(cli, either_farm):
    result = cli("submit", "m.onnx", "--tune", "--cpu-model", "GenuineIntel-6-0")
    assert result.code == 0
    assert f"not tuned: no tune worker has the CPU model GenuineIntel-6-0 and runs {HOST}" in result.out


def test_a_cpu_model_is_its_vendor_family_and_model(cli):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    vendor, family, model = (
        next(line.split()[-1] for line in lines if line.startswith(f"{name}\t"))
        for name in ("vendor_id", "cpu family", "model")
    )
    assert cli("cpu-model").out == f"{vendor}-{family}-{model}\n"


@pytest.mark.parametrize(
    "arguments",
    [
        *(("submit", "m.onnx", "--tune-seconds", x) for x in ("0", "-1", "nan", "inf")),
        ("submit", "m.onnx", "--cpu-model", "AMD EPYC"),
        ("lookup", "m.onnx", "--cpu-model", ""),
        ("worker", "--tune", "--concurrency", "2"),
        ("worker", "--tune", "--kind", "build"),
    ],
)
def test_wrong_usage(cli, arguments):
    result = cli(*arguments)
    assert (result.code, result.out) == (2, "")
    assert "--tune" in result.err or "CPU model" in result.err


def test_a_named_cpu_model_is_told_when_nothing_is_tuned_for_it(cli):
    assert (
        "0 kernels tuned for mistyped-25-17" in cli("submit", "m.onnx", "--cpu-model", "mistyped-25-17").out
    )
    assert "tuned" not in cli("submit", "m.onnx", "--cpu-model", "host").out
