"""The back end of `torch.compile(model, backend="core")`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import numpy_helper

import core_compiler as cc

from .capture import capture
from .tensors import fingerprint, to_array, to_tensor

_OPTIONS = ("target", "precision", "records", "remote", "freeze")
_EXPORTING = threading.Lock()
"""PyTorch's tracer keeps its state in globals."""


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Compiled:
    """Leaves the work to the first call, whose errors PyTorch does not wrap. `mode` is Inductor's."""
    return Compiled(graph, examples, options or {})


class Compiled:
    """One captured graph. Its arguments include its weights, and any sizes that have varied."""

    def __init__(
        self, graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self._graph, self._options = graph, options
        self._weights = {
            n
            for n, x in enumerate(examples)
            if isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
        }
        self._others = [n for n in range(len(examples)) if n not in self._weights]
        self._others += [n for n in self._weights if _has_free_sizes(graph, n)]
        results = (node.meta.get("example_value") for node in graph.graph.output_node().args[0])
        self._needs_gradients = torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in results
        )
        self._variants: dict[tuple[Any, ...], _Variant] = {}

    def __call__(self, *args: Any) -> list[Any]:
        sizes = tuple([getattr(args[n], "shape", args[n]) for n in self._others])
        if sizes not in self._variants:
            self._check()
            with _EXPORTING:
                if sizes not in self._variants:
                    self._variants[sizes] = _Variant(self._graph, args, self._weights, self._options)
        return self._variants[sizes].run(args)

    def _check(self) -> None:
        for name in self._options:
            if name not in _OPTIONS:
                raise cc.InputError(f"there is no option {name!r}. {cc.suggest(name, _OPTIONS)}")
        if self._needs_gradients:
            raise cc.ModelError(
                'the model\'s result needs gradients, and backend="core" is for inference; '
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def _has_free_sizes(graph: torch.fx.GraphModule, position: int) -> bool:
    example = graph.graph.find_nodes(op="placeholder")[position].meta["example_value"]
    return any(isinstance(size, torch.SymInt) for size in example.shape)


@dataclass(frozen=True)
class _Built:
    module: cc.Module
    fingerprints: list[tuple[int, int]]


class _Variant:
    """The graph at one set of sizes, with a module for each set of weights that is still alive.

    PyTorch calls one graph for all the instances of a class, such as the layers of a transformer.
    """

    def __init__(
        self, graph: torch.fx.GraphModule, args: Sequence[Any], weights: set[int], options: Mapping[str, Any]
    ) -> None:
        self._capture = capture(graph, args, weights)
        self._changed, named = self._capture.changed, self._capture.inputs.items()
        gpu = next((args[n].device.index for _, n in named if args[n].is_cuda), None)
        self._options = {"target": "llvm" if gpu is None else f"cuda -gpu={gpu}", **options}
        frozen = weights - set(self._changed) if self._options.pop("freeze", True) else set()
        self._weights = [(name, n) for name, n in named if n in frozen]
        self._inputs = [(name, n) for name, n in named if n not in frozen]
        self._built: dict[tuple[weakref.ref[Any], ...], _Built] = {}
        self._lock = threading.Lock()

    def run(self, args: Sequence[Any]) -> list[Any]:
        self._check_aliases(args)
        arrays = self._module(args).run({name: to_array(args[n]) for name, n in self._inputs})
        tensors = map(to_tensor, arrays)
        results = [result(args, tensors) for result in self._capture.results]
        for position, value in zip(self._changed, tensors, strict=True):
            args[position].detach().copy_(value)
        return results

    def _check_aliases(self, args: Sequence[Any]) -> None:
        for position in self._changed:
            storage = args[position].untyped_storage()
            if sum(torch.is_tensor(x) and x.untyped_storage() is storage for x in args) > 1:
                raise cc.InputError(
                    "the graph writes to a tensor that shares memory with another of its inputs; "
                    "clone one of them"
                )

    def _module(self, args: Sequence[Any]) -> cc.Module:
        weights = [args[n] for _, n in self._weights]
        key = tuple([weakref.ref(x.untyped_storage()) for x in weights])
        fingerprints = [fingerprint(x) for x in weights]
        with self._lock:
            built = self._built.get(key)
            if not built or built.fingerprints != fingerprints:
                self._built = {k: x for k, x in self._built.items() if all(r() is not None for r in k)}
                built = self._built[key] = _Built(self._compile(args), fingerprints)
        return built.module

    def _compile(self, args: Sequence[Any]) -> cc.Module:
        model = onnx.ModelProto()
        model.CopyFrom(self._capture.model)
        for name, n in self._weights:
            model.graph.initializer.append(numpy_helper.from_array(to_array(args[n].cpu()), name))
        return cc.compile(model, **self._options)
