"""The loop IR: what schedules build and code generators consume."""

from . import operators as operators
from .affine import as_index, counters, lane, lane_stride, multiple_of, ravel, terms_of, unravel
from .arith import (
    as_expr,
    binary,
    bitcast,
    clamp,
    const,
    fma,
    fold_lanes,
    guard,
    inside,
    is_const,
    join,
    lanes_of,
    masked,
    maximum,
    minimum,
    rewrite,
    shuffle,
    splat,
    unary,
    where,
)
from .builder import Builder
from .halves import half_bits, half_value
from .instructions import COPY, FILL, MULTIPLY, Instruction, Issue, View
from .kernel import Kernel
from .meaning import MATH_FUNCTIONS, OPERATIONS, perform
from .nodes import (
    Address,
    Affine,
    Apply,
    Call,
    Const,
    Expr,
    Free,
    Index,
    IndexLike,
    Intrinsic,
    Lane,
    Load,
    Operand,
    Register,
    Shuffle,
    Var,
    parse_type,
    walk,
)
from .printer import format_statement
from .statements import (
    Allocate,
    Assign,
    Barrier,
    Effect,
    For,
    If,
    Let,
    Prefetch,
    Stmt,
    Store,
    statements,
)
from .tensors import Buffer, Tensor
from .verify import alignment, bind, peak_bytes, verify

__all__ = [
    "COPY", "FILL", "MATH_FUNCTIONS", "MULTIPLY", "OPERATIONS", "Address", "Affine", "Allocate", "Apply",
    "Assign", "Barrier", "Buffer", "Builder", "Call", "Const", "Effect", "Expr", "For", "Free", "If",
    "Index", "IndexLike", "Instruction", "Intrinsic", "Issue", "Kernel", "Lane", "Let", "Load", "Operand",
    "Prefetch", "Register", "Shuffle", "Stmt", "Store", "Tensor", "Var", "View", "alignment", "as_expr",
    "as_index", "binary", "bind", "bitcast", "clamp", "const", "counters", "fma", "fold_lanes",
    "format_statement", "guard", "half_bits", "half_value", "inside", "is_const", "join", "lane",
    "lane_stride", "lanes_of", "masked", "maximum", "minimum", "multiple_of", "parse_type", "peak_bytes",
    "perform", "ravel", "rewrite", "shuffle", "splat", "statements", "terms_of", "unary", "unravel",
    "verify", "walk", "where",
]  # fmt: skip
