"""Models as their publishers ship them, run unedited at dynamic sizes, and compared with ONNX Runtime.

python -m tests.models.published [NAME...]
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import farm
from benchmarks import runtimes
from tests.formats.evaluation import onnx_runtime

F = np.float32
TOLERANCE = 1e-4  # of an output's largest value
MAX_DISTANCE = 1.25


class Published(NamedTuple):
    path: Callable
    feed: Callable  # takes a generator and some sizes
    sizes: list  # the first are those that the benchmark times
    error: Callable | None = None  # if not `largest_error`

    def inputs(self, sizes):
        path = self.path()
        names = {x.name for x in onnx.load(path, load_external_data=False).graph.input}
        return {name: x for name, x in self.feed(np.random.default_rng(0), *sizes).items() if name in names}


def largest_error(found, expected):
    if [(x.dtype, x.shape) for x in found] != [(x.dtype, x.shape) for x in expected]:
        return np.inf
    pairs = zip(found, expected, strict=True)
    return max(abs(a - b).max(initial=0) / (abs(b).max(initial=0) or 1) for a, b in pairs)


def detection_error(found, expected):
    """Detections whose scores differ only by rounding may come in either order."""
    ours, theirs = (np.column_stack(x) for x in (found, expected))
    if ours.shape != theirs.shape or not len(theirs):
        return np.inf
    gaps = (abs(ours[:, None] - theirs) / abs(theirs).max(0)).max(2)
    return max(gaps.min(0).max(), gaps.min(1).max())


def in_folder(pattern):
    """The wheels are unpacked under FARM_MODELS."""
    if not (found := sorted(Path(os.environ.get("FARM_MODELS", ".")).glob(pattern))):
        raise SystemExit(f"set FARM_MODELS to a folder that has {pattern}: see docs/contributing/testing.md")
    return found[0]


def phonemes(rng, length):
    ids = rng.integers(1, 100, (1, length))
    return {"input": ids, "input_lengths": np.array([length]), "scales": F([0, 1, 0])}  # no noise


def tokens(rng, length):
    ids = np.pad(rng.integers(16, 150, (1, length)), [(0, 0), (1, 1)])
    return {"input_ids": ids, "style": F(rng.normal(0, 0.1, (1, 256))), "speed": F([1])}


def sound(rng, batch, length, rate=16000):
    wave = np.sin(np.arange(length) / 9) / 3 + rng.normal(0, 0.05, (batch, length))
    state, h, c = (F(rng.normal(0, 0.1, x)) for x in ((2, batch, 128), (1, 1, 128), (1, 1, 128)))
    return {"input": F(wave), "state": state, "sr": np.array(rate), "h": h, "c": c}


def page(rng, batch, height, width):
    """Dark dashes in rows, which a text detector takes for words."""
    ink = rng.random((batch, 1, height, width // 4)).repeat(4, 3) < 0.4
    rows = np.arange(height)[:, None] % 32 // 16
    return {"x": F(1 - 2 * (ink * rows)).repeat(3, 1)}


def photo(rng, height, width):
    return {"image": F(rng.random((3, height, width)))}


def file_bytes(rng, batch):
    return {"bytes": rng.integers(0, 257, (batch, 2048), np.int32)}


def wheel(name, feed, *sizes, error=None):
    return Published(partial(in_folder, f"**/{name}.onnx"), feed, list(sizes), error)


VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MODELS = {
    "Piper ljspeech": Published(partial(hf_hub_download, *VOICE), phonemes, [(61,), (1,), (14,)]),
    "SSDlite": wheel("ssdlite", photo, (480, 640), (333, 251), error=detection_error),
    "Faster R-CNN": wheel("faster-rcnn", photo, (480, 640), (333, 251), error=detection_error),
    "Silero VAD": wheel("silero_vad", sound, (1, 576), (3, 576), (2, 288, 8000)),
    "Silero VAD 16k_op15": wheel("silero_vad_16k_op15", sound, (1, 576), (3, 576)),
    "Silero VAD 16k_sequence": wheel("silero_vad_16k_sequence", sound, (50, 576), (1, 576)),
    "Silero VAD half": wheel("silero_vad_half", sound, (1, 576), (3, 576)),
    "Silero VAD op18_ifless": wheel("silero_vad_op18_ifless", sound, (1, 576), (2, 288, 8000)),
    "Silero VAD openvino_16k": wheel("silero_vad_openvino_16k", sound, (1, 576)),
    "RapidOCR detector": wheel("PP-OCRv6_det_small", page, (1, 480, 640), (2, 96, 160)),
    "RapidOCR classifier": wheel("ch_ppocr_mobile_v2.0_cls_mobile", page, (6, 48, 192), (1, 48, 100)),
    "RapidOCR recogniser": wheel("PP-OCRv6_rec_small", page, (6, 48, 320), (1, 48, 516)),
    "Magika": wheel("magika/models/*/model", file_bytes, (1,), (5,)),
}


def errors(name):
    published = MODELS[name]
    program, session = farm.compile(published.path()), onnx_runtime(published.path())
    for inputs in map(published.inputs, published.sizes):
        yield (published.error or largest_error)(
            list(program.run(inputs).values()), session.run(None, inputs)
        )


def kokoro(file, op):
    """Our results and ONNX Runtime's for several texts: the input of the first such op, and the waveform."""
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}.onnx"))
    model.graph.output.insert(
        0, onnx.ValueInfoProto(name=next(x.input[0] for x in model.graph.node if x.op_type == op))
    )
    runs = (
        runtimes.kernel_farm(model, {}, None),
        runtimes.onnx_runtime(model.SerializeToString(), {}, 0, False),
    )
    feeds = [tokens(np.random.default_rng(0), length) for length in (7, 24, 40)]
    ours, theirs = ([run(inputs) for inputs in feeds] for run in runs)
    assert all(np.isfinite(waveform).all() and waveform.any() for _, waveform in ours)
    return [x[0] for x in ours], [x[0] for x in theirs]


def kokoro_errors():
    """The STFT's input is sines of angles in the thousands, which lose digits. So compare the angles."""
    return [largest_error([a], [b]) for a, b in zip(*kokoro("model", "Sin"), strict=True)]


def quantised_kokoro_distance():
    """One rounding that differs changes all that follows. So compare how far the durations stray."""
    exact = np.hstack(kokoro("model", "Round")[1])
    ours, theirs = (abs(np.hstack(x) - exact).mean() for x in kokoro("model_quantized", "Round"))
    return ours / theirs


def main(patterns):
    checks = {name: partial(errors, name) for name in MODELS} | {"Kokoro": kokoro_errors}
    passed = True
    for name in (x for x in checks if not patterns or any(pattern in x for pattern in patterns)):
        found = list(checks[name]())
        print(f"{name}: {', '.join(f'{x:.1e}' for x in found)}", flush=True)
        passed &= all(x <= TOLERANCE for x in found)
        if name == "Kokoro":
            ratio = quantised_kokoro_distance()
            print(f"Kokoro, quantised: {ratio:.2f} of ONNX Runtime's distance from the float32 model")
            passed &= ratio <= MAX_DISTANCE
    return not passed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
