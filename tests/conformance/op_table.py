"""Rewrite the table of ops in docs/reference/onnx.md: `python -m tests.conformance.op_table`."""

from pathlib import Path

from onnx import defs

from farm.formats.onnx.converters import CONVERTERS
from farm.formats.onnx.functions import defining_schema

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "onnx.md"
HEADER = "| At opset "


def _of_domain(prefix):
    return {op.removeprefix(prefix) for op in CONVERTERS if op.startswith(prefix)}


def current_page():
    opset = defs.onnx_opset_version()
    standard = {x.name for x in defs.get_all_schemas() if not x.domain and not x.deprecated}
    official = {x.name for x in defs.get_all_schemas_with_history() if not x.domain}
    direct = set(CONVERTERS) & official
    inlined = {op for op in standard - direct if defining_schema(op, opset)}
    groups = {"Read directly": direct, "Inlined": inlined, "Refused": standard - direct - inlined}
    groups["ONNX Runtime's own"] = _of_domain("com.microsoft.")
    groups["Of `ai.onnx.ml`"] = _of_domain("ai.onnx.ml.")
    groups["Of `ai.onnx.preview.training`"] = _of_domain("ai.onnx.preview.training.")
    rows = [f"| {how} ({len(ops)}) | {', '.join(sorted(ops))} |\n" for how, ops in groups.items()]
    return "".join([PAGE.read_text().partition(HEADER)[0], f"{HEADER}{opset} | Ops |\n|---|---|\n", *rows])


if __name__ == "__main__":
    PAGE.write_text(current_page())
