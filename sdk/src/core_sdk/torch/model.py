"""A function of ATen calls, as a model that the core can trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import core_compiler as cc
from core_compiler import DType, Value

from .calls import Formula, Function, Number, Tensor, evaluate
from .tensors import dtype_of


class Model(cc.Traceable):
    """Its calls have been `bound`, and its results are names.

    `weights` makes the array of each input that is a constant. `names` renames the outputs. If it is
    `laid_out`, its inputs and outputs have their axes in the order in which they lie in memory.
    Models of equal `digest` are equal.
    """

    def __init__(
        self,
        function: Function,
        weights: Mapping[str, Callable[[], cc.Array]],
        *,
        names: Sequence[str] = (),
        laid_out: bool = False,
        digest: str | None = None,
    ) -> None:
        self.function, self.weights, self.laid_out, self.digest = function, weights, laid_out, digest
        self._given = [name for name in function.inputs if name not in weights]
        sizes = {n for name in self._given for n in getattr(function.types[name], "shape", ())}
        self.loose = {f"size {x}": x for x in function.symbols if x not in sizes}
        """The symbols that are no input's size. Each is given as the width of an input with no rows."""
        self.inputs = [self._parameter(name) for name in self._given]
        self.inputs += [cc.Parameter(name, DType.BOOL, (0, self._size(x))) for name, x in self.loose.items()]
        self.outputs = [self._parameter(name) for name in function.results]
        for number, name in enumerate(names):
            self.outputs[number] = replace(self.outputs[number], name=name)

    def _order(self, kind: Tensor) -> Sequence[int]:
        return kind.order if self.laid_out else range(len(kind.shape))

    def _size(self, formula: Formula) -> int | str:
        return formula if type(formula) is int else str(formula.xreplace(self.function.alike))

    def _parameter(self, name: str) -> cc.Parameter:
        kind = self.function.types[name]
        if isinstance(kind, Number):
            return cc.Parameter(name, dtype_of(kind.kind), ())
        sizes = (kind.shape[axis] for axis in self._order(kind))
        return cc.Parameter(name, dtype_of(kind.dtype), tuple(map(self._size, sizes)))

    def trace(self, trace: cc.Trace, arguments: Sequence[Any]) -> list[Value]:
        from ..onnx import tensors as t
        from .scope import Scope

        types = self.function.types
        given = dict(zip(self._given, arguments, strict=False))
        known = self._symbols(trace, arguments)
        known |= {name: cc.constant(array(), copy=False) for name, array in self.weights.items()}
        for name, x in given.items():
            if isinstance(kind := types[name], Tensor):
                x = t.transpose(x, map(self._order(kind).index, range(x.rank)))
                # A size that follows from others is a free size of its own, until it is spelt as they say.
                x = t.select(x, {axis: t.Span(0, evaluate(n, known)) for axis, n in enumerate(kind.shape)})
            known[name] = x
        scope = Scope(trace, types, self.function.constants | known)
        scope.run(self.function.calls)
        results = ((scope.value(name), types[name]) for name in self.function.results)
        return [t.transpose(x, self._order(kind)) if x.rank else x for x, kind in results]

    def _symbols(self, trace: cc.Trace, arguments: Sequence[Value]) -> dict[Any, Any]:
        """The size that each symbol has, given the arguments' shapes."""
        empties = zip(self.loose.values(), arguments[len(self._given) :], strict=True)
        sizes = [(symbol, x.shape[1]) for symbol, x in empties]
        for name, x in zip(self._given, arguments, strict=False):
            if isinstance(kind := self.function.types[name], Tensor):
                traced = (kind.shape[axis] for axis in self._order(kind))
                sizes += [pair for pair in zip(traced, x.shape, strict=True) if type(pair[0]) is not int]
        known: dict[Any, Any] = {}
        for formula, size in sorted(sizes, key=lambda pair: not pair[0].is_Symbol):
            offset, term = formula.as_coeff_Add()
            factor, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol:
                known.setdefault(symbol, (size - int(offset)) // int(factor))
            least, most = self.function.ranges.get(formula, (0, 2**62))
            trace.assume(size >= least, f"the size {formula} was exported as at least {least}")
            trace.assume(size <= most, f"the size {formula} was exported as at most {most}")
            for holds in (evaluate(formula, known) <= size, evaluate(formula, known) >= size):
                trace.assume(holds, f"the inputs' sizes disagree about {formula}")
        return known
