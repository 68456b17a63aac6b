"""Recognises and hashes PyTorch's programs without importing PyTorch, which a cache hit never needs."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from importlib import metadata, util
from pathlib import Path
from typing import Any

import core_compiler as cc

from ..onnx.frontend import regular


def _is_region(model: object) -> bool:
    return type(model).__module__ == f"{__package__}.model"


class TorchFrontend(cc.Frontend):
    """Reads a `torch.export` program, the .pt2 file of one, or a region of a `torch.compile` graph."""

    name = "torch"

    def accepts(self, model: object) -> bool:
        if isinstance(model, str | os.PathLike):
            return Path(model).suffix.lower() == ".pt2"
        return type(model).__name__ == "ExportedProgram" or _is_region(model)

    def read(self, model: object, shapes: Mapping[str, cc.Shape]) -> cc.Traceable:
        if isinstance(model, cc.Traceable):
            return model
        path = regular(Path(model)) if isinstance(model, str | os.PathLike) else None
        if not util.find_spec("torch"):
            raise cc.ModelError("a PyTorch model needs PyTorch: pip install torch")
        from .exported import load, model_of

        return model_of(load(path) if path else model)

    def digest(self, model: Any) -> str | None:
        if not isinstance(model, str | os.PathLike):
            return model.digest if _is_region(model) else None
        try:
            with regular(Path(model)).open("rb") as file:
                return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {metadata.version('torch')}"
        except (OSError, metadata.PackageNotFoundError):
            return None  # reading the model will say what is wrong
