"""A graph that `torch.compile` has captured, as an ONNX model in which even weights are inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx
import torch

import core_compiler as cc

from .exporter import reporting, to_onnx
from .fused import spell_out

Result: TypeAlias = Callable[[Sequence[Any], Iterator[torch.Tensor]], Any]
"""Makes one of the graph's results from its arguments and, if it needs it, the model's next output."""


class Capture(NamedTuple):
    """Numbers are positions among the graph's arguments."""

    model: onnx.ModelProto
    inputs: dict[str, int]
    results: list[Result]
    changed: Sequence[int]
    """The arguments that the graph writes to. The model's last outputs are their new values."""


def capture(
    graph: torch.fx.GraphModule, args: Sequence[Any], weights: Collection[int], changed: Sequence[int] = ()
) -> Capture:
    """Sizes, and arguments that are not tensors, are fixed at those of `args`.

    A graph that turns out to write to arguments is traced again, on copies of those.
    """
    positions = [n for n, x in enumerate(args) if torch.is_tensor(x)]
    results: list[Result] = []

    class OfTensors(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
            given = dict(zip(positions, tensors, strict=True))
            copies = {n: _empty_like(given[n]).copy_(given[n]) for n in changed}
            values = graph(*map((given | copies).get, range(len(args)), args))
            if any(torch.is_tensor(x) and x.is_complex() for x in (*tensors, *values)):
                raise cc.ModelError("a complex tensor enters or leaves it; use torch.view_as_real")
            results[:] = [_result(x, given | copies) for x in values]
            return [*filter(torch.is_tensor, values), *copies.values()]

    spell_out(graph)
    # Inputs that share memory this time must still be separate inputs.
    examples = (args[n].detach() if n in weights else _empty_like(args[n]) for n in positions)
    with reporting("PyTorch cannot export the graph"):
        program = torch.export.export(OfTensors(), tuple(examples))
    model, written = to_onnx(program)
    if written:
        places = dict(zip(program.graph_signature.user_inputs, positions, strict=True))
        return capture(graph, args, weights, [places[name] for name in written])
    inputs = dict(zip((x.name for x in model.graph.input), positions, strict=True))
    return Capture(model, inputs, results, changed)


def _empty_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, x.stride())


def _result(value: Any, given: dict[int, torch.Tensor]) -> Result:
    if not torch.is_tensor(value):
        return lambda args, outputs: value
    bases = (n for n, x in given.items() if x.dtype is value.dtype and torch._C._is_alias_of(x, value))
    if (base := next(bases, None)) is None:
        device = value.device
        return lambda args, outputs: next(outputs).to(device)
    layout = value.shape, value.stride()
    offset = value.storage_offset() - given[base].storage_offset()

    def view(args: Sequence[Any], outputs: Iterator[torch.Tensor]) -> torch.Tensor:
        """Code after a graph break may write to an argument through a view of it."""
        next(outputs)
        return args[base].as_strided(*layout, args[base].storage_offset() + offset)

    return view
