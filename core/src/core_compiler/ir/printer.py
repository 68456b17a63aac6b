"""Loop IR as Python-like text, for people."""

from collections import Counter
from collections.abc import Iterator, Mapping

from .instructions import Issue
from .nodes import Address, Affine, Apply, Call, Const, Expr, Lane, Load, Shuffle, Var, walk
from .statements import Allocate, Assign, Barrier, Effect, For, If, Let, Prefetch, Stmt, Store

_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip


def format_expr(root: Expr) -> str:
    """An expression; a long part that it uses twice is named where it first stands."""
    uses = Counter(arg for x in walk(root) for arg in x.args)
    names: dict[Expr, str] = {}

    def show(x: Expr) -> str:
        if x in names:
            return names[x]
        text = _format(x, {arg: show(arg) for arg in dict.fromkeys(x.args)})
        if uses[x] > 1 and len(text) > 40:
            names[x] = f"t{len(names)}"
            return f"({names[x]} := {text})"
        return text

    return show(root)


def _format(x: Expr, shown: Mapping[Expr, str]) -> str:
    def operand(arg: Expr) -> str:
        infix = isinstance(arg, Affine) or (isinstance(arg, Apply) and arg.op in _SYMBOLS)
        return f"({shown[arg]})" if infix else shown[arg]

    listed = ", ".join(shown[arg] for arg in x.args)
    match x:
        case Const():
            return repr(x.value)
        case Var():
            return x.name
        case Lane():
            return f"lane({x.lanes})"
        case Affine():
            parts = [operand(a) + f" * {f}" * (f != 1) for a, f in zip(x.args, x.factors, strict=True)]
            return " + ".join(parts + [str(x.offset)] * (x.offset != 0)).replace("+ -", "- ")
        case Load():
            return f"{x.buffer.name}[{' if '.join(shown[arg] for arg in x.args)}]"
        case Address():
            return f"&{x.buffer.name}[{listed}]"
        case Shuffle() if x.args[0].lanes == len(x.args) == 1:
            return f"splat({listed}, {x.lanes})"
        case Shuffle():
            return f"shuffle({listed}, {list(x.picks)})"
        case Call():
            return f"{x.intrinsic.name}({listed})"
    assert isinstance(x, Apply)
    if x.op in _SYMBOLS:
        return f" {_SYMBOLS[x.op]} ".join(map(operand, x.args))
    return f"{x.op}({listed}, {x.dtype})" if x.op.endswith("cast") else f"{x.op}({listed})"


def format_block(block: list[Stmt], indent: str) -> Iterator[str]:
    for stmt in block:
        yield indent + format_statement(stmt)
        for number, inner in enumerate(stmt.blocks):
            if number and inner:
                yield indent + "else:"
            yield from format_block(inner, indent + "  ")


def format_statement(stmt: Stmt) -> str:
    """The first line of a statement."""
    match stmt:
        case Let(var, value):
            return f"{var}: {var.dtype}{f'x{var.lanes}' * (var.lanes > 1)} = {value}"
        case Assign(register, value):
            return f"{register} = {value}"
        case Allocate(buffer):
            return repr(buffer)
        case Store(buffer, index, value, mask):
            return f"{buffer.name}[{index}{'' if mask is None else f' if {mask}'}] = {value}"
        case Prefetch(address, level):
            return f"prefetch({address}, level={level})"
        case Effect(call):
            return repr(call)
        case Issue():
            return str(stmt)
        case If(condition):
            return f"if {condition}:"
        case For(var, start, stop, unroll):
            return f"for {var} in range({start}, {stop}{', unroll=True' * unroll}):"
    assert isinstance(stmt, Barrier)
    return "barrier()"
