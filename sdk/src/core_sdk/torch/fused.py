"""The fused operators that torch.nn's transformers use for inference, spelt out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_shares: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Any mask hides where it is not 0. One of type 1 is for each sequence's keys."""
    q, k, v = (
        functional.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == 1 else mask
        scores = scores + torch.where(hidden != 0, -torch.inf, 0).to(scores.dtype)
    shares = scores.softmax(-1)
    result = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (shares.mean(1) if average else shares) if need_shares else None


def _encoder_layer(x: Tensor, *args: Any) -> Tensor:
    attention, (gelu, norm_first, eps), (mask, mask_type) = args[:6], args[6:9], (*args, None, None)[17:19]
    first_norm, second_norm, expand, project = (args[n : n + 2] for n in range(9, 17, 2))

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed(y: Tensor) -> Tensor:
        activation = functional.gelu if gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *expand)), *project)

    for block, norm in ((attend, first_norm), (feed, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, x.shape[-1:], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), x.shape[-1:], *norm, eps)
    return x


SPELLINGS = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
