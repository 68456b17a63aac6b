"""An instruction, and a schedule that is built around it."""

import core_compiler as cc
from core_compiler import ir

LANES = 8

# Put your instruction's LLVM intrinsic in the body. `meaning` is what the interpreter runs, and
# `sdk test` checks that the two agree.
_DEFINITION = """
define internal <8 x float> @{{ cookiecutter.name }}.mac(<8 x float> %total, float %a, <8 x float> %b) alwaysinline {
  %one = insertelement <8 x float> poison, float %a, i32 0
  %all = shufflevector <8 x float> %one, <8 x float> poison, <8 x i32> zeroinitializer
  %product = fmul contract <8 x float> %all, %b
  %sum = fadd contract <8 x float> %total, %product
  ret <8 x float> %sum
}"""

MAC = ir.Intrinsic(
    name="{{ cookiecutter.name }}.mac",
    key="{{ cookiecutter.name }}",
    params=("float32x8", "float32", "float32x8"),
    result="float32x8",
    emit={"llvm": "call <8 x float> @{{ cookiecutter.name }}.mac(<8 x float> $0, float $1, <8 x float> $2)"},
    declare={"llvm": _DEFINITION},
    meaning=lambda total, a, b: total + a * b,
)


def check(w: cc.Workload) -> str | None:
    """None accepts the workload. A reason passes it on, and shows in `sdk explain`."""
    a, b = w.inputs
    if a.dtype != "float32" or b.dtype != "float32":
        return "it multiplies only float32"
    if b.rank != 2 or b.shape[1] % LANES:
        return f"its second operand must be one matrix, with a multiple of {LANES} columns"
    return None


def space(w: cc.Workload) -> list[cc.Config]:
    """The configurations, best first. Dispatch takes the first, and `sdk tune` tries them all."""
    return [{"vectors": n} for n in (8, 4, 2, 1) if w.shape[-1] % (n * LANES) == 0]


@cc.schedule("matmul.{{ cookiecutter.name }}", space)
def matmul(k: ir.Builder, w: cc.Workload, vectors: int) -> None:
    a, b = w.inputs
    for *row, tile in k.parallel(*w.shape[:-1], w.shape[-1] // (vectors * LANES)):
        columns = [(tile * vectors + v) * LANES + ir.lane(LANES) for v in range(vectors)]
        totals = [k.register(0.0, LANES) for _ in columns]
        for r in k.range(b.shape[0]):
            for total, column in zip(totals, columns, strict=True):
                k.set(total, k.call("{{ cookiecutter.name }}.mac", total, a[(*row, r)], b[r, column]))
        for total, column in zip(totals, columns, strict=True):
            w.store(k, (*row, column), total)  # this also applies any fused bias and activation
