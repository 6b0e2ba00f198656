"""Timing on the GPU, by its own clock: ourselves, PyTorch and a plain copy."""

import statistics
from functools import cache, partial

import torch

from benchmarks import torch_graphs
from benchmarks.gpu_replay import replaying
from benchmarks.harness import interleave

DEVICE = "cuda"
_EVICTING_BYTES = 256 << 20  # several times any L2 cache
_HEAD_START_CYCLES = 1 << 21  # about a millisecond


@cache
def _evicting_buffer():
    return torch.empty(_EVICTING_BYTES, dtype=torch.uint8, device=DEVICE)


def _seconds(call, *, alone):
    """A kernel `alone` finds a cold cache, and is queued while the GPU idles, to hide the host's work."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if alone:
        _evicting_buffer().zero_()
        torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def race_kernel(program, peers, alone=True):
    """The median seconds of each side, all on our stream."""
    with replaying(program) as (stream, replay), torch.no_grad():
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            sides = {"ours": replay, **peers}
            times = interleave({name: partial(_seconds, call, alone=alone) for name, call in sides.items()})
    return {name: statistics.median(x) for name, x in times.items()}


def copying(traffic):
    """The peer that only moves so many bytes."""
    origin, destination = torch.zeros(2, traffic // 2, dtype=torch.uint8, device=DEVICE)
    return {"copy": partial(destination.copy_, origin)}


@torch.no_grad()
def kernel_peers(source, graph, inputs, mismatches):
    torch.compiler.reset()  # or it would take this kernel for the last at another shape
    peers = {}
    try:
        module = torch_graphs.translate(graph, torch_graphs.tensors(graph, inputs, DEVICE), DEVICE)
        compiled = torch.compile(module, fullgraph=True, dynamic=False)
        for name, run in {"eager": module, "compiled": compiled}.items():
            peers[name] = partial(run, *torch_graphs.tensors(graph, inputs, DEVICE))
            if problems := mismatches(torch_graphs.arrays(source, peers[name]())):
                raise ValueError(f"{name}: {problems[0]}")
    except Exception as error:  # whatever PyTorch cannot do leaves only this kernel out
        print(f"  PyTorch is left out: {error!s:.200}", flush=True)
        return {}
    return peers
