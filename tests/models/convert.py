"""Quantise and optimise models with ONNX Runtime's own tools, as FOLDER/low-precision/MODEL.FORM.onnx.

FOLDER must hold the exports resnet-18.script and mobilenet-v2.script. It needs onnx-ir and sympy:
    python -m tests.models.convert FOLDER
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model


class Images(quantization.CalibrationDataReader):
    """Seeded noise, like the inputs that the models are measured on."""

    def __init__(self):
        self._images = iter(np.random.default_rng(0).standard_normal((16, 1, 3, 224, 224), np.float32))

    def get_next(self):
        return next(({"pixel_values": image} for image in self._images), None)


def static(source, path, form):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as prepared:
        quantization.quant_pre_process(source, prepared.name, skip_symbolic_shape=True)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            prepared.name, path, Images(), form, per_channel=True, activation_type=unsigned
        )


def four_bit(source, path, level=None):
    quantiser = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True, accuracy_level=level)
    quantiser.process()
    quantiser.model.save_model_to_file(path)


def optimised(source, path):
    optimize_model(source, "bert", num_heads=12, hidden_size=384).save_model_to_file(path)


FORMS = {
    "minilm.4-bit": four_bit,
    "minilm.4-bit-level-4": partial(four_bit, level=4),
    "minilm.optimised": optimised,
    "resnet-18.qdq": partial(static, form=quantization.QuantFormat.QDQ),
    "resnet-18.qoperator": partial(static, form=quantization.QuantFormat.QOperator),
    "mobilenet-v2.qdq": partial(static, form=quantization.QuantFormat.QDQ),
}


def original(model, folder):
    if model == "minilm":
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return str(folder / f"{model}.script.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=FORMS, default=list(FORMS))
    options = parser.parse_args()
    (made := options.folder / "low-precision").mkdir(parents=True, exist_ok=True)
    for name in options.only:
        FORMS[name](original(name.split(".")[0], options.folder), str(made / f"{name}.onnx"))


if __name__ == "__main__":
    main()
