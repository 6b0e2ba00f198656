"""A GPU schedule in words."""

from __future__ import annotations

from collections.abc import Iterator

from farm.compiler.gpu.schedule import (
    SIDE,
    WARP,
    Product,
    Rows,
    Schedule,
    Swept,
    TensorAttention,
    TensorProduct,
    Transposition,
    Walk,
)


def describe_launch(schedule: Schedule) -> Iterator[tuple[str, str]]:
    """The kind of each part of the launch, and its details."""
    match schedule:
        case Rows():
            shared = ", ".join(buffer.name for buffer in schedule.private) or "nothing"
            yield "fused rows", f"{schedule.team} threads for each, with {shared} in shared memory"
            yield from (part for walk in schedule.walks for part in describe_launch(walk))
        case Swept():
            memory = "shared" if schedule.is_shared else "global"
            yield "sweep", f"a block for each task, with its temporaries in {memory} memory"
            yield from (part for walk in schedule.walks for part in describe_launch(walk))
        case Transposition():
            yield "transpose", f"read along {schedule.across}, and written along {schedule.vector}"
        case Product(side=side):
            yield (
                "product",
                f"tiles of {SIDE * side}x{SIDE * side}x{schedule.depth}, {side}x{side} in a thread",
            )
        case TensorProduct(tiling=tiling):
            warps = "x".join(map(str, tiling.warps))
            tiles = f"{tiling.rows}x{tiling.columns}x{tiling.depth}"
            yield "tensor product", f"{schedule.dtype.value} in tiles of {tiles}, among {warps} warps"
        case TensorAttention():
            yield "tensor attention", f"{schedule.dtype.value} in tiles of {schedule.keys} keys"
        case Walk():
            written = ", ".join(dict.fromkeys(store.buffer.name for store in schedule.stage.stores))
            lanes = f", {schedule.lanes} lanes along {schedule.vector}" * (schedule.lanes > 1)
            split = f", {schedule.split} threads for each result" * (schedule.split > 1)
            yield _kind(schedule), f"writes {written}{lanes}{split}"


def _kind(walk: Walk) -> str:
    if not walk.stage.reduces:
        return "ordered" if walk.stage.ordered else "vectorised" if walk.lanes > 1 else "elementwise"
    if walk.split == 1:
        return "thread reduction"
    if not walk.is_horizontal:
        return "column reduction"
    return "warp reduction" if walk.split <= WARP else "block reduction"
