"""Fine-tune a small transformer through torch.compile(backend="farm"). It needs no C++ compiler.

The model first learns to name a sequence's smallest token, and is then fine-tuned to name the largest.
"""

import sys
import time

import torch
from torch import nn

TOKENS, WIDTH = 16, 32


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.05, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, ids):
        return self.head(self.encoder(self.embedding(ids)).mean(1))


def batch():
    return torch.randint(TOKENS, (128, 6))


def train(model, label):
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(300):
        ids = batch()
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(ids), label(ids, 1)).backward()
        optimiser.step()


def accuracy(model):
    ids = batch()
    return (model(ids).argmax(1) == ids.amax(1)).float().mean()


def main():
    torch.manual_seed(0)
    model = Classifier()
    train(model, torch.amin)
    print(f"accuracy before: {accuracy(model):.0%}")

    start = time.perf_counter()
    compiled = torch.compile(
        model, backend="farm", options={"strict": True, "profile": "--profile" in sys.argv}
    )
    train(compiled, torch.amax)
    print(f"compiled and fine-tuned in {time.perf_counter() - start:.1f} s")
    print(f"accuracy after: {accuracy(model):.0%}")


if __name__ == "__main__":
    main()
