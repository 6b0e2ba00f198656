"""The table of what was ported from MindSpore names real code, and leaves out no function."""

import pkgutil
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "contributing" / "porting.md").read_text()


def exists(symbol):
    try:
        pkgutil.resolve_name(symbol)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_symbol_exists():
    symbols = re.findall(r"`(farm\.[\w.]+)`", PAGE)
    assert symbols
    assert [symbol for symbol in symbols if not exists(symbol)] == []


def test_every_test_exists():
    tests = re.findall(r"\[`(test_\w+)`\]\(\.\./\.\./(tests/[\w/]+\.py)\)", PAGE)
    assert len(tests) == len(re.findall(r"\btest_\w+`", PAGE)) > 0
    assert [name for name, file in tests if f"def {name}(" not in (ROOT / file).read_text()] == []


def test_every_function_has_a_row(shared):
    behaviour = (shared / "mindspore" / "behaviour.md").read_text()
    # Functions and classes have two or more capitalised words. These are not functions, but look alike.
    values = {"SocInfo", "ElemWise", "PureBroadcast", "CommReduce", "DefaultFormat"}
    functions = set(re.findall(r"`([A-Z][a-z]+[A-Z]+[a-z][A-Za-z]*)`", behaviour)) - values
    op_cells = re.findall(r"^\| (.*?) \|", behaviour.partition("| Op (inputs; attrs)")[2], re.MULTILINE)
    expanded = {name for cell in op_cells for name in re.findall(r"(?<!its )\b[A-Z]\w+", cell)}
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", PAGE, re.MULTILINE))
    assert {"GenJson", "ExpandDimsInferShape"} <= functions
    assert {"GeLU", "FillV2"} <= expanded
    assert (functions | expanded) - set(re.findall(r"\w+", first_cells)) == set()
