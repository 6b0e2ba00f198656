"""A graph's scopes as SVG: one row each, in the order that they run, with longer edges in lanes beside."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from farm.cli.explain.folding import Run, fold
from farm.cli.explain.text import KEY_DIGITS, causes, first_of, ops_of, totals, verdict
from farm.errors import FarmError, printable
from farm.protocol.explanations import Explanation, Finding, Scope

MAX_ROWS = 1000
_TOP, _MARGIN, _LANE, _FRAME = 84, 24, 12, 10
_WIDTH, _HEIGHT, _PITCH, _NOTES = 560, 64, 96, 500
_CHARACTER = 7.3  # the width of one, at 12 pixels
_STYLE = """
text { font: 12px "DejaVu Sans Mono", Menlo, Consolas, monospace; fill: #57606a }
.strong { font-weight: bold; fill: #1f2328 }
.right { text-anchor: end }
rect.hit { fill: #effaf2; stroke: #1a7f37 }
rect.miss { fill: #fff3ee; stroke: #bc4c00 }
text.hit { fill: #1a7f37 }
text.miss { fill: #bc4c00 }
.frame { fill: #f3f6fb; stroke: #8ca3c7; stroke-dasharray: 5 3 }
.edge { fill: none; stroke: #6e7781; stroke-width: 1.3; marker-end: url(#arrow) }
"""


class _Edge(NamedTuple):
    source: int  # rows
    reader: int


def draw(explanation: Explanation, title: str) -> bytes:
    """Draw an explanation as SVG, leaving out the scopes that prepare weights."""
    scopes = [scope for scope in explanation.scopes if not scope.runs_once]
    runs = list(fold([scope.finding for scope in scopes]))
    shown = [scopes[run.start + n] for run in runs for n in range(run.period)]
    if len(shown) > MAX_ROWS:
        problem = (
            f"the picture would have {len(shown):,} scopes, with repeats folded; the limit is {MAX_ROWS:,}"
        )
        raise FarmError(problem, hint="leave out --svg")
    edges = _edges(scopes, runs)
    lanes = _lanes([edge for edge in edges if edge.reader > edge.source + 1])
    left = _MARGIN + _FRAME + _LANE * (max(lanes.values(), default=0) + 1)
    width, height = left + _WIDTH + _NOTES + _MARGIN, _y(len(shown))

    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(width), height=str(height))
    _add(svg, "style").text = _STYLE
    arrow = _add(svg, "marker", id="arrow", refX=6, refY=3, markerWidth=6, markerHeight=6, orient="auto")
    _add(arrow, "path", d="M0 0L6 3L0 6z", fill="#6e7781")
    _add(svg, "rect", width=width, height=height, fill="white")
    _write(svg, _MARGIN, 28, width - 2 * _MARGIN, title, "strong")
    _write(svg, _MARGIN, 46, width - 2 * _MARGIN, totals(explanation))
    for row, run in _placed(runs):
        if run.times > 1:
            _frame(svg, left, row, run)
    for edge in edges:
        _add(svg, "path", "edge", d=_route(edge, left, lanes.get(edge.source, 0)))
    for row, scope in enumerate(shown):
        _box(_add(svg, "g"), left, _y(row), scope, explanation.findings[scope.finding])
    return bytes(tostring(svg, encoding="utf-8"))


def _y(row: int) -> int:
    return _TOP + row * _PITCH


def _placed(runs: Sequence[Run]) -> Iterator[tuple[int, Run]]:
    """Each run of scopes, with the number of its first row."""
    row = 0
    for run in runs:
        yield row, run
        row += run.period


def _edges(scopes: Sequence[Scope], runs: Sequence[Run]) -> list[_Edge]:
    """The edges between rows.

    Repeats share their first occurrence's rows, and a frame replaces back edges.
    """
    rows = [row + n % run.period for row, run in _placed(runs) for n in range(run.period * run.times)]
    edges = {_Edge(rows[source], row) for row, x in zip(rows, scopes, strict=True) for source in x.reads}
    return sorted(edge for edge in edges if edge.source < edge.reader)


def _lanes(edges: Sequence[_Edge]) -> dict[int, int]:
    """A lane for each source, from 1. The shortest lie innermost, so that few cross."""
    ends = dict(edges)  # they are sorted, so the farthest reader is kept
    taken: set[tuple[int, int]] = set()
    lanes = {}
    for source in sorted(ends, key=lambda source: ends[source] - source):
        span, lane = range(source, ends[source]), 1
        while any((lane, row) in taken for row in span):
            lane += 1
        taken.update((lane, row) for row in span)
        lanes[source] = lane
    return lanes


def _route(edge: _Edge, left: int, lane: int) -> str:
    if edge.reader == edge.source + 1:
        return f"M{left + _WIDTH // 2} {_y(edge.source) + _HEIGHT}V{_y(edge.reader)}"
    x, start, end = left - _FRAME - _LANE * lane, _y(edge.source) + _HEIGHT - 16, _y(edge.reader) + 16
    return f"M{left} {start}H{x + 8}q-8 0 -8 8V{end - 8}q0 8 8 8H{left}"


def _frame(svg: Element, left: int, row: int, run: Run) -> None:
    top, width = _y(row) - _FRAME, _WIDTH + _NOTES + _FRAME
    height = (run.period - 1) * _PITCH + _HEIGHT + 2 * _FRAME
    _add(svg, "rect", "frame", x=left - _FRAME, y=top, width=width, height=height, rx=10)
    _write(svg, left + width - 2 * _FRAME, top + _HEIGHT, _NOTES, f"{run.times:,} times", "strong right")


def _box(group: Element, x: int, y: int, scope: Scope, finding: Finding) -> None:
    state, inner, key_width = verdict(finding), _WIDTH - 24, 140
    _add(group, "title").text = "\n".join(map(printable, [finding.kernel, *scope.nodes]))
    _add(group, "rect", state, x=x, y=y, width=_WIDTH, height=_HEIGHT, rx=6)
    _write(group, x + 12, y + 19, inner - key_width, ops_of(scope, 4), "strong")
    _write(
        group, x + 12 + inner, y + 19, key_width, f"{state} {finding.kernel[:KEY_DIGITS]}", f"{state} right"
    )
    _write(group, x + 12, y + 37, inner, first_of(scope.nodes, 1))
    _write(group, x + 12, y + 54, inner, ", ".join(scope.results))
    notes = [(f"ends as {scope.boundary}", "")]
    notes += [(first_of(causes(finding), 1), state)] * (not finding.served)
    notes += [(f"reads {first_of(scope.inputs, 3)}", "")] * bool(scope.inputs)
    for line, (text, style) in enumerate(notes):
        _write(group, x + _WIDTH + 14, y + 19 + 17.5 * line, _NOTES - 14, text, style)


def _write(parent: Element, x: int, y: float, width: int, text: str, style: str = "") -> None:
    """Add a text element. Long text is cut in the middle, since names differ at their ends."""
    text, half = printable(text), int(width / _CHARACTER - 1) // 2
    fitted = text if len(text) <= 2 * half + 1 else f"{text[:half]}…{text[-half:]}"
    _add(parent, "text", style, x=x, y=y).text = fitted


def _add(parent: Element, tag: str, style: str = "", **attributes: object) -> Element:
    classes = {"class": style} if style else {}
    return SubElement(parent, tag, classes | {name: str(value) for name, value in attributes.items()})
