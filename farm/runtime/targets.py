"""What we build for, and which of it this machine runs."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

from farm.errors import FarmError
from farm.ir.target import DotProduct, Target

__all__ = [
    "BUILDABLE",
    "TARGETS",
    "VARIANTS",
    "Target",
    "baseline_of",
    "best_target",
    "cpu_model",
    "missing_features",
    "runnable_targets",
    "runnable_variants",
    "target_named",
    "variants_of",
]

_V2 = ("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT")
_V3 = (*_V2, "AVX", "AVX2", "FMA3", "F16C")
_V4 = (*_V3, "AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL")

_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")  # x86's, then Arm's

_PMADDWD = ("x86.sse2.pmadd.wd", "x86.avx2.pmadd.wd", "x86.avx512.pmaddw.d.512")
_PMADDUBSW = ("x86.ssse3.pmadd.ub.sw.128", "x86.avx2.pmadd.ub.sw", "x86.avx512.pmaddubs.w.512")
_VNNI = DotProduct(
    depth=4, intrinsics=tuple(f"x86.avx512.vpdpbusd.{bits}" for bits in (128, 256, 512)), accumulates=True
)
_SDOT = DotProduct(depth=4, intrinsics=("aarch64.neon.sdot",), accumulates=True, is_signed=True)
# pmaddubsw saturates at 16 bits, so full bytes are widened and go through pmaddwd instead.
_X86_DOTS = (
    DotProduct(depth=4, intrinsics=_PMADDUBSW, bits=7, widened_by=_PMADDWD),
    DotProduct(depth=2, intrinsics=_PMADDWD),
)

_x86 = partial(Target, backend="cpu", triple="x86_64-unknown-linux-gnu", dot_products=_X86_DOTS)
# PTX 7.8 is the first with sm_90, and drivers from CUDA 11.8 on read it.
_cuda = partial(
    Target,
    backend="gpu",
    triple="nvptx64-nvidia-cuda",
    features=("ptx78",),
    vector_bytes=16,
    registers=255,
    has_nan_minimum=True,
    has_tensor_cores=True,
    selects_bytes=False,  # NVPTX aborts on four of them, if the choice folds to one between 1 and 0
)

# From worst to best.
TARGETS = {
    target.name: target
    for target in (
        _x86(
            name="x86-64-v2",
            cpu="x86-64-v2",
            needs=_V2,
            vector_bytes=16,
            registers=16,
            converts_float16=False,
        ),
        _x86(name="x86-64-v3", cpu="x86-64-v3", needs=_V3, vector_bytes=32, registers=16),
        _x86(name="x86-64-v4", cpu="x86-64-v4", needs=_V4, vector_bytes=64, registers=32),
        Target(
            name="aarch64",
            backend="cpu",
            triple="aarch64-unknown-linux-gnu",
            cpu="generic",
            needs=("ASIMD",),
            vector_bytes=16,
            registers=32,
            has_masks=False,
            has_memory_operands=False,
            multiplies_by_lane=True,
            has_nan_minimum=True,
        ),
        _cuda(name="cuda-sm80", cpu="sm_80", capability=80),
        _cuda(name="cuda-sm90", cpu="sm_90", capability=90),
    )
}


def _variant(baseline: str, extension: str, feature: str, flag: str, dot: DotProduct) -> Target:
    base = TARGETS[baseline]
    return replace(
        base,
        name=f"{baseline}-{extension}",
        baseline=baseline,
        features=(*base.features, feature),
        needs=(*base.needs, flag),
        dot_products=(dot, *base.dot_products),
    )


# A bundle for a baseline also holds these, for the kernels that gain. From worst to best.
VARIANTS = {
    variant.name: variant
    for variant in (
        _variant("x86-64-v3", "vnni", "avxvnni", "AVXVNNI", _VNNI),
        _variant("x86-64-v4", "vnni", "avx512vnni", "AVX512VNNI", _VNNI),
        _variant("aarch64", "dotprod", "dotprod", "ASIMDDP", _SDOT),
    )
}
# All that an artifact may be built for.
BUILDABLE: Mapping[str, Target] = ChainMap(VARIANTS, TARGETS)


def variants_of(name: str) -> list[Target]:
    """Best first."""
    return [x for x in reversed(VARIANTS.values()) if x.baseline == name]


def baseline_of(target: Target) -> Target:
    return TARGETS[target.baseline] if target.baseline else target


def missing_features(target: Target) -> list[str]:
    if target.architecture != os.uname().machine:
        return [f"an {target.architecture} CPU"]
    return [flag for flag in target.needs if not _has_feature(flag)]


def _has_feature(flag: str) -> bool:
    """Asks the CPU itself: a model name or /proc/cpuinfo can promise what a VM has masked."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    if flag == "AVXVNNI":
        from farm.runtime.cpuid import has_avx_vnni

        return has_avx_vnni()
    return bool(__cpu_features__.get(flag))


@cache
def runnable_targets() -> tuple[Target, ...]:
    """Of the CPU, best first."""
    return tuple(x for x in reversed(TARGETS.values()) if not x.is_gpu and not missing_features(x))


def runnable_variants() -> list[Target]:
    return [x for x in VARIANTS.values() if not missing_features(x)]


@cache
def cpu_model() -> str:
    """Such as `AuthenticAMD-25-17` or `0x41-0xd0c`. Not the brand: VMs of many ages say "AMD EPYC"."""
    with Path("/proc/cpuinfo").open() as lines:
        first = (line.partition(":") for line in takewhile(str.strip, lines))
        fields = {name.strip(): value.strip() for name, _, value in first}
    return "-".join(fields[name] for name in _MODEL_FIELDS if name in fields)


def best_target(names: Collection[str]) -> Target:
    """The best of these that this machine runs. A variant is better than its baseline."""
    runnable = runnable_targets()
    for baseline in runnable:
        for target in (*variants_of(baseline.name), baseline):
            if target.name in names and not missing_features(target):
                return target
    names = [x for x in names if x not in VARIANTS or VARIANTS[x].baseline not in names]
    raise FarmError(
        f"the code is built for {', '.join(names)}, "
        f"but this machine runs {', '.join(target.name for target in runnable) or 'no target'}",
        details=[
            f"{x.name} needs {', '.join(missing_features(x))}, which this {os.uname().machine} machine lacks"
            for x in BUILDABLE.values()
            if x.name in names and not x.is_gpu
        ],
        hint=f"build it with --target {runnable[0].name}" if runnable else None,
    )


def target_named(name: str) -> Target:
    if name == "host":
        if not runnable_targets():
            raise FarmError(f"this machine runs none of the targets {', '.join(TARGETS)}")
        return runnable_targets()[0]
    if name in VARIANTS:
        baseline = VARIANTS[name].baseline
        raise FarmError(
            f'"{name}" is a variant, not a target', hint=f"name {baseline}, whose bundles hold it too"
        )
    if name not in TARGETS:
        problem = f'unknown target "{name}"; the targets are host, {", ".join(TARGETS)}'
        raise FarmError(problem, hint=_hint_for(name))
    return TARGETS[name]


def _hint_for(name: str) -> str | None:
    import difflib

    if "," in name:
        return "give each target on its own, by repeating --target"
    for close in difflib.get_close_matches(name, ["host", *TARGETS], n=1):
        # The nearest spelling may be a newer GPU than the user has.
        if close.startswith("cuda") and close[-2:] not in name:
            return "cuda-sm80 runs on every GPU of compute capability 8.0 or more"
        return f"did you mean {close}?"
    return None
