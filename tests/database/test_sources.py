import ast
import io
import keyword
import random
import tokenize
from pathlib import Path

import pytest

import farm
from farm.workers import sources
from farm.workers.sources import Memo, summarise

ROOT = Path(farm.__file__).parent


def digest(text, suffix=".py"):
    return summarise(text.encode(), suffix).digest


@pytest.mark.parametrize(
    ("suffix", "one", "other"),
    [
        (".py", "", '"""A docstring."""'),
        (".py", "class A: pass", 'class A:\n\t"""A docstring."""'),
        (".py", "f(a, b)", "f(\r\n  (a),  # why\r\n\r\n  b,\r\n)"),
        (".py", "x = 'ab', 16", 'x = (u"a" "\\x62", 0x1_0)'),
        (".py", "x = f'a{b}cd'", 'x = "a" f"{ b }c" "d" ""'),
        (".py", "x = 'a'", "x = f'a'"),
        (".ll", "%a = add i64 1, 2", '; one " quote\n\n  %a=add  i64 1 ,\n 2 ; why'),
    ],
)
def test_spelling_changes_no_digest(suffix, one, other):
    assert digest(one, suffix) == digest(other, suffix)


@pytest.mark.parametrize(
    ("suffix", "one", "other"),
    [
        (".py", "x = 'a # b'", "x = 'a # c'"),
        (".py", "x = '''\n# a\n'''", "x = '''\n# b\n'''"),
        (".py", "x = f'{a:#x}'", "x = f'{a:#o}'"),
        (".py", "x = f'{a}'", "x = f'{a!r}'"),
        (".py", "x = f'{a=}'", "x = f'{a = }'"),
        (".py", "x = f'{a}'", "x = '{a}'"),
        (".py", "if a:\n  b()\n  c()", "if a:\n  b()\nc()"),
        (".py", "x = a[b]", "x = a[b,]"),
        (".py", "x = 1", "x = 1.0"),
        (".py", "x: int", "x: int = None"),
        (".py", "x = {**a}", "x = {None: a}"),
        (".py", "def f(*, a): ...", "def f(*, a=None): ..."),
        (".ll", 'c"a ; b"', 'c"a ; c"'),
        (".ll", 'c"a b"', 'c"a  b"'),
        (".ll", "i64 1 ; why\nret", "i64 1 ; why ret"),
    ],
)
def test_meaning_changes_the_digest(suffix, one, other):
    assert digest(one, suffix) != digest(other, suffix)


def test_every_python_gives_the_same_digest():
    text = """
@cache
def f(a, /, *b, c=None, **d) -> int:
    match a:
        case [1, *rest] | {"k": rest} if rest:
            return f"é\\U0001fae9{a!r:>{c}}{b:x}{c:}{d = }" "" f"{{{a:{b}{c}}}}" + rb"\\0".hex()
class A(B, x=1e100):
    y: int = lambda: [z async for z in a[1:, ...]]
"""
    assert digest(text)[:16] == "d8985cf84e701d2a"


@pytest.mark.parametrize("seed", range(12))
def test_comments_never_change_a_digest_and_edits_of_tokens_do(seed):
    rng = random.Random(seed)
    text = rng.choice([x for x in sorted(ROOT.glob("compiler/*/*.py")) if x.stat().st_size > 999]).read_text()
    tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))

    def inserted(edits):
        lines = text.splitlines(keepends=True)
        for (row, column), extra in sorted(edits, reverse=True):
            lines[row - 1] = lines[row - 1][:column] + extra + lines[row - 1][column:]
        return digest("".join(lines))

    comments = ["\n", "  # it's", '# """', "\n\n      # x = 1 \\", "# {é}"]
    ends = [x.start for x in tokens if x.type in (tokenize.NEWLINE, tokenize.NL)]
    assert inserted((end, rng.choice(comments)) for end in ends) == digest(text)
    assert digest(ast.unparse(ast.parse(text))) == digest(text)
    words = [x for x in tokens if x.string.isdigit() or x.type == tokenize.NAME]
    words = [x for x in words if not keyword.iskeyword(x.string) and not keyword.issoftkeyword(x.string)]
    for word in rng.sample([x for x in words if x.string not in ("0", "r")], 4):
        assert inserted([(word.end, "1")]) != digest(text), word


@pytest.fixture
def parsed(monkeypatch):
    texts = []
    monkeypatch.setattr(sources, "summarise", lambda *x: texts.append(x[0]) or summarise(*x))
    return texts


def remembered(paths, text):
    memo = Memo(paths)
    summary = memo.summary(text, ".py")
    memo.save()
    return summary


def test_a_memo_parses_each_text_once_and_either_copy_is_enough(tmp_path, parsed):
    first, second, unwritable = tmp_path / "a", tmp_path / "b", tmp_path / "no folder" / "c"
    for paths in ([first], [unwritable, first, second], [second, unwritable]):
        for text in (b"import a", b"import b"):
            assert remembered(paths, text) == summarise(text, ".py")
    assert parsed == [b"import a", b"import b"]


def test_a_damaged_memo_or_one_from_other_code_is_not_believed(tmp_path, parsed, monkeypatch):
    path = tmp_path / "memo"
    summary = remembered([path], b"x = 1")
    path.write_bytes(path.read_bytes().replace(summary.digest.encode(), b"0" * 64))
    assert remembered([path], b"x = 1") == summary
    monkeypatch.setattr(sources, "_READER", b"other")
    remembered([path], b"x = 1")
    assert len(parsed) == 3
