"""The models that are measured, and seeded inputs for them."""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

from tests.models.feeds import cached_text, features, images


class Case(NamedTuple):
    path: Path
    dims: dict
    inputs: dict
    original: Path | None = None  # the float32 model that this one was made from


def in_models(name, maker):
    path = Path(os.environ.get("FARM_MODELS", ""), name)
    if not path.exists():
        raise SystemExit(f"set FARM_MODELS to a folder that has {name}: see tests/models/{maker}.py")
    return path


def exported(name):
    return in_models(f"{name}.script.onnx", "export")


def from_hub(name):
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def minilm(batch, length):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return Case(from_hub("model"), {"batch_size": batch, "sequence_length": length}, inputs)


def convolutional(name):
    return Case(exported(name), {"batch": 1, "height": 224, "width": 224}, images(1, 224, 224))


def vit():
    return Case(exported("vit-base"), {"batch": 1}, images(1, 224, 224))


def distilgpt2(past, length):
    return Case(
        exported("distilgpt2"), {"batch": 1, "past": past, "seq": length}, cached_text(1, past, length)
    )


def whisper_encoder():
    return Case(exported("whisper-encoder"), {"batch": 1}, features(1))


CASES = {
    "MiniLM 1x128": partial(minilm, 1, 128),
    "MiniLM 1x16": partial(minilm, 1, 16),
    "MiniLM 8x64": partial(minilm, 8, 64),
    "ResNet-50": partial(convolutional, "resnet-50"),
    "MobileNetV2": partial(convolutional, "mobilenet-v2"),
    "ViT-base": vit,
    "distilgpt2 prompt": partial(distilgpt2, 0, 64),
    "distilgpt2 decoding": partial(distilgpt2, 64, 1),
    "Whisper-tiny encoder": whisper_encoder,
}


def converted(file, make, *arguments):
    """The case `make(*arguments)`, with its model in another form."""
    case = make(*arguments)
    is_ours = file != "model_quantized"
    path = in_models(f"low-precision/{file}.onnx", "convert") if is_ours else from_hub(file)
    return case._replace(path=path, original=case.path)


MINILM_FORMS = {
    "int8": "model_quantized",
    "4-bit": "minilm.4-bit",
    "4-bit level 4": "minilm.4-bit-level-4",
    "optimised": "minilm.optimised",
}
LOW_PRECISION = {
    f"MiniLM {batch}x{length} {form}": partial(converted, file, minilm, batch, length)
    for form, file in MINILM_FORMS.items()
    for batch, length in ((1, 128), (8, 64))
} | {
    "ResNet-18 QDQ": partial(converted, "resnet-18.qdq", convolutional, "resnet-18"),
    "ResNet-18 QOperator": partial(converted, "resnet-18.qoperator", convolutional, "resnet-18"),
    "MobileNetV2 QDQ": partial(converted, "mobilenet-v2.qdq", convolutional, "mobilenet-v2"),
}


def chosen(names, text):
    return {name: (CASES | LOW_PRECISION)[name]() for name in names if text in name}
