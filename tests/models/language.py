"""Build SmolLM2-135M-Instruct for ONNX Runtime and for llama.cpp, in FOLDER/language.

It needs torch, transformers, onnxruntime-genai, onnx-ir and gguf:
    python -m tests.models.language FOLDER
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import transformers
from huggingface_hub import snapshot_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The precision, and the builder's options. The last form gives logits only for the last token.
FORMS = {"float32": ["fp32"], "4-bit": ["int4"], "4-bit-last": ["int4", "prune_lm_head=true"]}


def with_genai(checkpoint, folder, precision, *options):
    with tempfile.TemporaryDirectory() as cache:
        places = "-i", checkpoint, "-o", folder, "-c", cache
        settings = "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false", *options
        subprocess.run(
            [sys.executable, "-m", "onnxruntime_genai.models.builder", *places, *settings], check=True
        )


def as_gguf(checkpoint, path):
    """Every matrix is in Q4_0. The file has no tokeniser, as the benchmark passes token ids."""
    model = transformers.AutoModel.from_pretrained(checkpoint).float()
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    size = config.hidden_size // config.num_attention_heads
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": float(config.rope_parameters["rope_theta"]),
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    names, kind = (
        gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType,
    )
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # The checkpoint rotates the two halves of a head together, and llama.cpp rotates neighbours.
            weight = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        stored = kind.Q4_0 if weight.ndim == 2 else kind.F32
        name = names.get_name(f"model.{name}", try_suffixes=[".weight"])
        writer.add_tensor(name, gguf.quantize(weight.numpy(), stored), raw_dtype=stored)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*FORMS, "gguf"], default=[*FORMS, "gguf"])
    options = parser.parse_args()
    (made := options.folder / "language").mkdir(parents=True, exist_ok=True)
    checkpoint = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    for form in options.only:
        if form == "gguf":
            as_gguf(checkpoint, made / "q4_0.gguf")
        else:
            with_genai(checkpoint, made / form, *FORMS[form])


if __name__ == "__main__":
    main()
