"""Cuts a function into regions that we compile, and calls between them that are left to PyTorch.

A view belongs to no region. Each region that reads one lowers it anew, and PyTorch makes any that
it reads or that is returned. So results share memory, and have strides, just as in eager mode.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch

from .calls import Call, Function, Number, Partition, Ref, Tensor, leaves, overload, symbols_in
from .scope import bound, problem_with

_STORE = "aten.copy_.default"
"""How a changed input gets its new elements."""
_UNSPECIFIED = ("aten.topk.", "aten.kthvalue.")


def partition(function: Function) -> Partition:
    return _Cutter(function).cut()


class _Cutter:
    def __init__(self, function: Function) -> None:
        self.function, self.types = function, function.types
        self.calls = {call.name: call for call in function.calls}
        self.bound = {call.name: bound(call, self.types) for call in function.calls}
        self.readers: defaultdict[str, list[Call]] = defaultdict(list)
        for call in function.calls:
            for name in call.reads:
                self.readers[name].append(call)
        self.results = [x.name for x in leaves(function.results) if isinstance(x, Ref)]
        self.ours: set[str] = set()
        self.left: dict[str, str] = {}
        for call in reversed(function.calls):
            if call.op is not operator.getitem:
                self._assign(call)

    def _assign(self, call: Call) -> None:
        several = isinstance(self.types[call.name], tuple)
        parts = [x for x in self.readers[call.name] if several and self._is_read(x.name)]
        family = [self.bound[x.name] for x in (call, *parts)]
        kinds = [self.types[name] for x in family for name in (x.name, *x.reads)]
        tensors = [kind for kind in kinds if isinstance(kind, Tensor)]
        if not tensors or call.op == _STORE or isinstance(self.types[call.name], Number):
            return
        if problem := self._problem(family, tensors):
            self.left[str(call.op)] = problem
        else:
            self.ours.update(x.name for x in family)

    def _problem(self, family: list[Call], tensors: list[Tensor]) -> str | None:
        devices = {x.device for x in tensors}
        if not all(x.plain for x in tensors):
            return "a tensor is sparse, nested or lazily negated"
        if len(devices) != 1 or devices.pop().type not in ("cpu", "cuda"):
            return "its tensors are not all on the CPU, or on one GPU"
        if not symbols_in([tensors, family[0].args, family[0].kwargs]) <= self.function.symbols.keys():
            return "a size or an option depends on the data"
        if str(family[0].op).startswith(_UNSPECIFIED) and any(x.args[1] == 1 for x in family[1:]):
            return "PyTorch has its own way to choose among equal elements"
        if family[0].op == "aten.topk.default" and not family[0].args[4]:
            return "PyTorch has its own order for an unsorted result"
        for name in (x.name for x in family if not self._is_view(x.name)):
            kind = self.types[name]
            if isinstance(kind, Tensor) and (kind.offset or not kind.dense) and self._leaves_us(name):
                return "its result has gaps in memory"
        return problem_with(family, self.types, self.function.hints)

    def _is_read(self, name: str) -> bool:
        return bool(self.readers[name]) or name in self.results

    def _leaves_us(self, name: str) -> bool:
        return name in self.results or any(
            self._leaves_us(x.name)
            if self._is_view(x.name) and x.name in self.ours
            else x.name not in self.ours
            for x in self.readers[name]
            if x.op != _STORE
        )

    def _is_view(self, name: str) -> bool:
        if not (call := self.calls.get(name)):
            return False
        if call.op is operator.getitem:
            return self._is_view(call.args[0].name)
        return isinstance(call.op, str) and (overload(call.op).is_view or "._unsafe_view." in call.op)

    def _base(self, name: str) -> str:
        while name in self.ours and self._is_view(name):
            name = self.calls[name].args[0].name
        return name

    def cut(self) -> Partition:
        """A region stays open until PyTorch needs one of its results, or writes to something."""
        steps: list[Call | set[str]] = []
        region: set[str] = set()
        wanted: set[str] = set()
        written: set[str] = set()
        device = None

        def close() -> None:
            nonlocal region
            steps.extend([region] if region else [])
            region = set()

        def fetch(names: Iterable[str]) -> None:
            for name in names:
                if name in self.ours and name not in wanted:
                    wanted.add(name)
                    if self._is_view(name):
                        fetch(self.calls[name].reads)
                        steps.append(self.calls[name])
                    elif name in region:
                        close()

        for call in self.function.calls:
            if call.op is operator.getitem and not self._is_read(call.name):
                continue
            if call.name not in self.ours:
                if isinstance(call.op, str) and overload(call.op)._schema.is_mutable:
                    written.update(map(self._base, call.reads[:1]))
                    close()
                fetch(call.reads)
                steps.append(call)
            elif call.op is operator.getitem:
                for made in (x for x in (region, *steps) if isinstance(x, set) and call.reads[0] in x):
                    made.add(call.name)
            elif not self._is_view(call.name):
                if device != (device := self._device(call)):
                    close()
                region.add(call.name)
        close()
        fetch(self.results)
        fixed = self._fixed()
        built = [x if isinstance(x, Call) else self._region(x, wanted, fixed) for x in reversed(steps)]
        whole = replace(self.function, calls=[], types={})
        return Partition(
            whole, [x for x in reversed(built) if isinstance(x, Call) or x.calls], written, self.left
        )

    def _device(self, call: Call) -> torch.device:
        kinds = leaves([self.types[name] for name in (call.name, *call.reads)])
        return next(kind.device for kind in kinds if isinstance(kind, Tensor))

    def _fixed(self) -> set[str]:
        """Our calls that depend on no input. Each region that reads one folds it."""
        fixed: set[str] = set()
        for name, call in self.bound.items():
            if name in self.ours and fixed.issuperset(call.reads):
                fixed.add(name)
        return fixed

    def _region(self, own: set[str], wanted: set[str], fixed: set[str]) -> Function:
        """Adds what the region reads to `wanted`, which has all that later steps read."""
        results = [name for name in self.calls if name in own and name in wanted]
        members = {*results, *(name for name in own if self.types[name] is None)}
        calls, inputs = [], dict[str, None]()
        for name, call in reversed(self.bound.items()):
            if name in members:
                calls.append(call)
                for read in call.reads:
                    if read in own or read in fixed or self._base(read) != read:
                        members.add(read)
                    else:
                        inputs[read] = None
        wanted.update(inputs)
        types = {name: self.types[name] for name in (*reversed(inputs), *(x.name for x in reversed(calls)))}
        sized = [kind for kind in leaves(list(types.values())) if not isinstance(kind, Number)]
        used = symbols_in([sized, [(x.args, x.kwargs) for x in calls]])
        symbols = {symbol: name for symbol, name in self.function.symbols.items() if symbol in used}
        return Function([*reversed(inputs)], calls[::-1], results, types, symbols=symbols)
