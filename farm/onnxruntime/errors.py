"""Errors under ONNX Runtime's names, so that the programs which catch those go on working."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from farm.errors import FarmError


class _Renamed(FarmError):
    @classmethod
    def of(cls, error: FarmError) -> Self:
        return cls(**error.fields())


class Fail(_Renamed, RuntimeError):
    """The model cannot be compiled."""


class InvalidArgument(_Renamed, ValueError):
    """An input or the name of an output is wrong."""


class InvalidProtobuf(_Renamed):
    pass


class NoSuchFile(_Renamed):
    pass


class Lacking(FarmError, AttributeError):
    """As an AttributeError, it lets `hasattr` probe for a feature."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f'farm.onnxruntime has no "{name}"',
            hint='Kernel Farm\'s guide "Replace ONNX Runtime" lists what it has',
        )


class Partial:
    """A class that has only a part of its namesake's interface."""

    __slots__ = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            raise Lacking(f"{type(self).__name__}.{name}")
