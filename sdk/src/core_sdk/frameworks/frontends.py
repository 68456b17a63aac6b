"""Recognises the files and objects of frameworks, without importing any framework."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import core_compiler as cc

_TF2ONNX = "convert it to ONNX with `python -m tf2onnx.convert {} --output model.onnx`"
_ROUTES = {
    "a TensorFlow SavedModel": _TF2ONNX.format("--saved-model FOLDER"),
    "a TensorFlow graph": _TF2ONNX.format("--graphdef FILE --inputs NAME:0 --outputs NAME:0"),
    "a Keras model": "write it with `model.export(FOLDER)`, and " + _TF2ONNX.format("--saved-model FOLDER"),
    "an MXNet model": "save it with `export` or `save_checkpoint`, and install core-plugin-mxnet, "
    "which reads NAME-symbol.json",
    "a PyTorch model that has not been exported": "give `torch.export.export(model, inputs)` or "
    'the .pt2 file that it is saved as, or use `torch.compile(model, backend="core")`',
}
_SAVED_MODEL, _GRAPH, _KERAS, _MXNET, _TORCH = _ROUTES
_ENDINGS = {
    "saved_model.pb": _SAVED_MODEL,
    ".pb": _GRAPH,
    ".keras": _KERAS,
    ".h5": _KERAS,
    "-symbol.json": _MXNET,
    ".params": _MXNET,
    ".pt": _TORCH,
    ".pth": _TORCH,
}
_PACKAGES = {"keras": _KERAS, "tensorflow": _SAVED_MODEL, "mxnet": _MXNET, "torch": _TORCH}


class ConversionAdvice(cc.Frontend):
    """Answers a model that has to be converted first with the way to convert it."""

    name = "conversion advice"

    def accepts(self, model: object) -> bool:
        return _sort_of(model) is not None

    def read(self, model: object, shapes: Mapping[str, cc.Shape]) -> NoReturn:
        sort = _sort_of(model)
        assert sort
        given = model if isinstance(model, str | os.PathLike) else f"this {type(model).__name__}"
        raise cc.ModelError(f"{given} seems to be {sort}; {_ROUTES[sort]}")


def _sort_of(model: object) -> str | None:
    if isinstance(model, str | os.PathLike):
        if os.path.isfile(Path(model, "saved_model.pb")):  # noqa: PTH113, it never raises
            return _SAVED_MODEL
        name = Path(model).name.lower()
        return next((sort for ending, sort in _ENDINGS.items() if name.endswith(ending)), None)
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next(filter(None, map(_PACKAGES.get, packages)), None)
