"""How a compiler is named.

Each back end has a fingerprint, and a compiler's name joins them: `CPU-GPU`. Batches, listings and requests
carry the name, because they may span back ends. An artifact, a schedule or a job has one target, and is
stored under the fingerprint of that target's back end.

A fingerprint ends with that of the back end's verifier, which tells whether two share verdicts.

A name of one part stands for every back end. Release 0.1 wrote such names, and a fingerprint is one too.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from sqlalchemy import ColumnElement

from farm.runtime.targets import BUILDABLE

BACKENDS = ("cpu", "gpu")  # stored names have this order, so a new back end goes last
VERIFIER_DIGITS = 6
_JOINT = "-"


def name(fingerprints: Mapping[str, str]) -> str:
    return _JOINT.join(fingerprints[backend] for backend in BACKENDS)


def fingerprints(compiler: str) -> list[str]:
    return compiler.split(_JOINT)


@lru_cache(maxsize=256)
def fingerprint(compiler: str, target: str) -> str:
    """The fingerprint that this compiler's work for a target is stored under."""
    parts = dict(zip(BACKENDS, fingerprints(compiler), strict=False))
    return parts.get(BUILDABLE[target].backend, compiler) if target in BUILDABLE else compiler


def share_verifier(one: str, other: str) -> bool:
    """Whether a verdict under one back end's fingerprint holds under the other, for the same bytes."""
    return one[-VERIFIER_DIGITS:] == other[-VERIFIER_DIGITS:]


def reported(compiler: str, stored: str, target: str) -> str:
    """The compiler's name if it uses a row with this fingerprint, or else the fingerprint.

    Clients compare the two fields for equality to tell whether an artifact is current.
    """
    return compiler if stored == fingerprint(compiler, target) else stored


def includes(compiler: ColumnElement[str], stored: ColumnElement[str]) -> ColumnElement[bool]:
    """In SQL: whether a stored fingerprint is a part of a compiler's name."""
    return (_JOINT + compiler + _JOINT).contains(_JOINT + stored + _JOINT)
