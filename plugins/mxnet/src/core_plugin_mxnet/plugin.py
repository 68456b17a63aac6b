"""The hook. Every compile asks each front end whether it `accepts` the model, so this imports little."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import core_compiler as cc

CORE_API = (2, 2)

_SYMBOL = "-symbol.json"


class MxnetFrontend(cc.Frontend):
    """Takes either file of a checkpoint: NAME-symbol.json, or NAME-EPOCH.params."""

    name = "mxnet"

    def accepts(self, model: object) -> bool:
        return isinstance(model, str | os.PathLike) and os.fspath(model).endswith((_SYMBOL, ".params"))

    def read(self, model: object, shapes: Mapping[str, cc.Shape]) -> cc.Traceable:
        from .network import Network

        return Network(*_pair(model))

    def digest(self, model: object) -> str | None:
        return " ".join(hashlib.sha256(contents(path)).hexdigest() for path in _pair(model))

    def companions(self, path: Path) -> list[Path]:
        with suppress(cc.Error):
            return list(_pair(path))
        return []


def _pair(model: object) -> tuple[Path, Path]:
    """The symbol and the parameters. A symbol goes with those of its last epoch."""
    assert isinstance(model, str | os.PathLike)
    path = Path(model)
    if path.suffix == ".params":
        return path.with_name(re.sub(r"-\d+$", "", path.stem) + _SYMBOL), path
    prefix = path.name.removesuffix(_SYMBOL)
    found = path.parent.glob(f"{glob.escape(prefix)}-*.params")
    epochs = {int(epoch): x for x in found if (epoch := x.stem[len(prefix) + 1 :]).isdecimal()}
    return path, epochs[max(epochs)] if epochs else path.with_name(f"{prefix}-0000.params")


def contents(path: Path) -> bytes:
    if not path.is_file():
        raise cc.FileError(
            f"there is no file {path}; a checkpoint is NAME-symbol.json beside NAME-EPOCH.params"
        )
    try:
        return path.read_bytes()
    except OSError as error:
        raise cc.FileError(f"cannot read {path}: {error.strerror}") from None


@cc.hookimpl
def frontends() -> list[cc.Frontend]:
    return [MxnetFrontend()]
