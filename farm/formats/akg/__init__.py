"""The reader and writer of MindSpore's AKG kernel JSON. One document is one fusion scope."""

from farm.formats.akg.document import decode
from farm.formats.akg.reader import read_kernel as read

__all__ = ["decode", "read"]
