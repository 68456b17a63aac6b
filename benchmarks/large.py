"""The work that large GPUs are bought for. Each is a network, its inputs, its batch and its type."""

import numpy as np
import torch
from models import image, tokens
from networks import FirstOutput, convolutional, transformer
from torch import nn
from torch.nn import functional


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Residual(nn.Module):
    """A diffusion U-Net's block: twice a group norm, SiLU and a 3x3 convolution."""

    def __init__(self, before, after):
        super().__init__()
        steps = [(nn.GroupNorm(32, n), nn.SiLU(), nn.Conv2d(n, after, 3, padding=1)) for n in (before, after)]
        self.steps = nn.Sequential(*steps[0], *steps[1])
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x):
        return self.steps(x) + self.skip(x)


class Llama(nn.Module):
    """One layer, with heads of 128."""

    def __init__(self, width=2048, length=2048):
        super().__init__()
        inner = width * 11 // 4
        self.gains = nn.Parameter(torch.rand(2, width) + 0.5)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)
        angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(64) / 64)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def norm(self, x, n):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.gains[n] * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def rotate(self, x):
        return x * self.cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * self.sin

    def forward(self, x):
        y = self.norm(x, 0)
        q, k, v = (f(y).view(*x.shape[:2], -1, 128).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = functional.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.norm(x, 1)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


def normal(*shape, names="x"):
    return lambda batch, rng: {name: rng.standard_normal((batch, *shape), np.float32) for name in names}


def attention(**options):
    return Function(lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, **options))


VIT_L = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
HEADS = normal(16, 4096, 128, names="qkv")
LARGE = {
    "product": (lambda: nn.Linear(4096, 4096, bias=False), normal(4096), 8192, "fp16"),
    "attention": (attention, HEADS, 2, "fp16"),
    "causal": (lambda: attention(is_causal=True), HEADS, 2, "fp16"),
    "unet": (
        lambda: nn.Sequential(Residual(320, 320), Residual(320, 640), Residual(640, 640)),
        normal(320, 64, 64),
        8,
        "fp16",
    ),
    "llama": (lambda: nn.Sequential(*(Llama() for _ in range(4))), normal(2048, 2048), 2, "fp16"),
    "vit-l": (
        lambda: transformer("ViTForImageClassification", num_labels=1000, **VIT_L),
        image(),
        32,
        "fp16",
    ),
    "bert": (lambda: transformer("BertModel", False), tokens(512), 32, "fp16"),
    "resnet50-128": (lambda: convolutional("resnet50"), image(), 128, "fp16"),
    "top-k": (lambda: FirstOutput(Function(lambda x: x.topk(50))), normal(128_000), 8, "fp32"),
    "cumsum": (lambda: Function(lambda x: x.cumsum(1)), normal(128_000), 8, "fp32"),
    "sort": (lambda: FirstOutput(Function(lambda x: x.topk(128_000))), normal(128_000), 8, "fp32"),
}
