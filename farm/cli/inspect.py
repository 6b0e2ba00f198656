"""`farm inspect`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import msgspec

from farm.cli.options import refuse_for_bundle, single_dims
from farm.cli.output import counted, show, show_json, show_table
from farm.errors import UsageError
from farm.formats import Options
from farm.ir.dims import symbols_of
from farm.runtime.assembler.tensors import Named, Tensors
from farm.runtime.bundle import Bundle, is_bundle, tensor_bytes
from farm.runtime.plan import Plan, Signature


class Tensor(msgspec.Struct, omit_defaults=True):
    name: str
    dtype: str
    shape: list[int | str]
    kept: str = ""  # of state: "grows", "overwritten" or "replaced"


class Dimension(msgspec.Struct):
    name: str
    low: int
    high: int | None


class TargetSummary(msgspec.Struct):
    name: str
    kernels: int
    cached: int | None  # of a model
    verified: int | None  # a bundle of release 0.1 records neither of these
    tuned: int | None


class Summary(msgspec.Struct):
    path: str
    kind: str  # "bundle" or "model"
    version: int | None  # of a bundle's format
    bytes: int
    weight_bytes: int  # as a bundle stores them
    inputs: list[Tensor]
    outputs: list[Tensor]
    state: list[Tensor]
    dims: list[Dimension]
    targets: list[TargetSummary]


def inspect(
    path: Path, targets: Sequence[str], dims: Sequence[str], *, options: Options, as_json: bool
) -> None:
    if is_bundle(path):
        refuse_for_bundle(dims, options)
        if targets:
            raise UsageError("a bundle's targets were chosen when it was built: leave out --target")
        summary = _of_bundle(path)
    else:
        summary = _of_model(path, targets or ["host"], dims, options)
    if as_json:
        show_json(msgspec.to_builtins(summary))
    else:
        _show(summary)


def _of_bundle(path: Path) -> Summary:
    bundle, targets = Bundle.read(path), []
    for name, code in bundle.code.items():
        known, count = bundle.provenance.get(name), len(code.kernels)
        targets.append(
            TargetSummary(name, count, None, *((known.verified, known.tuned) if known else (None, None)))
        )
    return _summary(path, bundle.version, bundle.plan, bundle.signature, targets)


def _of_model(path: Path, names: Sequence[str], dims: Sequence[str], options: Options) -> Summary:
    """It asks the cache, and builds nothing."""
    from farm.client.api import target_names
    from farm.client.connection import connect
    from farm.client.inputs import Variant, check_dim_names
    from farm.client.submission import look_up
    from farm.planner.planning import plan_document
    from farm.runtime.targets import cpu_model

    sizes, targets = single_dims(dims), []
    variant = Variant.read(path, sizes, options)
    if variant.error:
        raise variant.error
    check_dim_names([variant], sizes)
    with connect() as farm:
        for name in target_names(list(names)):
            report = look_up(farm, [variant], [name], cpu_model())
            counts = report.counts
            verified = counts.cached - counts.unverified
            targets.append(
                TargetSummary(name, counts.kernels, counts.cached, verified, report.tuning.improved)
            )
    plan, _ = plan_document(variant.document, variant.one_scope)
    return _summary(path, None, plan, variant.signature, targets)


def _summary(
    path: Path, version: int | None, plan: Plan, signature: Signature, targets: list[TargetSummary]
) -> Summary:
    tensors = Tensors(plan, signature)

    def described(x: Named, kept: str = "") -> Tensor:
        return Tensor(x.name, x.dtype, list(map(tensors.text, x.shape)), kept)

    state = [(x, "replaced") for x, _ in tensors.replaced]
    for (x, _), axis in zip(tensors.held, tensors.growing_axes, strict=True):
        if axis is not None and tensors.growth:  # its capacity is the session's own business
            x = x._replace(shape=(*x.shape[:axis], tensors.growth.length, *x.shape[axis + 1 :]))
        state.append((x, "overwritten" if axis is None else "grows"))
    shown = [*tensors.inputs, *(x for x, _ in state), *tensors.outputs]
    symbols = symbols_of(dim for x in shown for dim in x.shape)
    limits = dict(zip(tensors.symbols.values(), plan.symbols, strict=True))
    return Summary(
        str(path),
        "bundle" if version else "model",
        version,
        path.stat().st_size,
        sum(tensor_bytes(x.tensor) for x in plan.weights),
        list(map(described, tensors.inputs)),
        list(map(described, tensors.outputs)),
        [described(x, kept) for x, kept in state],
        [Dimension(*x) for x in dict.fromkeys((str(tensors.text(x)), *limits[x]) for x in symbols)],
        targets,
    )


def _show(summary: Summary) -> None:
    def tensor(x: Tensor) -> list[str]:
        return [x.name, f"{x.dtype}[{', '.join(map(str, x.shape))}]", x.kept]

    def dimension(x: Dimension) -> list[str]:
        return [x.name, f"{x.low} or more" if x.high is None else f"{x.low} to {x.high}"]

    def target(x: TargetSummary) -> list[str]:
        cached = f", {x.cached:,} cached" if summary.kind == "model" else ""
        checked = "" if x.verified is None else f", {x.verified:,} verified, {x.tuned:,} tuned"
        return [x.name, counted(x.kernels, "kernel") + cached + checked]

    kind = {None: "model", 1: "bundle of release 0.1, which only Python runs"}.get(summary.version, "bundle")
    show(
        f"{summary.path}: {kind}, {counted(summary.bytes, 'byte')}; its weights take {summary.weight_bytes:,}"
    )
    for title, rows in (
        ("inputs", list(map(tensor, summary.inputs))),
        ("outputs", list(map(tensor, summary.outputs))),
        ("state", list(map(tensor, summary.state))),
        ("dimensions", list(map(dimension, summary.dims))),
        ("targets", list(map(target, summary.targets))),
    ):
        if rows:
            show("")
            show(title)
            show_table([["", *row] for row in rows])
