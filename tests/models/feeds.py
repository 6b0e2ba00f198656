"""Seeded inputs for each model, at several shapes. The first of each is what torch traces."""

import numpy as np

GPT2_CACHE = [f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value")]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tokens(batch, length):
    return np.random.default_rng(length).integers(1000, 30000, (batch, length))


def padding_mask(batch, length):
    """Each row after the first is one shorter."""
    return (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)


def images(batch, height, width):
    return {"pixel_values": normal(batch, 3, height, width)}


def cached_text(batch, past, length):
    cache = normal(len(GPT2_CACHE), batch, 12, past, 64)
    text = {"input_ids": tokens(batch, length), "attention_mask": np.ones((batch, past + length), np.int64)}
    return text | dict(zip(GPT2_CACHE, cache, strict=True))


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
    "vit-base": (images, [(2, 224, 224), (1, 224, 224), (3, 224, 224)]),
    "t5-small": (translation, [(2, 9, 4), (1, 1, 1), (3, 40, 21)]),
    "whisper-tiny": (speech, [(2, 4), (1, 1), (1, 19)]),
    "detr-resnet-50": (images, [(2, 96, 128), (1, 224, 160), (1, 75, 131)]),
    "minilm": (sentences, [(2, 37), (1, 1), (1, 128)]),
}
