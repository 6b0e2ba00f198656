"""How a stored format gains a version or a feature, while its old data is still read.

Data carries a version, and may list the features that it requires. A reader refuses a version or a feature
that it lacks, in words, and ignores any other field that it does not know. A writer uses the oldest version
that can hold its data, so that older releases still read whatever needs nothing new. For example, with

    Format("plan format", readers={1: decode, 2: decode}, features={"state": 2})

a plan with state is written as version 2 with `"requires": ["state"]`, and any other plan as version 1.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from farm.errors import FarmError

Reader = TypeVar("Reader")
Value = TypeVar("Value")


class Unsupported(FarmError):
    """Data has a version or a feature that this release cannot read."""


@dataclass(frozen=True)
class Format(Generic[Reader]):
    name: str  # as messages call it
    readers: Mapping[int, Reader]  # by version; a released version is never removed
    features: Mapping[str, int] = field(default_factory=dict)  # the first version that may require each

    def __post_init__(self) -> None:
        # Release 0.1 reads version 1 without looking for required features, so it would skip their meaning.
        assert all(1 < version <= self.newest for version in self.features.values()), self.features

    @property
    def newest(self) -> int:
        return max(self.readers)

    def version_for(self, requires: Collection[str]) -> int:
        """The oldest version that can hold data which requires these features."""
        return max((self.features[name] for name in requires), default=min(self.readers))

    def reader(self, version: int, requires: Collection[str] = ()) -> Reader:
        if version not in self.readers:
            oldest = min(self.readers)
            known = f"version {oldest}" if oldest == self.newest else f"versions {oldest} to {self.newest}"
            raise Unsupported(
                f"it has version {version} of the {self.name}, but this kernel-farm reads {known}",
                hint="it is newer: upgrade kernel-farm" if version > self.newest else "make it again",
            )
        for name in requires:
            if name not in self.features or self.features[name] > version:
                raise Unsupported(
                    f'it requires the feature "{name}", which this kernel-farm does not know '
                    f"in version {version} of the {self.name}",
                    hint="it is newer: upgrade kernel-farm",
                )
        return self.readers[version]


class _Stamp(msgspec.Struct):
    version: int
    requires: tuple[str, ...] = ()


def read_json(format: Format[Callable[[bytes], Value]], data: bytes) -> Value:
    """Decode a JSON object with the reader for its `version` and `requires` fields."""
    stamp = msgspec.json.decode(data, type=_Stamp)
    return format.reader(stamp.version, stamp.requires)(data)
