"""The reader and writer of MindSpore's TBE fusion JSON. One document is one fusion scope."""

from farm.formats.tbe.document import decode
from farm.formats.tbe.reader import read_fusion as read

__all__ = ["decode", "read"]
