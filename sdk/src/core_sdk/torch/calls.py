"""An FX graph of ATen calls as plain data, which can be hashed, pickled, run or lowered."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.fx.node import map_aggregate, map_arg

import core_compiler as cc

Formula: TypeAlias = Any
"""An int, or a SymPy expression in the sizes and scalars that vary between calls."""


def _power(base: Any, exponent: Any) -> Any:
    return math.prod([base] * exponent) if cc.is_free(base) and exponent in range(9) else base**exponent


_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_MEASURES = ("aten.sym_size.", "aten.sym_numel.", "aten.sym_stride.", "aten.sym_storage_offset.")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Pow": _power,
    "Max": lambda *sizes: functools.reduce(cc.greatest, sizes),
    "Min": lambda *sizes: functools.reduce(cc.least, sizes),
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


@dataclass(frozen=True)
class Tensor:
    """A tensor's type. `order` is its axes as they lie in memory, outermost first."""

    dtype: torch.dtype
    shape: tuple[Formula, ...]
    device: torch.device
    order: tuple[int, ...]
    dense: bool
    """Whether its elements fill their memory, each at a place of its own."""
    offset: Formula | None
    """Where it starts in its storage. That of an input, or of a view of one, may differ at each call."""
    plain: bool
    """Whether its memory simply holds its elements: it is not sparse, nested or lazily negated."""


@dataclass(frozen=True)
class Number:
    """A Python number's type."""

    kind: type
    formula: Formula


@dataclass(frozen=True)
class Ref:
    """An argument that is an input, a constant or the result of an earlier call."""

    name: str


class Call(NamedTuple):
    """`op` is an operator's full name, such as "aten.add.Tensor", or else a Python function."""

    name: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def reads(self) -> list[str]:
        return [x.name for x in leaves((self.args, self.kwargs)) if isinstance(x, Ref)]

    def run(self, known: Mapping[Any, Any]) -> Any:
        """Has PyTorch make the call."""
        args, kwargs = resolved((self.args, self.kwargs), known)
        return (overload(self.op) if isinstance(self.op, str) else self.op)(*args, **kwargs)


@dataclass
class Function:
    """Calls in order. `types` has a `Tensor`, a `Number`, a tuple of such, or None for every name."""

    inputs: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: Any = ()
    types: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    symbols: dict[sympy.Symbol, str] = field(default_factory=dict)
    """The integer inputs of which formulas are made."""
    hints: dict[sympy.Symbol, int] = field(default_factory=dict)
    """What those were when the graph was traced."""
    alike: dict[sympy.Symbol, sympy.Symbol] = field(default_factory=dict)
    """For each, the first that is taken to equal it."""
    ranges: dict[sympy.Symbol, tuple[int, int]] = field(default_factory=dict)
    """The least and the greatest sizes for which it holds."""


@dataclass
class Partition:
    """`steps` in order. `left` says why each operator that is not ours is not."""

    whole: Function
    steps: list[Call | Function]
    written: set[str]
    left: dict[str, str]


def read(module: torch.fx.GraphModule) -> Function:
    function = Function()
    given = (x.meta.get("val") for x in module.graph.find_nodes(op="placeholder"))
    storages = {x.untyped_storage() for x in given if _is_plain(x)}
    for node in module.graph.nodes:
        name, example = node.name, node.meta.get("val")
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: Ref(x.name))
        if node.op == "get_attr":
            example = function.constants[name] = operator.attrgetter(node.target)(module)
        kind = function.types[name] = _type_of(example, storages)
        if node.op == "placeholder":
            function.inputs.append(name)
            if isinstance(example, torch.SymInt) and isinstance(kind.formula, sympy.Symbol):
                if example.node.hint is not None:
                    function.symbols[kind.formula], function.hints[kind.formula] = name, example.node.hint
        elif node.op == "output":
            function.results = args[0]
        elif node.op == "call_function":
            op = str(node.target) if isinstance(node.target, torch._ops.OpOverload) else node.target
            if str(op).startswith(_MEASURES) and symbols_in(kind) <= function.symbols.keys():
                op, args, kwargs = int, (kind.formula,), {}  # so that the tensor need not be made
            function.calls.append(Call(name, op, args, dict(kwargs)))
    return function


def _is_plain(x: Any) -> bool:
    return torch.is_tensor(x) and x.layout is torch.strided and not (x.is_nested or x.is_neg())


def _type_of(x: Any, inputs: set[Any]) -> Any:
    if isinstance(x, list | tuple):
        return tuple(_type_of(part, inputs) for part in x)
    if type(x) in (*_SYMBOLIC, *_SYMBOLIC.values()):
        return Number(_SYMBOLIC.get(type(x), type(x)), _formula(x))
    if not torch.is_tensor(x):
        return None
    if not _is_plain(x):
        return Tensor(x.dtype, (), x.device, (), False, None, False)
    sizes, strides = ([_hint(n) for n in ns] for ns in (x.shape, x.stride()))
    wide = [axis for axis, n in enumerate(sizes) if n > 1 and strides[axis]]
    moved = dict(zip(wide, sorted(wide, key=lambda axis: -strides[axis]), strict=True))
    order = tuple(moved.get(axis, axis) for axis in range(x.ndim))
    dense = 0 in sizes or all(
        sizes[axis] == 1 or strides[axis] == math.prod(sizes[inner] for inner in order[place + 1 :])
        for place, axis in enumerate(order)
    )
    offset = None if x.untyped_storage() in inputs else _formula(x.storage_offset())
    return Tensor(x.dtype, tuple(map(_formula, x.shape)), x.device, order, dense, offset, True)


def _formula(n: Any) -> Formula:
    formula = n.node.expr if type(n) in _SYMBOLIC else n
    return int(formula) if isinstance(formula, sympy.Integer) else formula


def _hint(n: Any) -> int:
    """A size's value in the trace. Asking through `int` would tie the graph to that value."""
    if isinstance(n, int):
        return n
    formula, hint = n.node.expr, n.node.hint
    return int(formula.xreplace(dict.fromkeys(formula.free_symbols, 64)) if hint is None else hint)


@functools.cache
def overload(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def leaves(thing: Any) -> Iterator[Any]:
    if isinstance(thing, list | tuple | dict):
        for part in thing.values() if isinstance(thing, dict) else thing:
            yield from leaves(part)
    else:
        yield thing


def symbols_in(things: Any) -> set[sympy.Symbol]:
    """Those of some types or formulas."""
    found: set[sympy.Symbol] = set()
    for x in leaves(things):
        formulas: Iterable[Any] = x.shape if isinstance(x, Tensor) else [getattr(x, "formula", x)]
        found.update(*(formula.free_symbols for formula in formulas if isinstance(formula, sympy.Basic)))
    return found


def evaluate(formula: Formula, known: Mapping[Any, Any]) -> Any:
    """A formula's value. Run-time sizes pass through the arithmetic that they have."""
    if not isinstance(formula, sympy.Basic):
        return formula
    if formula.is_Symbol:
        return known[formula]
    if function := _FUNCTIONS.get(type(formula).__name__):
        return function(*(evaluate(part, known) for part in formula.args))
    value = formula.subs({x: operator.index(known[x]) for x in formula.free_symbols})
    return int(value) if value.is_Integer else float(value) if value.is_number else bool(value)


def resolved(thing: Any, known: Mapping[Any, Any]) -> Any:
    """Arguments, with what each reference and formula stands for."""
    return map_aggregate(thing, lambda x: known[x.name] if type(x) is Ref else evaluate(x, known))
