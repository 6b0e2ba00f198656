"""Train the census, compiled and in eager: `FARM_SHARED=... python -m tests.pytorch.census`."""

import os
import sys
from importlib import import_module

import torch

from tests.pytorch.comparing import compiled

STEPS, BATCHES, TOLERANCE = 20, (2, 3, 4, 5), 1e-4


def losses(make, wrap):
    model, cases, found = make().module, [make(batch) for batch in BATCHES], []
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    forward, step = wrap(model), wrap(optimiser.step)
    for n in range(STEPS):
        _, inputs, loss = cases[n % len(cases)]
        optimiser.zero_grad()
        (value := loss(forward(*inputs))).backward()
        step()
        found.append(value.item())
    return torch.tensor(found)


def main():
    sys.path.insert(0, f"{os.environ['FARM_SHARED']}/torch")
    census, errors = import_module("models").CENSUS, []
    del census["lstm"]  # which Dynamo leaves to eager
    for name, make in census.items():
        torch.compiler.reset()
        errors.append((losses(make, compiled) - losses(make, lambda x: x)).abs().max().item())
        print(f"{name}: losses within {errors[-1]:.1e} of eager's", flush=True)
    return int(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main())
