"""Export models to ONNX, as FOLDER/MODEL.EXPORTER.onnx.

Run it with an interpreter that has torch, transformers, onnxscript and onnxruntime, and for DETR timm:
    python -m tests.models.export FOLDER
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic

from tests.models.feeds import GPT2_CACHE, SIZES, cache_names

IMAGES = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
TEXT = {"input_ids": {0: "batch", 1: "seq"}, "attention_mask": {0: "batch", 1: "past + seq"}}
SOURCE, TARGET = {0: "batch", 1: "source"}, {0: "batch", 1: "target"}


class Plain(torch.nn.Module):
    """A model as a function from a list of tensors to a tuple of them."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, tensors):
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


def filled_cache(past):
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def contents(cache):
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


class Cached(Plain):
    def forward(self, tensors):
        ids, mask, *past = tensors
        cache = filled_cache(past)
        return self.model(ids, attention_mask=mask, past_key_values=cache).logits, *contents(cache)


class Encoder(Plain):
    def forward(self, tensors):
        return self.model.model.encoder(*tensors).last_hidden_state


class CachedDecoder(Plain):
    def forward(self, tensors):
        ids, encoded, *past = tensors
        own = filled_cache(past)
        cache = transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        hidden = self.model.model.decoder(ids, encoder_hidden_states=encoded, past_key_values=cache)[0]
        return self.model.proj_out(hidden), *contents(own)


def cached(source, wrapper, task, inputs, cache):
    axes = inputs | {name: {0: "batch", 2: "past"} for name in cache}
    return Recipe(source, task, axes, ("logits", *(x.replace("past", "present") for x in cache)), wrapper)


@dataclass
class Recipe:
    source: str | transformers.PretrainedConfig  # a repository, or an architecture to give seeded weights
    task: str
    axes: dict  # of each input, the dynamic ones
    outputs: tuple = ("logits",)
    wrapper: type = Plain


RECIPES = {
    "resnet-18": Recipe("microsoft/resnet-18", "ImageClassification", IMAGES),
    "resnet-50": Recipe("microsoft/resnet-50", "ImageClassification", IMAGES),
    "mobilenet-v2": Recipe(
        transformers.MobileNetV2Config(num_labels=1000, tf_padding=False), "ImageClassification", IMAGES
    ),
    "distilgpt2": cached("distilbert/distilgpt2", Cached, "CausalLM", TEXT, GPT2_CACHE),
    "smollm2": cached("HuggingFaceTB/SmolLM2-135M-Instruct", Cached, "CausalLM", TEXT, cache_names(30)),
    "whisper-encoder": Recipe(
        "openai/whisper-tiny", "SpeechSeq2Seq", {"input_features": {0: "batch"}}, ("encoded",), Encoder
    ),
    "whisper-decoder": cached(
        "openai/whisper-tiny",
        CachedDecoder,
        "SpeechSeq2Seq",
        {"input_ids": {0: "batch", 1: "seq"}, "encoded": {0: "batch"}},
        cache_names(4),
    ),
    "vit-base": Recipe("google/vit-base-patch16-224", "ImageClassification", {"pixel_values": {0: "batch"}}),
    "t5-small": Recipe(
        "google-t5/t5-small",
        "Seq2SeqLM",
        {"input_ids": SOURCE, "attention_mask": SOURCE, "decoder_input_ids": TARGET},
    ),
    "whisper-tiny": Recipe(
        "openai/whisper-tiny", "SpeechSeq2Seq", {"input_features": {0: "batch"}, "decoder_input_ids": TARGET}
    ),
    "detr-resnet-50": Recipe("facebook/detr-resnet-50", "ObjectDetection", IMAGES, ("logits", "pred_boxes")),
}


def seeded(kind, config, inputs):
    """Its BatchNorms take their statistics from `inputs`, so that activations have a trained model's size."""
    torch.manual_seed(0)
    model = kind.from_config(config).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            # Mostly linear layers, or rounding errors would grow from each to the next.
            torch.nn.init.uniform_(layer.bias, 1, 2)
    model(**{name: torch.from_numpy(x) for name, x in inputs.items()})
    return model


def export(path):
    name, exporter, _ = path.name.split(".")
    if exporter == "quantised":
        quantize_dynamic(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        return
    recipe, (feed, sizes) = RECIPES[name], SIZES[name]
    inputs = feed(*sizes[0])
    kind, source = getattr(transformers, f"AutoModelFor{recipe.task}"), recipe.source
    is_trained = isinstance(source, str)
    model = kind.from_pretrained(source, dtype=torch.float32) if is_trained else seeded(kind, source, inputs)
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": ([recipe.axes[x] for x in inputs],)}
    else:
        options = {"dynamo": False, "dynamic_axes": recipe.axes, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            recipe.wrapper(model, list(inputs), recipe.outputs).eval(),
            ([torch.from_numpy(x) for x in inputs.values()],),
            path,
            input_names=list(inputs),
            output_names=list(recipe.outputs),
            **options,
        )


def main():
    exports = [f"{name}.{exporter}" for name in RECIPES for exporter in ("script", "dynamo")]
    exports.append("minilm.quantised")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=exports, default=exports)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        export(options.folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
