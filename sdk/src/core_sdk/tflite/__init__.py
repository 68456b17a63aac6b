"""The TFLite front end. It recognises and hashes a model without importing what reads one."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import core_compiler as cc

from ..onnx.frontend import OnnxFrontend, contents

__all__ = ["FRONTENDS", "Signature"]


@dataclass(frozen=True)
class Signature:
    """One entry point of a TFLite model, to give `cc.compile`. By default, the first."""

    model: str | os.PathLike[str] | bytes
    name: str | None = None

    def contents(self) -> bytes:
        return self.model if isinstance(self.model, bytes) else contents(Path(self.model))


class TfliteFrontend(cc.Frontend):
    name = "tflite"

    def accepts(self, model: object) -> bool:
        if isinstance(model, str | os.PathLike):
            return Path(model).suffix.lower() in (".tflite", ".lite")
        return isinstance(model, Signature) or (isinstance(model, bytes) and model[4:8] == b"TFL3")

    def read(self, model: object, shapes: Mapping[str, cc.Shape]) -> cc.Traceable:
        from .translation import to_onnx

        return OnnxFrontend().read(to_onnx(_signature(model), shapes), shapes)

    def digest(self, model: object) -> str | None:
        signature = _signature(model)
        return f"{hashlib.sha256(signature.contents()).hexdigest()} {signature.name!r}"


def _signature(model: object) -> Signature:
    assert isinstance(model, Signature | str | os.PathLike | bytes)
    return model if isinstance(model, Signature) else Signature(model)


FRONTENDS: list[cc.Frontend] = [TfliteFrontend()]
