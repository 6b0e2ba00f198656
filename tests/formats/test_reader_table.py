import re
import sys
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import farm
from farm import formats

GUIDE = Path(__file__).parents[2] / "docs" / "contributing" / "adding-a-reader.md"


def add_reader(monkeypatch, row, read):
    monkeypatch.setitem(sys.modules, row.module, SimpleNamespace(read=read))
    monkeypatch.setattr(formats, "READERS", (*formats.READERS, row))


def test_a_row_is_all_that_a_reader_needs(monkeypatch, tmp_path):
    row = formats.Reader(
        "toy", (".toy",), magic=(b"TOY",), json_keys=("toy",), classes=("fractions.Fraction",)
    )
    add_reader(monkeypatch, row, lambda input, dims: ("read", input))
    (binary := tmp_path / "a.toy").write_bytes(b"TOY\xff")
    (text := tmp_path / "b.toy").write_text('{"toy": 1}')
    assert formats.find_inputs(tmp_path) == [binary, text]
    given = [binary, text, {"toy": 2}, Fraction(1, 2)]
    passed = [binary, {"toy": 1}, {"toy": 2}, Fraction(1, 2)]
    assert [formats.read(x, {}) for x in given] == [("read", x) for x in passed]
    assert formats.read_description(text) is None


def test_an_object_that_no_reader_takes_is_refused():
    with pytest.raises(farm.FarmError, match="not Fraction"):
        formats.read(Fraction(1, 2), {})


def test_the_example_in_the_guide_runs(monkeypatch):
    module, row, use = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    names = {"farm": farm, "np": np}
    exec(module, names)
    add_reader(monkeypatch, eval(row, vars(formats))[0], names["read"])
    exec(use, names)
    assert names["y"].tolist() == [-2, -3]
