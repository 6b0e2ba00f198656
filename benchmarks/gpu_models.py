"""Models with seeded weights, which PyTorch runs as their authors wrote them and we run from ONNX."""

import copy
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers

import farm
from benchmarks.gpu_timing import DEVICE, race_kernel
from benchmarks.harness import TOLERANCE


class Encoder(torch.nn.Module):
    def __init__(self, config, name):
        super().__init__()
        self.model, self.name = transformers.AutoModel.from_config(config), name

    def forward(self, x):
        return self.model(**{self.name: x}).last_hidden_state


def minilm(batch):
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return Encoder(config, "input_ids"), torch.randint(1000, 30000, (batch, 128))


def vision(config, batch):
    return Encoder(config(), "pixel_values"), torch.randn(batch, 3, 224, 224)


_NETWORKS = {
    "MiniLM 1x128": partial(minilm, 1),
    "MiniLM 32x128": partial(minilm, 32),
    "ResNet-50 1": partial(vision, transformers.ResNetConfig, 1),
    "ResNet-50 32": partial(vision, transformers.ResNetConfig, 32),
    "ViT-base 8": partial(vision, transformers.ViTConfig, 8),
}
MODELS = {
    f"{name}, {dtype}": (make, getattr(torch, dtype))
    for dtype in ("float32", "float16")
    for name, make in _NETWORKS.items()
}


def _on_gpu(model, x, dtype):
    return copy.deepcopy(model).to(DEVICE, dtype), x.to(DEVICE, dtype if x.is_floating_point() else None)


@torch.no_grad()
def exported(name, path):
    """The model and its input on the GPU, and its result in float64. `path` gets the ONNX file."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # we keep float32's precision, so the peers must too
    make, dtype = MODELS[name]
    model, x = _on_gpu(*make(), dtype)
    model.eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (x,), path, input_names=["x"], output_names=["y"], opset_version=23, verbose=False
        )
    wide, wide_x = _on_gpu(model, x, torch.float64)
    return model, x, wide(wide_x)


def check(got, eager, exact):
    """An error may be twice eager PyTorch's, since float16 alone exceeds our tolerance."""
    ours, theirs = ((x - exact).abs().max() / exact.abs().max() for x in (got, eager))
    if not ours <= max(TOLERANCE, 2 * theirs):
        raise farm.FarmError(f"its error is {ours:.2g} of the largest value, and PyTorch's is {theirs:.2g}")


@torch.no_grad()
def prepare_model(target, name):
    with tempfile.TemporaryDirectory() as folder:
        model, x, exact = exported(name, path := Path(folder, "model.onnx"))
        program = farm.compile(path, target=target)
    check(torch.tensor(program.run({"x": x.cpu().numpy()})["y"], device=DEVICE), model(x), exact)
    torch.compiler.reset()
    peers = {
        "eager": partial(model, x),
        "compiled": partial(torch.compile(model), x),
        "graphed": partial(torch.compile(model, mode="reduce-overhead"), x),
    }
    for call in 3 * list(peers.values()):  # a CUDA graph is recorded on a later call
        call()
    return partial(race_kernel, program, peers, False)
