"""Gives expressions their Python operators. Importing this does it."""

from collections.abc import Callable

from ..dtypes import DType
from .affine import floordiv, mod
from .arith import binary, cast, unary
from .nodes import Expr, Operand
from .printer import format_expr


def _operator(name: str, *, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    if swapped:
        return lambda self, other: binary(name, other, self)
    return lambda self, other: binary(name, self, other)


_REFLECTED = {name: name for name in ("add", "sub", "mul", "and", "or", "xor")} | {"truediv": "div"}
_METHODS: dict[str, Callable[..., object]] = {
    **{f"__{python}__": _operator(name) for python, name in _REFLECTED.items()},
    **{f"__r{python}__": _operator(name, swapped=True) for python, name in _REFLECTED.items()},
    "__lshift__": _operator("shl"),
    "__rshift__": _operator("shr"),
    "__lt__": _operator("lt"),
    "__le__": _operator("le"),
    "__gt__": _operator("lt", swapped=True),
    "__ge__": _operator("le", swapped=True),
    "eq": _operator("eq"),
    "ne": _operator("ne"),
    "__floordiv__": floordiv,
    "__mod__": mod,
    "__neg__": lambda x: unary("neg", x) if x.dtype.is_float else 0 - x,
    "__invert__": lambda x: x ^ (-1 if x.dtype.is_signed else x.dtype.limits[1]),
    "cast": lambda x, dtype: cast(x, DType(dtype)),
    "__repr__": format_expr,
}
for _name, _method in _METHODS.items():
    setattr(Expr, _name, _method)
