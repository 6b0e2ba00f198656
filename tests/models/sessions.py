"""Check sessions of real models against ONNX Runtime, which is handed each step's state back as inputs.

python -m tests.models.sessions FOLDER

FOLDER holds what `tests.models.export` and `tests.models.language` write, and in `silero` the unzipped wheel
of silero-vad. A model that is missing is skipped.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import farm
from tests.models.check import largest_error
from tests.models.feeds import normal

STEPS, PROMPT, LATER_STEPS = 100, 21, 10
PADDING = np.array([0, 5, 12])  # of each prompt in the batch
ERROR_LIMIT, PERPLEXITY_LIMIT = 1e-4, 0.02
GENAI, TORCH = {"past_key_values.*": "present.*"}, {"past.*": "present.*"}
TEXT = """\
The village library stood at the end of the high street, between the bakery and the old post office. It was \
open on three days of the week, and on those days the same few people came in to read the newspapers and to \
talk about the weather. In the winter of the great flood, the river rose in a single night and covered the \
floor with a foot of brown water. By the morning, half of the village had arrived with baskets and \
wheelbarrows, and they carried every book up the hill to the school. The children spent the next month \
drying the pages one by one in front of the stove. Some of them had never finished a book before, but it is \
hard to turn three hundred pages without reading a few of them, and soon the teacher found that she could \
not get them to go home. When the spring came, the council met to decide whether the building was worth \
repairing. The treasurer explained that a new floor would cost more than the village spent on its roads in a \
year, and that there was a much larger library in the town, only twenty minutes away by bus. Then a girl of \
nine stood up at the back of the hall and asked who would tell her how the story ended, because the last \
chapter of her book had been washed away. Nobody knew the answer. The vote was taken a few minutes later, \
and the work began in the first week of May. Today the shelves stand on tall iron legs, well above the mark \
that the water left on the wall, and the library is open every day except Sunday. The girl is now the \
librarian, and she says that she has still not found another copy."""


class Peer:
    """ONNX Runtime, with the interface of a session."""

    def __init__(self, path, state, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self._model = onnxruntime.InferenceSession(path, options)
        self._outputs = [x.name for x in self._model.get_outputs()]
        self.shapes = {x.name: x.shape for x in self._model.get_inputs()}
        self.pairs = {
            name: taken.rstrip("*") + name.removeprefix(given.rstrip("*"))
            for given, taken in state.items()
            for name in self.shapes
            if name == given or (given.endswith("*") and name.startswith(given[:-1]))
        }
        self.state = {}

    def empty_caches(self, batch):
        self.state = {x: np.zeros((batch, self.shapes[x][1], 0, 64), np.float32) for x in self.pairs}

    def truncate(self, length):
        self.state = {name: cache[:, :, :length] for name, cache in self.state.items()}

    def run(self, inputs):
        outputs = dict(zip(self._outputs, self._model.run(None, inputs | self.state), strict=True))
        self.state = {name: outputs.pop(output) for name, output in self.pairs.items()}
        return outputs


def decode(session, peer, mask, steps, others):
    """The largest error in a prompt, which is the end of `mask`, and in the steps that follow it."""
    rng, errors = np.random.default_rng(mask.shape), []
    for count in [mask.shape[1] - session.length, *[1] * steps]:
        ids = rng.integers(1000, 30000, (len(mask), count))
        inputs = {"input_ids": ids, "attention_mask": mask} | others
        inputs = {name: x for name, x in inputs.items() if name in peer.shapes}
        is_real = mask[:, -count:] == 1  # the logits of padding mean nothing
        ours, theirs = (side.run(inputs)["logits"][is_real] for side in (session, peer))
        errors.append(largest_error([ours], [theirs]))
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    return np.max(errors)


def decoder(state, path, threads):
    session, peer = farm.compile(path, state=state, threads=threads).session(), Peer(path, state, threads)

    def run(mask, steps):
        others = {"encoded": normal(len(mask), 1500, 384)} if "encoded" in peer.shapes else {}
        return decode(session, peer, mask.astype(np.int64), steps, others)

    peer.empty_caches(1)
    errors = {f"over {STEPS} steps": run(np.ones((1, PROMPT)), STEPS)}
    kept = session.length // 3
    for side in (session, peer):
        side.truncate(kept)
    errors["after cutting back"] = run(np.ones((1, kept + PROMPT)), LATER_STEPS)

    session.reset()
    peer.empty_caches(len(PADDING))
    mask = np.arange(PROMPT) >= PADDING[:, None]
    if state is GENAI:  # GroupQueryAttention takes padding on the right
        mask = mask[:, ::-1]
    # Whisper has no mask, and projects its encoder's output again in each step, which is slow.
    is_text = "attention_mask" in peer.shapes
    errors[f"in a batch of {len(PADDING)}"] = run(mask, STEPS) if is_text else run(mask | True, LATER_STEPS)
    found = ", ".join(f"{error:.1e} {case}" for case, error in errors.items())
    return np.max(list(errors.values())) <= ERROR_LIMIT, f"largest error {found}"


def voice():
    """A wavering buzz with a vowel's resonances, in syllables. The frames are of 64 + 512 samples."""
    time = np.arange(64 + 512 * STEPS) / 16000
    phase, pitches = 2 * np.pi * 130 * time + 12 * np.sin(2 * np.pi * 2 * time), 130 * np.arange(1, 25)
    gains = sum(1 / (1 + ((pitches - peak) / 120) ** 2) for peak in (700, 1200, 2600))
    sound = gains @ np.sin(np.outer(pitches / 130, phase)) * np.maximum(np.sin(2 * np.pi * 1.5 * time), 0)
    sound = (0.1 * sound + 0.002 * normal(len(time))).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(sound, 576)[::512]


