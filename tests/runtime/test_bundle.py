import os
from dataclasses import replace

import numpy as np
import pytest

from farm.errors import FarmError
from farm.runtime.code import Code
from farm.runtime.program import Program, load
from farm.runtime.targets import TARGETS
from tests.runtime.programs import HOST, bundle, code, launch

X = {"x": np.arange(3)}


def biased(*weights):
    return bundle(
        [launch("add", "i0 w0 o0", 3)], {"x": [3]}, {"z": [3]}, weights=list(map(np.array, weights))
    )


@pytest.fixture
def path(tmp_path):
    Program(biased([10, 20, 30], 7, np.zeros((0, 2), np.int64))).save(tmp_path / "p.farm")
    return tmp_path / "p.farm"


def test_a_program_outlives_its_file_being_replaced(path):
    program, before = load(path), path.read_bytes()
    program.save(path)
    assert path.read_bytes() == before
    biased([1, 1, 1]).write(path)
    assert program.run(X)["z"].tolist() == [10, 21, 32]
    assert load(path).run(X)["z"].tolist() == [1, 2, 3]
    assert list(path.parent.iterdir()) == [path]


def test_equal_tensors_are_stored_once_and_order_changes_no_byte(path):
    saved = biased(*[np.arange(10_000)] * 3)
    codes = {name: code(target) for name, target in TARGETS.items() if not target.is_gpu}
    replace(saved, code=codes).write(path)
    first = path.read_bytes()
    assert first.count(np.arange(10_000).tobytes()) == 1
    backwards = {k: Code(v.runner, dict(reversed(v.kernels.items()))) for k, v in reversed(codes.items())}
    replace(saved, code=backwards).write(path)
    assert path.read_bytes() == first


def test_the_best_target_is_chosen(path):
    others = {name: code(x) for name, x in TARGETS.items() if not x.is_gpu} | {"a-future-target": code()}
    replace(biased([1, 1, 1]), code=others | {HOST.name: code()}).write(path)
    assert load(path).run(X)["z"].tolist() == [1, 2, 3]
    assert load(path).target == HOST.name


def test_a_program_for_another_machine_saves_but_does_not_run(path):
    program = Program(replace(biased([1, 1, 1]), code={"riscv64": code()}))
    program.save(path)
    for attempt in (lambda: program.run(X), lambda: load(path)):
        with pytest.raises(FarmError, match=f"built for riscv64, but this machine runs {HOST.name}"):
            attempt()


def test_every_flipped_byte_and_every_truncation_is_refused(path):
    data = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for n, byte in enumerate(data):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << n % 8]), n)
            with pytest.raises(FarmError, match=r"p\.farm"):
                load(path)
            os.pwrite(file.fileno(), bytes([byte]), n)
        for size in range(len(data) - 1, 0, -37):
            file.truncate(size)
            with pytest.raises(FarmError, match="truncated"):
                load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b'{"op_desc": []}', "not a bundle"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:8] + b"\x09" + data[9:], "(?s)version 9 of the bundle format.*upgrade"),
        (lambda data: data[:12] + b"\x09" + data[13:], "version 9 of the calling convention"),
    ],
)
def test_other_files_are_explained(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(FarmError, match=message):
        load(path)


def test_bad_paths_are_explained(path):
    for bad in (path.parent, path.parent / "missing" / "p.farm", path / "p.farm", None, "a\0"):
        for action in (load, load(path).save):
            with pytest.raises(FarmError, match="bundle"):
                action(bad)
