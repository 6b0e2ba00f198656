"""Seeded models for the PyTorch benchmarks, at batch sizes that people train with."""

from functools import partial

import torch
import transformers
from torch.nn.functional import cross_entropy

CLASSES = 10


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).logits


def minilm():
    config = transformers.BertConfig(
        hidden_size=384,
        num_hidden_layers=6,
        intermediate_size=1536,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        num_labels=CLASSES,
    )
    ids, mask = torch.randint(1000, 30000, (32, 128)), torch.ones(32, 128, dtype=torch.int64)
    mask[-1, -3:] = 0
    return transformers.BertForSequenceClassification(config), (ids, mask), torch.randint(CLASSES, (32,))


def llama():
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    ids = torch.randint(config.vocab_size, (8, 513))
    return transformers.LlamaForCausalLM(config), (ids[:, :-1].clone(),), ids[:, 1:].flatten()


def _classifier(config):
    model = transformers.AutoModelForImageClassification.from_config(config(num_labels=CLASSES))
    return model, (torch.randn(32, 3, 224, 224),), torch.randint(CLASSES, (32,))


_VIT_TINY = partial(transformers.ViTConfig, hidden_size=192, num_attention_heads=3, intermediate_size=768)
_RESNET_18 = partial(
    transformers.ResNetConfig, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
)
MODELS = {
    "MiniLM": minilm,
    "Llama": llama,
    "ViT-tiny": partial(_classifier, _VIT_TINY),
    "ResNet-18": partial(_classifier, _RESNET_18),
}


def case(name):
    """A module, its inputs, and the function from its result to a loss."""
    torch.manual_seed(0)
    model, inputs, labels = MODELS[name]()
    return Logits(model).train(), inputs, lambda logits: cross_entropy(logits.flatten(0, -2), labels)


class Broken(torch.nn.Module):
    """An encoder that leaves the graph in every layer, and runs an op in eager there."""

    def __init__(self, width=256, layers=8):
        super().__init__()
        make = (
            partial(torch.nn.Linear, width, 4 * width),
            torch.nn.GELU,
            partial(torch.nn.Linear, 4 * width, width),
        )
        self.layers = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.LayerNorm(width), *(part() for part in make)) for _ in range(layers)
        )

    def forward(self, x):
        for layer in self.layers:
            x = _with_a_break(layer, x)
        return x


def _with_a_break(layer, x):
    return _in_eager(x + layer(x))


@torch.compiler.disable
def _in_eager(x):
    return x.clamp(-10, 10)
