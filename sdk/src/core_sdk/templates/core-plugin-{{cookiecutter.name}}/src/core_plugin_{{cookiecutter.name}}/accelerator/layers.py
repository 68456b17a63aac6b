"""Which ops the accelerator takes, and how they are scheduled."""

import core_compiler as cc
from core_sdk import npu


def take(offer: cc.Offer) -> cc.Value | str:
    """Is asked about each op. A reason leaves it to the host, and shows in `sdk explain`."""
    if offer.value.op not in (cc.ops.conv, cc.ops.matmul):
        return "the accelerator has only a matrix unit"
    return npu.take_layer(offer)  # a product, with its bias, scales, zero points and activation


# `requantise` is how a tile of finished sums leaves the scratchpad. Pass your own for another way.
STRATEGY = cc.Strategy(
    npu.LAYER.name, "{{ cookiecutter.name }}", npu.tiled("matmul.{{ cookiecutter.name }}", npu.requantise)
)
