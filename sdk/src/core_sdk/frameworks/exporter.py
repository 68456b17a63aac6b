"""PyTorch's own route to ONNX, with its failures as ours."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch

import core_compiler as cc

_OPSET = 23
"""The first in which attention and RMS normalisation stay single operators."""

# Each export would warn four times that torchvision is not installed.
logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
# It also trips one of PyTorch's own deprecations.
warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)


@contextmanager
def reporting(problem: str) -> Iterator[None]:
    """PyTorch has no one error for a model that it cannot export, and buries the first cause."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise cc.ModelError(f"{problem}: {reason}") from error


def load(path: Path) -> Any:
    with reporting(f"{path} is damaged, or was not written by torch.export.save"):
        return torch.export.load(path)


def to_onnx(program: Any) -> tuple[onnx.ModelProto, list[str]]:
    """The model, and the names of what the program changes in place, which the model does not."""
    with reporting("PyTorch cannot export the model to ONNX"):
        exported = torch.onnx.export(program, opset_version=_OPSET, optimize=False, verbose=False)
    model, specs = exported.model_proto, exported.exported_program.graph_signature.output_specs
    _name_outputs_apart(model.graph)
    return model, [x.target for x in specs if x.kind.name.endswith("MUTATION")]


def _name_outputs_apart(graph: onnx.GraphProto) -> None:
    """The exporter lists a tensor that is returned twice under one name."""
    seen = set()
    for number, output in enumerate(graph.output):
        if output.name in seen:
            name = f"{output.name} {number}"
            graph.node.add(op_type="Identity", input=[output.name], output=[name])
            output.name = name
        seen.add(output.name)
