"""Everyday uses of four packages that are written against ONNX Runtime. `benchmarks.clients` runs this file.

python client_jobs.py JOB FOLDER VOICE     prints the job's result, and its models' seconds
"""

import json
import statistics
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import onnxruntime

LINES = "Kernel Farm compiles each kernel once.", "Invoice 2048 is due on 31 March.", "Total: 1,975.50 euros"
TURNS = 5


def magika(folder, voice):
    from magika import Magika

    library = Path(sysconfig.get_path("stdlib"))
    names = "argparse.py", "LICENSE.txt", "pydoc_data/_pydoc.css", "json/decoder.py"
    files, model = (
        [*(library / name for name in names), Path(f"{voice}.json"), Path(sys.executable)],
        Magika(),
    )
    return lambda: [
        [str(x.output.label), x.score] for x in model.identify_paths([x.resolve() for x in files])
    ]


def rapidocr(folder, voice):
    import cv2
    from rapidocr import RapidOCR

    page, reader = np.full((480, 800, 3), 255, np.uint8), RapidOCR(params={"Global.log_level": "error"})
    for n, line in enumerate(LINES):
        cv2.putText(page, line, (30, 100 + 120 * n), cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 0, 0), 2)

    def read():
        found = reader(page)
        return [list(found.txts), list(map(float, found.scores)), found.boxes.tolist()]

    return read


def piper(folder, voice):
    from piper import PiperVoice, SynthesisConfig

    speaker, without_noise = PiperVoice.load(voice), SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak():
        chunks = [x.audio_float_array for x in speaker.synthesize(" ".join(LINES), without_noise)]
        if not (folder / "speech.npy").exists():
            np.save(folder / "speech.npy", np.concatenate([np.pad(x, 20_000) for x in chunks]))
        return [x[::50].tolist() for x in chunks]

    return speak


def silero(folder, voice):
    """It listens to what Piper has said."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    speech, model = np.load(folder / "speech.npy"), load_silero_vad(onnx=True)
    resampled = np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)
    sound = torch.from_numpy(np.float32(resampled))
    return lambda: [[x["start"], x["end"]] for x in get_speech_timestamps(sound, model)]


def main(name, folder, voice):
    spent, run = [], onnxruntime.InferenceSession.run

    def timed_run(*arguments, **options):
        start = time.perf_counter()
        outputs = run(*arguments, **options)
        spent[-1] += time.perf_counter() - start
        return outputs

    onnxruntime.InferenceSession.run = timed_run
    job = globals()[name](Path(folder), voice)
    for _ in range(1 + TURNS):
        spent.append(0)
        result = job()
    print(
        json.dumps(
            {"runtime": onnxruntime.__name__, "result": result, "seconds": statistics.median(spent[1:])}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
