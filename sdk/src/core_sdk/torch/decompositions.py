"""Which operators PyTorch spells out in simpler ones before we see them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from . import fused, operators  # noqa: F401
from .calls import leaves
from .table import lowering_of

_BEYOND_THE_CORE = """
    _addmm_activation _batch_norm_with_update_functional _native_batch_norm_legit_functional
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d dist elu
    linalg_vector_norm narrow_copy native_batch_norm special_ndtr unbind_copy upsample_bicubic2d
    upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    table = _core_aten_decompositions_post_autograd()
    table |= get_decompositions([getattr(aten, name) for name in _BEYOND_THE_CORE.split()])
    table |= fused.SPELLINGS
    wanted = {op: _for_real_numbers(spelling) for op, spelling in table.items() if _is_wanted(op)}
    return wanted | {aten.leaky_relu.default: _leaky_relu}


def _leaky_relu(x: torch.Tensor, slope: Any = 0.01) -> torch.Tensor:
    """PyTorch lets a float vary only where it meets a tensor in arithmetic."""
    return torch.where(x > 0, x, x * slope)


def for_export() -> dict[Any, Callable[..., Any]]:
    """An exported program also has the composite operators, which AOTAutograd spells out unasked."""
    core, usual = _core_aten_decompositions_post_autograd(), torch.export.default_decompositions()
    return {op: spelling for op, spelling in usual.items() if op not in core} | decompositions()


def _is_wanted(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded not in op.tags and not lowering_of(str(op))


def _for_real_numbers(spelling: Callable[..., Any]) -> Callable[..., Any]:
    """What PyTorch will run anyway stays whole."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        tensors = filter(torch.is_tensor, leaves((args, kwargs)))
        if any(x.is_complex() or x.layout is not torch.strided for x in tensors):
            return NotImplemented
        return spelling(*args, **kwargs)

    return decompose
