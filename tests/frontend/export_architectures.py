"""Exports small transformers architectures with seeded weights: `python THIS FOLDER [NAME...]`.

Each gives NAME.onnx, with free sizes where its exporter can, and inputs in NAME.N.npz. A name that
ends in "dynamo" goes through PyTorch's new exporter, and the others through its old one.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hub

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
WORDS = {"vocab_size": 300}
RNG = np.random.default_rng(0)


def real(*shape):
    return RNG.standard_normal(shape, np.float32)


def text(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[-1, length - 3 :] = 0
    return {"input_ids": RNG.integers(3, 300, (batch, length)), "attention_mask": mask}


def texts():
    return [text(2, 11), text(3, 17)]


def images(size=64):
    return [{"pixel_values": real(batch, 3, size, size)} for batch in (2, 3)]


def steps(heads, depth):
    """A decoder's inputs: several new tokens, one, then a prompt with an empty cache."""

    def step(new, past):
        cache = {f"past{n}": real(2, heads, past, depth) for n in range(4)}
        return text(2, new) | {"attention_mask": np.ones((2, past + new), np.int64)} | cache

    return [step(3, 5), step(1, 8), step(6, 0)]


def seq2seq(inputs):
    return [x | {"decoder_input_ids": RNG.integers(3, 300, (len(next(iter(x.values()))), 5))} for x in inputs]


def stack(prefix):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 96}
    return {f"{side}_{key}": n for side in prefix for key, n in sizes.items()}


BOTH = {"d_model": 64, **stack(("encoder", "decoder")), **WORDS, "use_cache": False}
LLAMA = {**SMALL, **WORDS, "num_key_value_heads": 2}
ARCHITECTURES = {
    "bert": ("BertModel", SMALL | WORDS, texts),
    "bert-dynamo": ("BertModel", SMALL | WORDS, texts),
    "distilbert": (
        "DistilBertModel",
        {"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 96} | WORDS,
        texts,
    ),
    "deberta": (
        "DebertaV2Model",
        SMALL | WORDS | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
        texts,
    ),
    "t5": (
        "T5Model",
        {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "use_cache": False} | WORDS,
        lambda: seq2seq(texts()),
    ),
    "bart": ("BartModel", BOTH, lambda: seq2seq(texts())),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4} | WORDS, lambda: steps(4, 16)),
    "llama": ("LlamaForCausalLM", LLAMA, lambda: steps(2, 16)),
    "llama-dynamo": ("LlamaForCausalLM", LLAMA, lambda: steps(2, 16)),
    "vit-dynamo": ("ViTModel", SMALL | {"image_size": 64}, images),
    "swin": (
        "SwinModel",
        {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
        images,
    ),
    "convnext": (
        "ConvNextModel",
        {"hidden_sizes": [16, 24, 32, 48], "depths": [1] * 4, "layer_scale_init_value": 1.0},
        images,
    ),
    "segformer": ("SegformerForSemanticSegmentation", {"depths": [1] * 4, "decoder_hidden_size": 32}, images),
    "mobilevit": ("MobileViTModel", {"image_size": 64, "initializer_range": 0.1}, images),
    "whisper-dynamo": (
        "WhisperModel",
        BOTH | {"max_source_positions": 20, "pad_token_id": 0},
        lambda: seq2seq([{"input_features": real(n, 80, 40)} for n in (2, 3)]),
    ),
    "wav2vec2": (
        "Wav2Vec2Model",
        SMALL | {"conv_dim": [32] * 7},
        lambda: [{"input_values": real(2, n)} for n in (2000, 3111)],
    ),
}


class Flat(torch.nn.Module):
    """Takes and gives only tensors, with a decoder's cache among them."""

    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *tensors):
        given = dict(zip(self.names, tensors, strict=True))
        past = [given.pop(name) for name in self.names if name.startswith("past")]
        if not past:
            return self.network(**given)[0]
        cache = hub.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.network(**given, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(folder, name):
    architecture, config, make_inputs = ARCHITECTURES[name]
    torch.manual_seed(0)
    kind, inputs = getattr(hub, architecture), make_inputs()
    first = inputs[0]
    free = {
        key: [a for a in range(x.ndim) if any(other[key].shape[a] != x.shape[a] for other in inputs)]
        for key, x in first.items()
    }
    if dynamo := name.endswith("dynamo"):
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values())
        options = {"dynamic_shapes": (shapes,)}
    else:
        axes = {key: {a: f"{key}_{a}" for a in axes} for key, axes in free.items()}
        options = {"dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(
        Flat(kind(kind.config_class(**config)), list(first)).eval(),
        tuple(map(torch.from_numpy, first.values())),
        folder / f"{name}.onnx",
        input_names=list(first),
        dynamo=dynamo,
        **options,
    )
    for number, arrays in enumerate(inputs):
        np.savez(folder / f"{name}.{number}.npz", **arrays)


if __name__ == "__main__":
    for chosen in sys.argv[2:] or ARCHITECTURES:
        export(Path(sys.argv[1]), chosen)
