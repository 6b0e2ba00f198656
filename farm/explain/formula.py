"""A kernel as a few lines of arithmetic."""

from __future__ import annotations

from itertools import count
from typing import Any, NamedTuple

from farm import ops
from farm.ir import Graph, Node

_LONGEST_TERM = 48  # a longer one gets a line of its own
_SUM, _PRODUCT, _ATOM = range(1, 4)
_INFIX = {
    "Equal": ("==", 0),
    "Less": ("<", 0),
    "LessEqual": ("<=", 0),
    "Add": ("+", _SUM),
    "Sub": ("-", _SUM),
    "Mul": ("*", _PRODUCT),
    "Div": ("/", _PRODUCT),
    "MatMul": ("@", _PRODUCT),
}


class _Term(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def formula(kernel: Graph) -> list[str]:
    """Inputs are `x0`, `x1`..., outputs `y0`, `y1`..., and what is long or used twice `t0`, `t1`..."""
    terms = {node: _Term(f"x{n}") for n, node in enumerate(kernel.parameters)}
    lines = [f"{s}: {s.low} " + ("or more" if s.high is None else f"to {s.high}") for s in kernel.symbols]
    lines += [f"{term.text}: {node.type}" for node, term in terms.items()]
    uses, temporaries = kernel.reference_counts(), count()
    for node in kernel.nodes:
        term = _term(node, [terms[x] for x in node.inputs])
        is_last = uses[node] == 1 and node in kernel.output_set
        if node.inputs and not is_last and (uses[node] > 1 or len(term.text) > _LONGEST_TERM):
            name = f"t{next(temporaries)}"
            lines.append(f"{name} = {term.text}")
            term = _Term(name)
        terms[node] = term
    lines += [f"y{n}: {node.type} = {terms[node].text}" for n, node in enumerate(kernel.outputs)]
    return lines + [f"x{target} <- y{output}" for output, target in kernel.aliases]


def attribute_text(value: Any) -> str:
    return f"[{', '.join(map(attribute_text, value))}]" if isinstance(value, tuple) else str(value)


def _term(node: Node, operands: list[_Term]) -> _Term:
    op = node.op
    if isinstance(op, ops.Constant):
        return _Term(str(op.reference()))
    if op.name in _INFIX:
        (sign, precedence), (left, right) = _INFIX[op.name], operands
        return _Term(
            f"{left.within(max(precedence, _SUM))} {sign} {right.within(precedence + 1)}", precedence
        )
    named = len(op.attributes) > 1
    attributes = (f"{name}=" * named + attribute_text(value) for name, value in op.stated_attributes.items())
    return _Term(f"{op.name}({', '.join([*(x.text for x in operands), *attributes])})")
