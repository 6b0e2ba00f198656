"""Explanations as lines of text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from farm.cli.output import counted, local_time
from farm.protocol.explanations import Build, Difference, Explanation, Finding, KernelDetails, Scope
from farm.runtime.keys import RUNNER

KEY_DIGITS = 12
_NODES_SHOWN, _OPS_SHOWN, _CAUSES_SHOWN = 2, 8, 12
_STATES = {
    "evicted": "it was built, and has since been evicted, purged or found damaged",
    "queued": "it is waiting to be built",
    "failed to build": "it failed to build",
    "failed verification": "it failed verification",
}


def first_of(words: Sequence[str], count: int) -> str:
    return ", ".join(words[:count]) + f" and {len(words) - count:,} more" * (len(words) > count)


def ops_of(scope: Scope, count: int) -> str:
    counts = Counter(scope.ops)
    return first_of([f"{n} {op}" if n > 1 else op for op, n in counts.items()], count) or "a copy"


def verdict(finding: Finding) -> str:
    return "hit" if finding.served else "miss"


def causes(finding: Finding) -> list[str]:
    """The reasons why a kernel misses, or once missed. They name no place, so kernels can share them."""
    if finding.differences:
        return [_change(x) for x in finding.differences]
    return [] if finding.served else [_STATES.get(finding.state, "nothing like it is cached")]


def totals(explanation: Explanation) -> str:
    kernels = [x for x in explanation.findings if x.kernel != RUNNER]
    hits = sum(x.served is not None for x in kernels)
    counts = f"{counted(len(explanation.scopes), 'scope')}, {counted(len(kernels), 'kernel')}"
    unverified = sum(not x.served.passed for x in kernels if x.served)
    return f"{counts}: {hits:,} cached, {len(kernels) - hits:,} not" + f"; {unverified:,} unverified" * bool(
        unverified
    )


def graph_lines(explanation: Explanation, title: str, other: str | None) -> Iterator[str]:
    yield from (title, totals(explanation))
    findings = explanation.findings
    alike = defaultdict(list)
    for position, scope in enumerate(explanation.scopes):
        alike[scope.runs_once, scope.finding].append(position)
    # What a rewrite made may have no name of the user's.
    readers = {n: x.nodes for x in explanation.scopes if x.nodes for n in x.reads}
    heading = "To prepare the weights, once:"
    for (runs_once, kernel), positions in alike.items():
        scopes = [explanation.scopes[n] for n in positions]
        if runs_once and heading:
            yield from ("", heading)
            heading = ""
        yield ""
        yield from _scope_lines(scopes, readers.get(positions[0], []), findings[kernel], other is not None)
        for position in scopes[0].variants:
            yield from _indented([("variant", _variant_state(findings[position]))])
    for finding in findings:
        if finding.kernel == RUNNER and not finding.served:
            yield from ("", f"miss  the runner of plans for {finding.target}")
            yield from _indented(_reasons(finding, is_against=False))
    kernels = [x for x in findings if x.kernel != RUNNER]
    if other:
        yield from _comparison(kernels, other, explanation.only_in_other)
    else:
        yield from _tally("Why kernels miss:", [causes(x) for x in kernels if not x.served])
        yield from _tally("Why cached kernels missed at first:", [causes(x) for x in kernels if x.served])


def _scope_lines(
    scopes: Sequence[Scope], reader: Sequence[str], finding: Finding, is_against: bool
) -> Iterator[str]:
    """The lines for scopes that share a kernel, of which the first is described."""
    first = scopes[0]
    work = f"{ops_of(first, _OPS_SHOWN)} -> {first_of(first.results, 2)}"
    yield f"{verdict(finding):<4}  {finding.kernel[:KEY_DIGITS]}  {work}"
    label, names = ("nodes", first.nodes) if first.nodes else ("feeds", reader)
    rows = [(label, first_of(names, _NODES_SHOWN))] * bool(names)
    if repeats := scopes[1:]:
        last = "".join(f", last at {name}" for name in repeats[-1].nodes[:1])
        rows.append(("again", counted(len(repeats), "time") + last))
    boundaries = Counter(x.boundary for x in scopes)
    rows += [("ends as", why + f" ({n:,})" * (len(boundaries) > 1)) for why, n in boundaries.items()]
    yield from _indented([*rows, *_reasons(finding, is_against=is_against)])


def _variant_state(finding: Finding) -> str:
    why = f": {_STATES[finding.state]}" if finding.state in _STATES else ""
    return f"{finding.target}, a {verdict(finding)}{why}" + f": {finding.fault}" * bool(finding.fault)


def _reasons(finding: Finding, *, is_against: bool) -> Iterator[tuple[str, str]]:
    if finding.state in _STATES:
        yield "why", _STATES[finding.state] + f": {finding.fault}" * bool(finding.fault)
    if finding.differences and finding.nearest:
        is_same = finding.nearest == finding.kernel
        when = ", when it was built" if finding.served and not is_against else ""
        yield (
            "against" if is_against else "nearest",
            ("itself" if is_same else finding.nearest[:KEY_DIGITS]) + when,
        )
        yield from (("differs", _change(x) + f", in {x.place}" * bool(x.place)) for x in finding.differences)
    elif is_against:
        yield "against", "the same kernel" if finding.nearest else "nothing like it"
    elif finding.state == "absent":
        yield "why", "nothing like it is cached"


def _change(difference: Difference) -> str:
    quote = "`" * (difference.aspect == "structure")
    return f"{difference.aspect} {quote}{difference.here}{quote} instead of {quote}{difference.there}{quote}"


def _indented(rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    return (f"      {label:<9}{text}" for label, text in rows)


def _comparison(kernels: Sequence[Finding], other: str, only_theirs: Sequence[str]) -> Iterator[str]:
    ours = [x for x in kernels if x.nearest != x.kernel]
    shared = counted(len(kernels) - len(ours), "kernel")
    yield from (
        "",
        f"Against {other}: {shared} shared, {len(ours):,} only here, {len(only_theirs):,} only there",
    )
    yield from _tally("What differs:", [list(map(_change, x.differences)) or ["other ops"] for x in ours])


def _tally(heading: str, each: Sequence[Sequence[str]]) -> Iterator[str]:
    if counts := Counter(cause for found in each for cause in found):
        yield from ("", heading)
        yield from (f"  {counted(n, 'kernel'):<12}{cause}" for cause, n in counts.most_common(_CAUSES_SHOWN))
        if len(counts) > _CAUSES_SHOWN:
            yield f"  and {len(counts) - _CAUSES_SHOWN:,} more, listed above"


def kernel_lines(details: KernelDetails, *, is_against: bool) -> Iterator[str]:
    finding = details.finding
    yield f"{verdict(finding):<4}  {finding.kernel}  {finding.target}"
    yield from _indented(_reasons(finding, is_against=is_against))
    yield from ("", *details.formula)
    for build in details.builds:
        yield from ("", f"artifact for {build.target}" + ", the one served" * (build == finding.served))
        yield from _indented(_build_rows(build, details.compiler))


def _build_rows(build: Build, compiler: str) -> Iterator[tuple[str, str]]:
    yield "built", f"{local_time(build.built_at)} by {build.builder}, in {build.build_seconds * 1e3:,.0f} ms"
    yield "verdict", {None: "unverified", True: "verified", False: f"it failed: {build.fault}"}[build.passed]
    yield "schedule", f"tuned: {build.schedule}" if build.schedule else "default"
    yield "compiler", build.compiler + ", not the farm's present one" * (build.compiler != compiler)
    yield "code", f"{counted(build.size, 'byte')}, SHA-256 {build.digest}"
    yield "used", local_time(build.used_at)
