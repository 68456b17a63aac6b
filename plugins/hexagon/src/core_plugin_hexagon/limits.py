"""What HVX can run. LLVM aborts on some other vector code, so it is never shown any."""

from __future__ import annotations

from collections.abc import Iterator

from core_compiler import DType, ir
from core_compiler.ir import Expr

from .fixedpoint import BYTES, high_factors
from .scalarise import regroups
from .target import VECTOR_BYTES

_MOVES = {"bitcast", "select"}
_ARITHMETIC = {"add", "sub", "mul", "fma", "neg", "fabs", "min", "max", "shl", "shr"}
_LOGIC = {"lt", "le", "eq", "ne", "and", "or", "xor"}


def is_wide(kernel: ir.Kernel) -> bool:
    """Whether it has vectors of more than a word of bytes, which are worth HVX."""
    return any(x.lanes > 4 for x in kernel.exprs)


def obstacle(kernel: ir.Kernel, features: frozenset[str]) -> str | None:
    """Why HVX cannot run a kernel. A store is seldom why, since it can go lane by lane."""
    for stmt in ir.statements(kernel.body):
        if not _can_go_lane_by_lane(stmt) and (reason := next(obstacles_in(stmt, features), None)):
            return reason
    return None


def _can_go_lane_by_lane(stmt: ir.Stmt) -> bool:
    """Whether it is a store in which no lane depends on another."""
    if not isinstance(stmt, ir.Store):
        return False
    parts = list(ir.walk(*stmt.exprs))
    rereads = (x.index for x in parts if isinstance(x, ir.Load) and x.buffer is stmt.buffer)
    mixes = any(isinstance(x, ir.Shuffle | ir.Call) or regroups(x) for x in parts)
    return not mixes and all(index is stmt.index for index in rereads)


def obstacles_in(stmt: ir.Stmt, features: frozenset[str]) -> Iterator[str]:
    """Each reason why HVX cannot run one statement."""
    for access in (stmt, *ir.walk(*stmt.exprs)):
        if isinstance(access, ir.Load | ir.Store):
            _, stride = ir.lane_stride(access.index) or (None, None)
            if stride not in (0, 1) or (access.mask is not None and access.mask.lanes > 1):
                yield "its vectors would not lie whole in memory"
    values = [stmt.value] if isinstance(stmt, ir.Store | ir.Let | ir.Assign) else list(stmt.exprs)
    if any(x.lanes > 1 and x.dtype is DType.BOOL for x in values):
        yield "HVX cannot keep bools"
    seen = set()
    while values:
        if (x := values.pop()) not in seen:
            seen.add(x)
            factors = high_factors(x)
            values += factors or ([] if isinstance(x, ir.Load) else x.args)
            if (x.lanes > 1 or regroups(x)) and not factors and (lacking := _lacking(x, features)):
                yield f"HVX has no {lacking}"


def _lacking(x: Expr, features: frozenset[str]) -> str | None:
    """What one vector operation needs that is not there."""
    types = {y.dtype for y in (x, *x.args) if y.lanes > 1}
    match x:
        case _ if x.dtype not in (*BYTES, DType.INT32, DType.FLOAT32, DType.BOOL):
            return f"vectors of {x.dtype}"
        case _ if x.lanes * x.dtype.size > VECTOR_BYTES:
            return f"vectors of {x.lanes} lanes"
        case ir.Apply(op=op) if op not in _MOVES and DType.FLOAT32 in types:
            if "hvx-qfloat" not in features:
                return "floating point, unless given -mattr=+hvx-qfloat"
            return None if op in _ARITHMETIC | _LOGIC else f"{op} of floats"
        case ir.Apply(op="cast" | "bitcast", args=[arg]):
            return f"{x.dtype} from {arg.dtype}" if DType.BOOL in types or 1 in (arg.lanes, x.lanes) else None
        case ir.Apply(op=op, dtype=DType.BOOL) if x.args[0].dtype is DType.BOOL:
            if op not in ("and", "or", "xor") or min(arg.lanes for arg in x.args) == 1:
                return f"such {op} of bools"
        case ir.Apply(op=op) if op in _MOVES | _ARITHMETIC | _LOGIC:
            if len({whole_lanes(dtype) for dtype in types}) > 1:
                return f"{op} between {' and '.join(sorted(types))}"
        case ir.Apply(op=op):
            return op
        case _ if x.dtype is DType.BOOL:
            return "bools but those that it compares"
        case ir.Shuffle(args=[arg], picks=picks):
            if arg.lanes > 1 and picks != tuple(range(picks[0], picks[0] + x.lanes)):
                return "such shuffle"
        case ir.Shuffle():
            return "such shuffle"
    return None


def whole_lanes(dtype: DType) -> int:
    """The lanes of a register. A predicate is taken to be of words."""
    return VECTOR_BYTES if dtype in BYTES else VECTOR_BYTES // 4
