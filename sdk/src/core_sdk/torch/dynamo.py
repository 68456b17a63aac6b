"""The back end of `torch.compile(model, backend="core")`.

AOTAutograd turns Dynamo's graph into ATen calls that change nothing in place, and wraps what we make
of those so that writes and aliases are as in eager mode. Its cache keeps our partition of the graph.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified
from torch._inductor.output_code import OutputCode

import core_compiler as cc

from .calls import Partition, read, symbols_in
from .regions import Runner, log

_OPTIONS = ("target", "precision", "records", "remote", "freeze")
_GRADIENTS = "its result needs gradients; call it under torch.no_grad() for inference"


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Leaves compiling to the first call, whose errors PyTorch does not wrap. `mode` is Inductor's."""
    options = dict(options or {})
    if unknown := [name for name in options if name not in _OPTIONS]:

        def refuse(*_args: Any) -> NoReturn:
            raise cc.InputError(f"there is no option {unknown[0]!r}. {cc.suggest(unknown[0], _OPTIONS)}")

        return refuse
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in results):
        return _whole(graph, _GRADIENTS)
    try:
        compiled: Callable[..., Any] = _compiled(graph, examples, options)
    except RestartAnalysis:
        raise
    except Exception as error:  # AOTAutograd has no one error for what it cannot trace
        log.debug("the graph could not be read", exc_info=True)
        return _whole(graph, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
    return compiled


def _whole(graph: torch.fx.GraphModule, reason: str) -> Callable[..., Any]:
    log.warning("left a whole graph to PyTorch: %s", reason)
    forward: Callable[..., Any] = graph.forward
    return forward


def _compiled(graph: torch.fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]) -> Any:
    def compile_aten(module: torch.fx.GraphModule, _examples: Sequence[Any]) -> _Cached:
        from .partition import partition

        return _Cached(partition(read(module)), options)

    def refuse_training(*_args: Any) -> NoReturn:
        raise cc.ModelError(_GRADIENTS)

    _skip_idle_dropout(graph)
    for buffer in graph.buffers():  # Dynamo leaves them in the graph, unmarked, if Inductor's freezing is on
        torch._dynamo.mark_static_address(buffer, guard=False)
    code = cc.Registry.installed().fingerprint
    tag = f"{torch.compiler.config.cache_key_tag} core {code} {sorted(options.items())}"
    # The cache forgets that a graph was made for one value of a float, and would serve it for any.
    uncached = {"enable_autograd_cache": False} if _has_varying_float(graph) else {}
    with (
        torch._functorch.config.patch(bundled_autograd_cache=True, **uncached),
        torch.compiler.config.patch(cache_key_tag=tag),
    ):
        return aot_module_simplified(
            graph,
            examples,
            fw_compiler=SerializableAOTDispatchCompiler(_Cached, refuse_training),
            inference_compiler=SerializableAOTDispatchCompiler(_Cached, compile_aten),
            decompositions=_Decompositions(),
            keep_inference_input_mutations=True,
        )


def _has_varying_float(graph: torch.fx.GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in graph.graph.nodes)
    formulas = [x.node.expr for x in values if isinstance(x, torch.SymFloat)]
    return not all(symbol.is_integer for symbol in symbols_in(formulas))


def _skip_idle_dropout(graph: torch.fx.GraphModule) -> None:
    """Eager mode returns the input itself, where PyTorch's tracer would return a copy."""
    for node in [x for x in graph.graph.nodes if x.target in (torch.nn.functional.dropout, torch.dropout)]:
        given = dict(zip(("input", "p", "training"), node.args, strict=False), **node.kwargs)
        if given.get("training", given.get("train")) is False or given.get("p") == 0:
            node.replace_all_uses_with(given["input"])
            graph.graph.erase_node(node)
    graph.recompile()


class _Decompositions(UserDict[Any, Any]):
    """Found when first read, so that a graph which is in the cache imports no lowering."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        from .decompositions import decompositions

        return decompositions() if name == "data" else object.__getattribute__(self, name)


class _Cached(OutputCode):  # type: ignore[misc]
    """A partition, in the form that AOTAutograd's cache takes."""

    def __init__(self, partition: Partition, options: Mapping[str, Any]) -> None:
        self.partition, self.options = partition, options
        self._boxed_call = True  # on the instance, where wrappers copy it from
        self.post_compile()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        return self.runner(args)

    def prepare_for_serialization(self) -> None:
        del self.runner

    def post_compile(self, *_inductors: Any) -> None:
        self.runner = Runner(self.partition, self.options)
        if left := self.partition.left:
            log.warning("left to PyTorch: %s", "; ".join(f"{op} ({why})" for op, why in left.items()))
