"""Digests of source files that ignore comments, docstrings and layout, and a memo of them."""

from __future__ import annotations

import ast
import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from farm.runtime.files import replacing

_LLVM_TOKEN = re.compile(rb';[^\r\n]*|("[^"]*"|[-\w$.%@!#]+|\S)')  # a comment matches outside the group
_MEMO_ENTRIES = 500  # enough for a few versions that share a home
_CHECKSUM_BYTES = 16
_READER = xxh3_128_digest(Path(__file__).read_bytes())  # an entry is valid only for the code that made it


class Summary(NamedTuple):
    digest: str
    imports: list[str]  # `from a import b` is "a.b", and `from . import b` is ".b"


def summarise(text: bytes, suffix: str) -> Summary:
    """The digest and the imports of a Python or an LLVM IR file."""
    imports: list[str] = []
    if suffix == ".ll":
        code = b" ".join(filter(None, _LLVM_TOKEN.findall(text)))
    else:
        code = _spell(ast.parse(text), imports).encode()
    return Summary(hashlib.sha256(code).hexdigest(), imports)


def _spell(node: object, imports: list[str]) -> str:
    """A syntax tree as text that, unlike `ast.dump`, is the same in every Python. Also collects imports."""
    if isinstance(node, list):
        return f"[{','.join([_spell(x, imports) for x in node if not _does_nothing(x)])}]"
    if not isinstance(node, ast.AST):
        return ascii(node)  # `repr` depends on the version of Unicode
    if isinstance(node, ast.Name):
        return f"${node.id}"
    if isinstance(node, ast.Constant):
        return f"#{node.value!a}"
    if isinstance(node, ast.JoinedStr):
        return _spell_f_string(node, imports)
    if isinstance(node, ast.Import):
        imports += (x.name for x in node.names)
    elif isinstance(node, ast.ImportFrom):
        parent = "." * node.level + (f"{node.module}." if node.module else "")
        imports += (parent + x.name for x in node.names)
    # A new Python adds fields, which are empty in code that an older one can parse. Empty ones are left out.
    fields = [
        f"{name}={text}"
        for name in node._fields
        if name != "ctx" and (text := _spell(getattr(node, name, None), imports)) not in ("None", "[]")
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _does_nothing(node: object) -> bool:
    """A docstring, or the `pass` or `...` that takes its place."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _spell_f_string(node: ast.JoinedStr, imports: list[str]) -> str:
    """Parsers differ in how they cut up the literal text, and in whether they wrap text that stands alone."""
    parts = []
    for is_text, run in groupby(node.values, lambda x: isinstance(x, ast.Constant)):
        if not is_text:
            parts += [_spell(x, imports) for x in run]
        elif text := "".join(str(x.value) for x in run if isinstance(x, ast.Constant)):
            parts.append(f"#{text!a}")
    return "+".join(parts) or "#''"


class Memo:
    """Summaries that are kept in files, because parsing takes longer than a cached submit.

    An entry's key is a hash of the source's bytes, so it is never stale. Any file may be missing, damaged or
    read-only, and each is replaced whole, so processes can share them.
    """

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self._stored = {path: _load(path) for path in paths}
        self._used: dict[str, Summary] = {}

    def summary(self, text: bytes, suffix: str) -> Summary:
        key = xxh3_128_hexdigest(_READER + text) + suffix
        if key not in self._used:
            found = (entries[key] for entries in self._stored.values() if key in entries)
            self._used[key] = next(found, None) or summarise(text, suffix)
        return self._used[key]

    def save(self) -> None:
        for path, entries in self._stored.items():
            if self._used.keys() <= entries.keys():
                continue
            older = [(key, x) for key, x in entries.items() if key not in self._used]
            data = msgspec.json.encode(self._used | dict(older[:_MEMO_ENTRIES]))
            with suppress(OSError), replacing(path) as file:
                file.write(xxh3_128_digest(data) + data)


def _load(path: Path) -> dict[str, Summary]:
    with suppress(OSError, msgspec.DecodeError):
        stored = path.read_bytes()
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == xxh3_128_digest(data):
            return msgspec.json.decode(data, type=dict[str, Summary])
    return {}
