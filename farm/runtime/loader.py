"""Maps artifacts into executable memory: as much of an ELF linker as call-free objects need."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from farm.errors import FarmError
from farm.runtime.libc import CodePages
from farm.runtime.memory import ALIGNMENT, aligned
from farm.runtime.relocations import relocate
from farm.runtime.targets import Target, best_target

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER = struct.Struct("<18xH20xQ12xH2x")  # the machine, and the offset and number of the section headers
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")  # name, section, offset in the section
_RELOCATION = struct.Struct("<QIIq")  # offset in the section, type, symbol, addend

_MACHINES = {"x86_64": 62, "aarch64": 183}
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_RELA = 1, 2, 4
_SHF_WRITE, _SHF_ALLOC = 1, 2
_SHN_UNDEF = 0


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Symbol(NamedTuple):
    name: str
    section: int
    offset: int


class _Object:
    def __init__(self, data: bytes) -> None:
        if not data.startswith(_MAGIC) or len(data) < _HEADER.size:
            raise FarmError("the artifact is not a 64-bit ELF object")
        self.data = data
        self.machine, start, count = _HEADER.unpack_from(data)
        if start + count * _SECTION.size > len(data):
            raise FarmError("the artifact is truncated")
        self.sections = [
            _Section(*_SECTION.unpack_from(data, start + n * _SECTION.size)) for n in range(count)
        ]
        (table,) = self.of_type(_SHT_SYMTAB)
        names = self.contents(self.sections[table.link])
        self.symbols = [
            _Symbol(names[name : names.index(0, name)].decode(), section, offset)
            for name, section, offset in _SYMBOL.iter_unpack(self.contents(table))
        ]
        self.undefined = [name for name, section, _ in self.symbols if name and section == _SHN_UNDEF]

    def of_type(self, kind: int) -> Iterator[_Section]:
        return (section for section in self.sections if section.type == kind)

    def contents(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def link(self, image: bytearray) -> dict[str, int]:
        """Append the code and constants to `image`, and give each symbol's offset there."""
        starts = {}
        for n, section in enumerate(self.sections):
            if section.flags & _SHF_WRITE:
                raise FarmError("the artifact has writable data, which no kernel may have")
            if section.type == _SHT_PROGBITS and section.flags & _SHF_ALLOC:
                starts[n] = aligned(len(image), max(section.alignment, ALIGNMENT))
                image += bytes(starts[n] - len(image)) + self.contents(section)
        for table in self.of_type(_SHT_RELA):
            if table.info not in starts:  # unwinding tables
                continue
            for offset, kind, index, addend in _RELOCATION.iter_unpack(self.contents(table)):
                symbol, place = self.symbols[index], starts[table.info] + offset
                relocate(image, place, kind, starts[symbol.section] + symbol.offset + addend)
        return {name: starts[section] + offset for name, section, offset in self.symbols if section in starts}


def undefined_symbols(artifact: bytes) -> list[str]:
    """What an object needs from elsewhere. One that needs anything cannot be loaded."""
    return _Object(artifact).undefined


def link(artifact: bytes, image: bytearray) -> dict[str, int]:
    """Append an artifact to an image that will start on a page, and give its symbols' offsets."""
    return _Object(artifact).link(image)


def link_all(artifacts: Iterable[bytes], target: Target) -> tuple[bytes, list[dict[str, int]]]:
    """An image of the artifacts, and the offsets of each one's symbols."""
    image, symbols = bytearray(), []
    for artifact in map(_Object, artifacts):
        if artifact.machine != _MACHINES[target.architecture]:
            raise FarmError(f"the artifact is for ELF machine {artifact.machine}, not for {target.name}")
        if artifact.undefined:
            raise FarmError(f"the artifact needs the undefined symbols {', '.join(artifact.undefined)}")
        symbols.append(artifact.link(image))
    return bytes(image), symbols


class Image:
    """Artifacts in one executable mapping, which lasts as long as this object does."""

    def __init__(self, artifacts: Iterable[bytes], target: Target) -> None:
        best_target([target.name])
        image, self._symbols = link_all(artifacts, target)
        self._pages = CodePages(image)

    def address(self, artifact: int, symbol: str) -> int:
        """Where a symbol is, of the artifact at this position."""
        return self._pages.address + self._symbols[artifact][symbol]
