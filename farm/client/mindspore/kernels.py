"""From the JSON that MindSpore sends to artifacts, and which of its arguments each one takes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from farm.client import submission
from farm.client.inputs import Variant
from farm.client.mindspore.linker import LinkInput
from farm.errors import FarmError, located
from farm.formats.akg.document import decode, flattened
from farm.protocol.messages import Farm
from farm.runtime.keys import ArtifactKey
from farm.runtime.plan import Buffer, Plan, Space
from farm.runtime.targets import target_named

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,249}")  # it names two files and a symbol


def build(farm: Farm, texts: Sequence[str]) -> list[LinkInput | FarmError]:
    """Build kernels for this machine as one batch. A kernel that fails does not fail the others."""
    variants, targets = list(map(_read, texts)), [target_named("host").name]
    batch = submission.submit(farm, variants, targets, verify=False)
    report = submission.final_report(farm, submission.wait(farm, batch))
    compiled = submission.match(variants, targets, report)
    artifacts = submission.collect(farm, batch, report, compiled)
    results: list[LinkInput | FarmError] = []
    for each in compiled:
        try:
            with located(source=each.variant.input.get("op")):
                results.append(_kernel(each, artifacts))
        except FarmError as error:
            results.append(error)
    return results


def _read(text: str) -> Variant:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        return Variant({}, {}, FarmError(f"MindSpore sent a kernel that is not JSON: {error}"))
    name = document.get("op") if isinstance(document, dict) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        return Variant({}, {}, FarmError(f"a kernel's name must be a C identifier, not {name!r:.300}"))
    return Variant.read(document, {})


def _kernel(compiled: submission.Compiled, artifacts: Mapping[ArtifactKey, bytes]) -> LinkInput:
    bundle, document = compiled.bundle(artifacts), compiled.variant.input
    if bundle.plan.symbols:
        raise FarmError("its shapes are dynamic, and MindSpore passes no shapes to a kernel")
    [launch] = bundle.plan.main.launches
    slots = _slots(document, bundle.plan, bundle.signature.outputs)
    artifact = bundle.code[compiled.host].kernels[launch.kernel]
    return LinkInput(document["op"], artifact, [slots[x] for x in (*launch.inputs, *launch.outputs)])


def _slots(document: dict[str, Any], plan: Plan, result_names: Sequence[str]) -> dict[Buffer, int]:
    """Each buffer's position among MindSpore's arguments: callbacks, inputs, and then every output."""
    declared = decode(document)
    inputs = len(flattened(declared.input_desc))
    slots = {Buffer(Space.INPUT, n): 1 + n for n in range(inputs)}
    results = {name: result.buffer for name, result in zip(result_names, plan.outputs, strict=True)}
    for slot, tensor in enumerate(declared.output_desc, 1 + inputs):
        if (buffer := results.get(tensor.tensor_name)) and slots.setdefault(buffer, slot) != slot:
            raise FarmError(f'"{tensor.tensor_name}" would have to be written to two of its arguments')
    return slots
