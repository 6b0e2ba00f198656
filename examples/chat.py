"""Chats with SmolLM2-135M-Instruct in 4 bits (a 270 MB download). End with Ctrl-D or Ctrl-C.

pip install huggingface_hub onnx-ir onnxruntime-genai torch transformers
python examples/chat.py "What is the capital of France?"
"""

import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

import farm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = user_cache_path("kernel-farm-examples") / "smollm2-4-bit"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
END_OF_TURN = 2  # the token <|im_end|>
CONTEXT, LONGEST_REPLY = 8192, 512  # tokens
TEMPERATURE, CHOICES = 0.3, 40


def require(*modules):
    if missing := [name.replace("_", "-") for name in modules if not find_spec(name)]:
        sys.exit(f"This example needs more packages: pip install {' '.join(missing)}")


def build():
    """Quantises the checkpoint into FOLDER, which appears only once it is whole."""
    require("huggingface_hub", "onnx_ir", "onnxruntime_genai", "torch", "transformers")
    from huggingface_hub import snapshot_download

    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    print(f"Building the 4-bit model, once, in {FOLDER}", file=sys.stderr)
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        built = Path(scratch, "model")
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
        command += ["-i", checkpoint, "-o", built, "-c", scratch]
        command += ["--extra_options", "hf_token=false", "prune_lm_head=true"]  # logits for one token only
        builder = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if builder.returncode:
            sys.exit(f"onnxruntime-genai's builder failed:\n{builder.stderr[-2000:]}")
        built.rename(FOLDER)


def load_tokenizer():
    require("tokenizers")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0


def sample(logits, rng):
    best = np.argpartition(logits, -CHOICES)[-CHOICES:]
    return int(best[np.argmax(logits[best] / TEMPERATURE + rng.gumbel(size=CHOICES))])


def reply(session, tokens, rng):
    """Yields the tokens that follow these. The session holds all that came before them."""
    for _ in range(LONGEST_REPLY):
        if (length := session.length + len(tokens)) > CONTEXT:
            print(flush=True)
            sys.exit(f"The conversation is longer than the model's {CONTEXT} tokens, so it ends here.")
        inputs = {"input_ids": np.array([tokens], np.int64), "attention_mask": np.ones((1, length), np.int64)}
        tokens = [sample(session.run(inputs)["logits"][0, -1], rng)]
        if tokens == [END_OF_TURN]:
            return
        yield tokens[0]


def show(tokens, tokenizer):
    pending = []
    for token in tokens:
        pending.append(token)
        # A token may stop in the middle of a character, which then decodes to U+FFFD.
        if not (text := tokenizer.decode(pending)).endswith("\ufffd"):
            print(text, end="", flush=True)
            pending = []
    print()


def chat(question):
    if not FOLDER.is_dir():
        build()
    tokenizer, rng = load_tokenizer(), np.random.default_rng()
    # One build serves every length. The next start finds it cached.
    state = {"past_key_values.*": "present.*"}
    session = farm.compile(FOLDER / "model.onnx", dims={"batch_size": 1}, state=state).session()
    opening = f"<|im_start|>system\n{SYSTEM}"
    while True:
        while not question.strip():
            question = input("> ")
        turn = f"{opening}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        show(reply(session, tokenizer.encode(turn).ids, rng), tokenizer)
        opening = question = ""


if __name__ == "__main__":
    with suppress(EOFError, KeyboardInterrupt):
        chat(" ".join(sys.argv[1:]))
    print()
