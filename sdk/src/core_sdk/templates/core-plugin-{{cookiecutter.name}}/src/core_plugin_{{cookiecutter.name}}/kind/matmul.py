"""A first schedule: right, and slow. The SDK's tutorial makes it fast."""

import core_compiler as cc
from core_compiler import ir


def check(w: cc.Workload) -> str | None:
    """None accepts the workload. A reason passes it on, and shows in `sdk explain`."""
    a, b = w.inputs
    if a.dtype != "float32" or b.dtype != "float32":
        return "it multiplies only float32"
    return None if b.rank == 2 else "its second operand must be one matrix"


@cc.schedule("matmul.{{ cookiecutter.name }}")
def matmul(k: ir.Builder, w: cc.Workload) -> None:
    a, b = w.inputs
    for *row, column in k.parallel(*w.shape):
        total = k.register(0.0)
        for r in k.range(b.shape[0]):
            k.set(total, ir.fma(a[(*row, r)], b[r, column], total))
        w.store(k, (*row, column), total)  # this also applies any fused bias and activation
