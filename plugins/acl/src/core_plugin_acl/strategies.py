"""The kernel of an offloaded layer: one call to the bridge."""

from __future__ import annotations

import math

import numpy as np

import core_compiler as cc
from core_compiler import ir

from . import layers
from .options import AclOptions

_NAMES = {
    layers.CONV: "conv.acl",
    layers.DEPTHWISE: "conv.acl.depthwise",
    layers.DENSE: "matmul.acl",
    layers.POOL: "pool.acl",
}


def _call(k: ir.Builder, workload: cc.Workload) -> None:
    options, anchor = workload.target.options, workload.group.anchor
    assert isinstance(options, AclOptions)
    words = cc.Table(workload.attrs["layer"].words(options.num_cores or 0), "int32")
    buffers = [words, workload.output, *(x for x in workload.inputs if isinstance(x, ir.Buffer))]

    def meaning(_: cc.Array, out: cc.Array, *flat: cc.Array) -> None:
        operands = (
            cc.constant(data[: math.prod(x.shape)].reshape(x.shape))
            for data, x in zip(flat, anchor.inputs, strict=True)
        )
        out[: anchor.size] = np.ravel(anchor.op(*operands, **anchor.attrs).array())

    arguments = ", ".join(f"ptr ${n}" if n < len(buffers) else "ptr null" for n in range(6))
    run = ir.Intrinsic(
        "acl.run",
        "acl",
        tuple(f"{buffer.dtype}*" for buffer in buffers),
        None,
        {"llvm": f"call void @core_acl_run({arguments})"},
        meaning,
        {"llvm": "declare void @core_acl_run(ptr, ptr, ptr, ptr, ptr, ptr)"},
    )
    k.call(run, *(buffer.address() for buffer in buffers))


STRATEGIES = [cc.Strategy(op.name, "acl", cc.Schedule(name, _call)) for op, name in _NAMES.items()]
