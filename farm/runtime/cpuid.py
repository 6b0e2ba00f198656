"""The x86 features that NumPy does not list, read with the CPUID instruction."""

from __future__ import annotations

from ctypes import CFUNCTYPE, c_uint32
from functools import cache

from farm.runtime.libc import CodePages

# push rbx; mov eax, edi; mov ecx, esi; cpuid; pop rbx; ret
_CPUID = bytes.fromhex("53 89f8 89f1 0fa2 5b c3")
_EXTENDED_FEATURES = 7
_AVX_VNNI = 1 << 4


def eax(leaf: int, subleaf: int) -> int:
    pages = CodePages(_CPUID)
    return int(CFUNCTYPE(c_uint32, c_uint32, c_uint32)(pages.address)(leaf, subleaf))


@cache
def has_avx_vnni() -> bool:
    # Leaf 0 gives the last leaf, and subleaf 0 the last subleaf. What lies beyond them is undefined.
    is_defined = eax(0, 0) >= _EXTENDED_FEATURES and eax(_EXTENDED_FEATURES, 0) >= 1
    return is_defined and bool(eax(_EXTENDED_FEATURES, 1) & _AVX_VNNI)
