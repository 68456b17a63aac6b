"""Matrix products, and what can be written with them."""

import math
from collections import Counter

from core_compiler import DType, Value, ops

from .. import tensors as t
from ..ranges import saturated
from ..scope import Call
from ..table import operator


@operator("MatMul")
def matmul(n: Call, a: Value, b: Value) -> Value:
    return t.cast(t.matmul(a, b), a.dtype)


@operator("Gemm")
def gemm(
    n: Call,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transa: int,
    transb: int,
) -> Value:
    t.expect(a.rank and b.rank == 2, "it takes vectors and a matrix")
    y = t.matmul(t.move(a, -1, -2) if transa and a.rank > 1 else a, t.move(b, 0, bool(transb)))
    if y.dtype.is_integer and (alpha % 1 or beta % 1):
        y = t.cast(y, DType.FLOAT64)
    y = y * alpha if alpha != 1 else y
    if c and beta:
        y = y + (t.cast(c, y.dtype) * beta if beta != 1 else t.cast(c, y.dtype))
    return saturated(y, a.dtype)


Term = tuple[Value, list[str]]
"""An operand of Einsum, and a label for each axis."""


def _labels(text: str, dots: int) -> list[str]:
    """An ellipsis has `dots` axes, numbered from the last so that they line up as they broadcast."""
    before, ellipsis, after = text.partition("...")
    return [*before, *(map(str, range(dots, 0, -1)) if ellipsis else ()), *after]


def _arranged(term: Term, labels: list[str]) -> Value:
    x, own = term
    return t.transpose(x, map(own.index, labels))


def _pruned(term: Term, needed: set[str]) -> Term:
    """Takes the diagonal of each repeated label, and sums over those that are not needed."""
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        rest = [axis for axis in range(x.rank) if axis not in pair]
        side, other = (x.shape[axis] for axis in pair)
        t.expect(side == other, f"the label {repeated!r} has two sizes")
        square = t.merge(t.transpose(x, rest + pair), x.rank - 2, x.rank)
        x = t.select(square, {-1: range(0, side * side, side + 1)})
        labels = [*(labels[axis] for axis in rest), repeated]
    if gone := [axis for axis, label in enumerate(labels) if label not in needed]:
        x = t.squeeze(t.reduce(x, "sum", *gone), *gone)
    return x, [label for label in labels if label in needed]


def _contracted(a: Term, b: Term, needed: set[str]) -> Term:
    """One batched matrix product."""
    a, b = _pruned(a, needed | set(b[1])), _pruned(b, needed | set(a[1]))
    batch = [label for label in a[1] if label in b[1] and label in needed]
    depth = [label for label in a[1] if label in b[1] and label not in needed]
    rows, columns = ([label for label in x[1] if label not in batch + depth] for x in (a, b))
    left, right = _arranged(a, batch + rows + depth), _arranged(b, batch + depth + columns)
    first, middle = len(batch), len(batch + rows)
    height, width = left.shape[first:middle], right.shape[first + len(depth) :]
    pairs = zip(left.shape[middle:], right.shape[first:], strict=False)
    common = [m if n == 1 else n for m, n in pairs]
    left = t.broadcast(left, (*left.shape[:middle], *common))
    right = t.broadcast(right, (*right.shape[:first], *common, *width))
    left = t.reshape(left, (*left.shape[:first], math.prod(height), math.prod(common)))
    right = t.reshape(right, (*right.shape[:first], math.prod(common), math.prod(width)))
    if left.dtype is not right.dtype:
        left, right = (t.cast(x, x.dtype.accumulator) for x in (left, right))
    product = ops.matmul(left, right) if depth else left * right
    return t.reshape(product, (*product.shape[:first], *height, *width)), batch + rows + columns


@operator("Einsum")
def einsum(n: Call, *inputs: Value, equation: str) -> Value:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    operands = zip(inputs, given.split(","), strict=True)
    terms = [(x, _labels(text, dots=x.rank - len(text.replace("...", "")))) for x, text in operands]
    t.expect(all(x.rank == len(labels) for x, labels in terms), "each axis needs one label")
    uses = Counter(label for _, labels in terms for label in labels)
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in uses if uses[x] == 1 and x.isalpha()))
    output = _labels(wanted, sum(label.isdigit() for label in uses))
    result, *rest = terms
    while rest:
        term, *rest = rest
        result = _contracted(result, term, set(output).union(*(labels for _, labels in rest)))
    return t.cast(_arranged(_pruned(result, set(output)), output), inputs[0].dtype)


@operator("Det", wide=True)
def determinant(n: Call, x: Value) -> Value:
    """By elimination, with the greatest pivot of each column."""
    t.expect(x.shape[-1] == x.shape[-2], "it takes square matrices")
    result = t.full((*x.shape[:-2], 1, 1), 1, x.dtype)
    while side := x.shape[-1]:
        best = ops.arg_reduce(ops.absolute(t.narrow(x, -1, 0, 1)), kind="max", axis=x.rank - 2)
        row = ops.gather_elements(x, t.broadcast(best, (*best.shape[:-1], side)), axis=x.rank - 2)
        others = ops.where(ops.equal(t.iota(x.shape, -2), best), t.narrow(x, -2, 0, 1), x)
        pivot = t.narrow(row, -1, 0, 1)
        result *= ops.where(ops.equal(best, 0), pivot, ops.negate(pivot))
        factors = t.narrow(others, -1, 0, 1) / ops.where(ops.equal(pivot, 0), 1, pivot)
        x = t.select(others - factors * row, {-2: range(1, side), -1: range(1, side)})
    return t.squeeze(result, -2, -1)