def detector(state, dims, path, threads):
    session = farm.compile(path, dims=dims, state=state, threads=threads).session()
    peer = Peer(path, state, threads)
    peer.state = {name: np.zeros((peer.shapes[name][0], 1, 128), np.float32) for name in state}
    rate = {"sr": np.array(16000)} if "sr" in peer.shapes else {}
    ours, theirs = (
        np.ravel([list(side.run({"input": frame[None]} | rate).values()) for frame in voice()])
        for side in (session, peer)
    )
    error, low, high = largest_error([ours], [theirs]), theirs.min(), theirs.max()
    found = f"largest error {error:.1e} over {STEPS} frames, whose probabilities are {low:.2f} to {high:.2f}"
    return error <= ERROR_LIMIT, found


def perplexity(side, ids):
    """The first half of the text is one prompt, and the rest comes a token at a time."""
    half, logits = len(ids) // 2, []
    for start, stop in [(0, half), *((n, n + 1) for n in range(half, len(ids) - 1))]:
        inputs = {"input_ids": ids[None, start:stop], "attention_mask": np.ones((1, stop), np.int64)}
        logits.append(side.run(inputs)["logits"][0])
    logits = np.concatenate(logits).astype(np.float64)
    return np.exp(np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), ids[1:]]))


def quantised(path, threads):
    ids = np.array(Tokenizer.from_file(str(path.with_name("tokenizer.json"))).compile().encode(TEXT).ids)
    ids, peer = ids.astype(np.int64), Peer(path, GENAI, threads)
    peer.empty_caches(1)
    theirs, ratios = perplexity(peer, ids), {}
    for dtype in (None, "float16"):
        program = farm.compile(path, dims={"batch_size": 1}, state=GENAI, cache_dtype=dtype, threads=threads)
        ratios[dtype or "float32"] = perplexity(program.session(), ids) / theirs
    found = ", ".join(f"{ratio:.4f} with a {dtype} cache" for dtype, ratio in ratios.items())
    passed = all(abs(ratio - 1) <= PERPLEXITY_LIMIT for ratio in ratios.values())
    return passed, f"perplexity on {len(ids)} tokens, over ONNX Runtime's {theirs:.2f}: {found}"


SILERO = "silero/silero_vad/data/silero_vad"
FRAME, RNN = {"input.0": 1, "input.1": 576}, {"state": "stateN"}
CHECKS = {
    "language/float32/model.onnx": partial(decoder, GENAI),
    "language/4-bit/model.onnx": quantised,
    **{
        f"{name}.{exporter}.onnx": partial(decoder, TORCH)
        for name in ("smollm2", "distilgpt2", "whisper-decoder")
        for exporter in ("script", "dynamo")
    },
    **{
        f"{SILERO}{form}.onnx": partial(detector, RNN, FRAME)
        for form in ("", "_16k_op15", "_half", "_op18_ifless", "_openvino_16k")
    },
    f"{SILERO}_16k_sequence.onnx": partial(detector, {"h": "hn", "c": "cn"}, {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="the files whose paths hold this text")
    parser.add_argument("--threads", type=int, default=1, help="for each side")
    options = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    verdicts = []
    for name in (x for x in CHECKS if options.only in x):
        if not (path := options.folder / name).is_file():
            print(f"skip {name}: there is no such file")
            continue
        try:
            passed, found = CHECKS[name](path, options.threads)
        except farm.FarmError as error:
            passed, found = False, error
        print(f"{'pass' if passed else 'FAIL'} {name}: {found}", flush=True)
        verdicts.append(passed)
    if not verdicts:
        parser.error(f"{options.folder} holds no such model")
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
