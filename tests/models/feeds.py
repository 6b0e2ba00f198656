"""Seeded inputs for each model, at several shapes. The first of each is what torch traces."""

from functools import partial

import numpy as np


def cache_names(layers):
    return [f"past.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


GPT2_CACHE = cache_names(6)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tokens(batch, length):
    return np.random.default_rng(length).integers(1000, 30000, (batch, length))


def padding_mask(batch, length):
    """Each row after the first is one shorter."""
    return (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)


def images(batch, height, width):
    return {"pixel_values": normal(batch, 3, height, width)}


def caches(layers, batch, heads, past):
    return dict(zip(cache_names(layers), normal(2 * layers, batch, heads, past, 64), strict=True))


def cached_text(batch, past, length, layers=6, heads=12):
    text = {"input_ids": tokens(batch, length), "attention_mask": np.ones((batch, past + length), np.int64)}
    return text | caches(layers, batch, heads, past)


def features(batch):
    return {"input_features": normal(batch, 80, 3000)}


def cached_speech(batch, past, length):
    return {"input_ids": tokens(batch, length), "encoded": normal(batch, 1500, 384)} | caches(
        4, batch, 6, past
    )


def translation(batch, source, target):
    return {
        "input_ids": tokens(batch, source),
        "attention_mask": padding_mask(batch, source),
        "decoder_input_ids": tokens(batch, target),
    }


def speech(batch, length):
    return {"input_features": normal(batch, 80, 3000), "decoder_input_ids": tokens(batch, length)}


def sentences(batch, length):
    ids = tokens(batch, length)
    return {"input_ids": ids, "attention_mask": padding_mask(batch, length), "token_type_ids": ids % 2}


SIZES = {
    "resnet-18": (images, [(2, 96, 128), (1, 224, 224), (3, 33, 47)]),
    "resnet-50": (images, [(2, 96, 128), (1, 224, 224), (3, 33, 47)]),
    "mobilenet-v2": (images, [(2, 96, 128), (1, 224, 224), (3, 33, 47)]),
    "distilgpt2": (cached_text, [(2, 5, 3), (1, 0, 7), (3, 40, 1)]),
    "smollm2": (partial(cached_text, layers=30, heads=3), [(2, 5, 3), (1, 0, 37), (3, 40, 1)]),
    "whisper-encoder": (features, [(2,), (1,)]),
    "whisper-decoder": (cached_speech, [(2, 5, 3), (1, 0, 4), (1, 19, 1)]),
    "vit-base": (images, [(2, 224, 224), (1, 224, 224), (3, 224, 224)]),
    "t5-small": (translation, [(2, 9, 4), (1, 1, 1), (3, 40, 21)]),
    "whisper-tiny": (speech, [(2, 4), (1, 1), (1, 19)]),
    "detr-resnet-50": (images, [(2, 96, 128), (1, 224, 160), (1, 75, 131)]),
    "minilm": (sentences, [(2, 37), (1, 1), (1, 128)]),
}
