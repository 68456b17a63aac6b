"""Runs a partition: PyTorch's calls, and our regions with their weights as constants."""

from __future__ import annotations

import hashlib
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import core_compiler as cc

from .calls import Call, Function, Partition, Ref, Tensor, leaves
from .model import Model
from .tensors import dtype_of, to_array, to_tensor
from .watching import Watch, content

log = logging.getLogger("torch._dynamo.backends.core")
"""One of PyTorch's, so that its handler and its settings apply."""

_CHANGES = 2
"""A weight that has changed this often is an input from then on."""


class Runner:
    """Takes a list of arguments, as AOTAutograd calls it."""

    _boxed_call = True

    def __init__(self, partition: Partition, options: Mapping[str, Any]) -> None:
        self.whole = partition.whole
        needed = {x.name for x in leaves(self.whole.results) if isinstance(x, Ref)}
        needed.update(self.whole.inputs, self.whole.constants)
        self.steps: list[tuple[Call | Region, set[str]]] = []
        """Each with the names that no later step reads."""
        for step in reversed(partition.steps):
            dying = set(step.reads if isinstance(step, Call) else step.inputs) - needed
            needed |= dying
            runs = step if isinstance(step, Call) else Region(step, partition, options)
            self.steps.insert(0, (runs, dying))

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        whole = self.whole
        known: dict[Any, Any] = dict(zip(whole.inputs, args, strict=True), **whole.constants)
        for symbol, name in whole.symbols.items():
            known[symbol] = known[name]
        for step, dying in self.steps:
            if isinstance(step, Region):
                step.run(known)
            else:
                known[step.name] = step.run(known)
            for name in dying:
                del known[name]
        return [known[x.name] if type(x) is Ref else x for x in whole.results]


class _Build:
    """A region's module for one set of weights, which it does not keep alive."""

    def __init__(self, function: Function, weights: dict[str, Any], options: Mapping[str, Any]) -> None:
        tensors = list(weights.values())
        self.storages: list[weakref.ref[Any]] = []
        self.watch = Watch(tensors)
        self.digests = self.watch.digests(tensors)
        contents = [(name, x.stride(), content(x)) for name, x in weights.items()]
        digest = hashlib.sha256(repr((function, contents, torch.__version__)).encode()).hexdigest()
        readers = {name: _reader(x) for name, x in weights.items()}
        model = Model(function, readers, laid_out=True, digest=digest)
        self.module = cc.compile(model, **options)
        self.inputs = [(x, _sender(function.types[x])) for x in function.inputs if x not in weights]
        self.loose = model.loose


def _reader(tensor: torch.Tensor) -> Callable[[], cc.Array]:
    storage, dtype, device = weakref.ref(tensor.untyped_storage()), tensor.dtype, tensor.device
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return lambda: to_array(torch.empty(0, dtype=dtype, device=device).set_(storage(), *layout).cpu())


def _sender(kind: Any) -> Callable[[Any], Any]:
    if not isinstance(kind, Tensor):
        return dtype_of(kind.kind).numpy.type
    return to_array if list(kind.order) == sorted(kind.order) else lambda x: to_array(x.permute(kind.order))


def _receiver(kind: Tensor) -> Callable[[Any], torch.Tensor]:
    axes = [kind.order.index(axis) for axis in range(len(kind.order))]
    if kind.device.type != "cpu":
        return lambda array: to_tensor(array).to(kind.device).permute(axes).detach()
    return to_tensor if axes == sorted(axes) else lambda array: to_tensor(array.transpose(axes))


