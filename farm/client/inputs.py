"""Reading what the user names: one variant for each input and set of dimensions."""

from __future__ import annotations

import difflib
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import quote

from msgspec import UNSET

from farm import formats
from farm.errors import FarmError, UsageError, contained, located
from farm.formats import DEFAULTS, Dims, Options, Source
from farm.formats.input_dims import declared_name
from farm.ir import Array
from farm.ir.dim_text import dim_text
from farm.ir.dims import substitute
from farm.ir.document import encode, positional_symbols
from farm.runtime.plan import Signature

# The sizes or ranges to build each dimension for.
DimChoices: TypeAlias = Mapping[str, Sequence[int | tuple[int, int]]]


@dataclass
class Variant:
    """An input at one set of dimensions: a graph, or the error that reading it gave."""

    input: Any  # whatever `formats.read` takes
    dims: Dims
    error: FarmError | None = None
    options: Options = DEFAULTS
    document: bytes = b""
    one_scope: bool = False
    title: str = ""
    signature: Signature = field(default_factory=lambda: Signature((), (), ()))
    dim_names: frozenset[str] = frozenset()
    source: Source | None = None  # it may hold the weights, so only a batch's last variant keeps it

    @classmethod
    def read(cls, input: Any, dims: Dims, options: Options = DEFAULTS) -> Variant:
        variant = cls(input, dims, options=options)
        try:
            with located(source=variant.path), contained():
                variant.source = source = formats.read(input, dims, options)
                variant.document = encode(source.graph, labels=True)
        except FarmError as error:
            # A copy, as the old one's traceback holds on to the whole model.
            return cls(input, dims, copy(error))
        variant.signature = _signature(source)
        variant.one_scope, variant.title, variant.dim_names = source.one_scope, source.title, source.dim_names
        variant.dims = {name: size for name, size in dims.items() if name in source.dim_names}
        return variant

    @property
    def path(self) -> str | None:
        return str(self.input) if isinstance(self.input, Path) else None

    def weight(self, index: int) -> Array:
        """A weight's value. The input is read again if `source` was set to None to free its memory."""
        if self.source is None:
            source = formats.read(self.input, self.dims, self.options)
            if encode(source.graph, labels=True) != self.document:
                raise FarmError("the file changed while it was being compiled", hint="submit it again")
            self.source = source
        return self.source.weight(index)


def _signature(source: Source) -> Signature:
    graph, numbered = source.graph, positional_symbols(source.graph)
    return Signature(
        tuple(declared_name(symbol) for symbol in graph.symbols),
        tuple(x.name for x in graph.inputs),
        source.output_names,
        source.complex_names,
        unused_inputs=source.unused_inputs or UNSET,
        state=source.state or UNSET,
        reasons=source.reasons or UNSET,
        ranks={name: dim_text(substitute(rank, numbered)) for name, rank in source.ranks} or UNSET,
    )


def read_variants(
    arguments: Sequence[Path], choices: DimChoices, options: Options = DEFAULTS
) -> list[Variant]:
    variants = find_variants(arguments, choices, options)
    check_dim_names(variants, choices)
    return variants


def find_variants(
    arguments: Sequence[Path], choices: DimChoices, options: Options = DEFAULTS
) -> list[Variant]:
    """The variants of these files and folders. An unreadable input is a variant with an error."""
    variants: list[Variant] = []
    found: dict[Path, list[Variant]] = {}
    for argument in arguments:
        has_input = False
        for path in formats.find_inputs(argument):
            if (key := _absolute(path)) not in found:
                found[key] = []
                for variant in _read_each(path, choices, options):
                    if path == argument or not _is_passed_over(variant, path, argument):
                        if variants:
                            variants[-1].source = None
                        variants.append(variant)
                        found[key].append(variant)
            has_input = has_input or bool(found[key])
        if not has_input:
            error = FarmError("it holds no ONNX model and no kernel JSON", source=str(argument))
            variants.append(Variant(argument, {}, error))
    return variants


def _is_passed_over(variant: Variant, path: Path, folder: Path) -> bool:
    is_unrelated = isinstance(variant.error, formats.UnrelatedFile)
    return is_unrelated or (variant.error is not None and formats.is_clutter(path, folder))


def _read_each(path: Path, choices: DimChoices, options: Options) -> Iterator[Variant]:
    """One variant for each combination of the dimensions that this input has, and each error once."""
    names: Collection[str] = choices
    seen: set[object] = set()
    for sizes in itertools.product(*choices.values()):
        dims = {name: size for name, size in zip(choices, sizes, strict=True) if name in names}
        if tuple(dims.items()) in seen:
            continue
        variant = Variant.read(path, dims, options)
        if not variant.error:
            names = variant.dim_names
        if str(variant.error) not in seen or not variant.error:
            yield variant
        seen |= {tuple(variant.dims.items()), str(variant.error)}


def check_dim_names(variants: Sequence[Variant], names: Iterable[str]) -> None:
    if any(variant.error for variant in variants):
        return  # a name may belong to an input that could not be read
    known = sorted({name for variant in variants for name in variant.dim_names})
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1) or [x for x in known if x.startswith(name)]
            shown = sorted(known, key=lambda x: x.rpartition(".")[2].isdigit())
            listed = ", ".join(shown[:12]) + ", ..." * (len(shown) > 12)
            raise UsageError(
                f'no input has a dimension "{name}"',
                source=variants[0].path if len({variant.path for variant in variants}) == 1 else None,
                details=[f"the dimensions are {listed}"] if known else [],
                hint=f"did you mean {close[0]}?" if close else None,
            )


def bundle_paths(arguments: Sequence[Path], variants: Sequence[Variant], choices: DimChoices) -> list[Path]:
    """A distinct relative path for each variant, mirroring the inputs below their common folder."""
    root = os.path.commonpath([_absolute(x) if os.path.isdir(x) else _absolute(x).parent for x in arguments])
    inputs = [_absolute(variant.input).relative_to(root) for variant in variants]
    stems = Counter(path.parent / path.stem for path in set(inputs))
    paths: dict[Path, None] = {}
    for path, variant in zip(inputs, variants, strict=True):
        name = path.stem if stems[path.parent / path.stem] == 1 else path.name
        for dim, size in sorted(variant.dims.items()):
            if len(choices[dim]) > 1:
                name += f".{quote(dim, safe='')}={size if isinstance(size, int) else f'{size[0]}-{size[1]}'}"
        candidates = (path.parent / f"{name}{f'.{n}' * (n > 1)}.farm" for n in itertools.count(1))
        paths[next(candidate for candidate in candidates if candidate not in paths)] = None
    return list(paths)


def _absolute(path: Path) -> Path:
    """An absolute path without `..`. Links are not resolved, since bundles mirror the user's paths."""
    return Path(os.path.normpath(path.absolute()))
