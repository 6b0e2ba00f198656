"""Real models give the same bits from C, under the sanitizers, as from Python.

python -m tests.c.real_models FOLDER     which holds what `tests.models.language` writes
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import farm
from tests.c.client import serving
from tests.c.twins import SANITIZED, Twins, server
from tests.test_minilm import padded_batch


def encode(program):
    for sizes in [(1, 1), (3, 17), (1, 512), (8, 64)]:
        program.run(padded_batch(*sizes))


def generate(program):
    """Greedily, past a growth of the caches, and then from a copy that was cut back."""
    session, ids = program.session(), np.random.default_rng(0).integers(100, 9000, (1, 70))
    for step in range(100):
        mask = np.ones((1, session.length + ids.shape[1]), np.int64)
        ids = session.run({"input_ids": ids, "attention_mask": mask})["logits"][:, -1:].argmax(-1)
        if step == 80:
            (session := session.copy()).truncate(90)


def main(models):
    decoder = {"dims": {"batch_size": 1, "kv_cache_dim": 64}, "state": {"past_key_values.*": "present.*"}}
    cases = [
        (hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), {}, encode),
        (hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), {}, encode),
        (models / "language/4-bit-last/model.onnx", decoder, generate),
    ]
    with tempfile.TemporaryDirectory() as folder, serving(server(Path(folder), SANITIZED)) as runtime:
        for n, (path, options, use) in enumerate(cases):
            farm.compile(path, **options).save(bundle := f"{folder}/{n}.farm")
            use(Twins.load(runtime, bundle))
            print("the same bits:", path, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