class Region:
    """PyTorch runs one graph for all the instances of a class, so a region may have many sets of weights."""

    def __init__(self, function: Function, partition: Partition, options: Mapping[str, Any]) -> None:
        self.function = function
        device = next(
            kind.device for kind in leaves(list(function.types.values())) if isinstance(kind, Tensor)
        )
        target = "llvm" if device.type == "cpu" else f"cuda -gpu={device.index}"
        self._options = {"target": target, **options}
        steady = {*partition.whole.inputs, *partition.whole.constants} - partition.written
        self._steady = steady if self._options.pop("freeze", device.type == "cpu") else set()
        self._constants = partition.whole.constants.keys()
        self._results = [(name, _receiver(function.types[name])) for name in function.results]
        self._frozen: list[str] | None = None
        self._builds: dict[tuple[Any, ...], _Build] = {}
        self._last: tuple[list[weakref.ref[Any]], Sequence[object]] = [], []
        self._changes: Counter[str] = Counter()
        self._lock = cc.Lock()

    def run(self, known: dict[Any, Any]) -> None:
        """Adds its results to what is `known`."""
        with self._lock:
            build = self._build(known)
        try:
            inputs = {name: send(known[name]) for name, send in build.inputs}
            for name, symbol in build.loose.items():
                inputs[name] = np.empty((0, known[symbol]), bool)
            arrays = build.module.run(inputs)
        except (cc.InputError, cc.ModelError, ValueError) as error:
            # PyTorch raises its own error for what is wrong with the data, or computes what we cannot.
            self._replay(known)
            log.warning("left one call of a compiled region to PyTorch: %s", error)
        else:
            for (name, receive), array in zip(self._results, arrays, strict=True):
                known[name] = receive(array)

    def _replay(self, known: dict[Any, Any]) -> None:
        own = dict(known)
        for call in self.function.calls:
            own[call.name] = call.run(own)
        known.update((name, own[name]) for name in self.function.results)

    def _build(self, known: Mapping[Any, Any]) -> _Build:
        if self._frozen is None:
            self._frozen = [x for x in self.function.inputs if self._is_weight(x, known[x])]
            self._match_sizes(known)
        for symbol, first in self.function.alike.items():
            if known[symbol] != known[first]:
                self._match_sizes(known)
                break
        weights = [known[name] for name in self._frozen]
        # Dynamo does not always check a weight's strides.
        key = (*map(torch.Tensor.data_ptr, weights), *map(torch.Tensor.stride, weights))
        build = self._builds.get(key)
        if build and (not weights or build.watch.digests(weights) == build.digests):
            return build
        if self._thaw(weights, build):
            return self._build(known)
        self._builds.pop(key, None)
        build = self._builds[key] = _Build(self.function, {x: known[x] for x in self._frozen}, self._options)
        builds = self._builds
        build.storages = [weakref.ref(x.untyped_storage(), lambda _: builds.pop(key, None)) for x in weights]
        self._last = build.storages, build.digests
        return build

    def _match_sizes(self, known: Mapping[Any, Any]) -> None:
        """Makes one size of those that have always been equal.

        Dynamo gives each layer's cache a length of its own, and each would need its own kernels.
        """
        before, firsts = self.function.alike, dict[Any, Any]()
        alike = {x: firsts.setdefault((before.get(x), known[x]), x) for x in self.function.symbols}
        self.function = replace(self.function, alike=alike)
        self._builds.clear()

    def _thaw(self, weights: list[torch.Tensor], before: _Build | None) -> bool:
        """Counts the weights that have changed, and says whether any is to be an input from now on."""
        storages, digests = (before.storages, before.digests) if before else self._last
        kept = any(ref() is x.untyped_storage() for ref, x in zip(storages, weights, strict=False))
        if not digests or (not kept and any(isinstance(x, torch.nn.Parameter) for x in weights)):
            return False  # they are another instance's
        frozen = self._frozen or []
        pairs = zip(frozen, digests, Watch(weights).digests(weights), strict=True)
        self._changes.update(name for name, old, new in pairs if old != new)
        self._frozen = [name for name in frozen if self._changes[name] < _CHANGES]
        if thawed := len(frozen) - len(self._frozen):
            log.info("%d weights keep changing, and are now inputs", thawed)
            self._builds.clear()
            self._last = [], []
        return bool(thawed)

    def _is_weight(self, name: str, x: Any) -> bool:
        static = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
        sized = all(type(n) is int for n in getattr(self.function.types[name], "shape", [None]))
        return name in self._steady and sized and (static or name in self._constants)
