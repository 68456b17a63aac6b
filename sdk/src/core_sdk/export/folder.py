"""`export`: a model in, a folder for a C programmer out."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import core_compiler as cc
from core_compiler import ir

from .binaries import binaries, binary_names
from .interface import Exportable, Library, weights_file
from .link import Compiler
from .sources import SIGNATURE, sources

_TAKEN = frozenset(("core", "core_acl", "core_pool", "dbm", "fts", "iconv", "mq", "pidfd", "sem", "shm"))
"""Names for which NAME_open or NAME_run belongs to a C library or to the runtime."""


@dataclass(frozen=True)
class Exported:
    """The files that were written, and `notes` on any that were not."""

    name: str
    triple: str
    files: tuple[Path, ...]
    notes: tuple[str, ...]


def export(
    model: object,
    target: cc.TargetLike,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    compiler: str | None = None,
    link: bool = True,
    shapes: Mapping[str, Sequence[int] | int] | None = None,
    limits: Mapping[str, Sequence[int] | int] | None = None,
    state: Mapping[str, str] | None = None,
    precision: cc.Precision | None = None,
    records: str | os.PathLike[str] | None = None,
) -> Exported:
    """Writes NAME.h, NAME.o, NAME.weights, a wrapper and main.c, and with `link` a library and the example.

    `name` begins every C name; by default it comes from the model's file. `compiler` is a command
    to link with in place of zig. Nothing is written until everything has been built.
    """
    target, folder = cc.Target.parse(target), Path(folder)
    codegen = target.registry.codegen(target)
    if not isinstance(codegen, Exportable):
        raise cc.TargetError(
            f"the target {target.kind.name} cannot export a model; "
            "save it with `sdk compile` and open it from Python, or export it for llvm"
        )
    name = _c_name(name, model)
    earlier = _earlier_files(folder, name)
    linker = Compiler.given(compiler) if compiler is not None else None
    exporter = _Exporter(codegen, name)
    lowering = cc.lower(model, target, shapes=shapes, limits=limits, precision=precision, records=records)
    program = lowering.build(exporter)
    if program.plan.regions:
        raise cc.ModelError("the model is not one list of kernels, so only `sdk compile` can save it")
    library = exporter.library
    notes = list(library.notes)

    weights = list(weights_file(program, library.header))
    texts = sources(name, program.plan, library, weights, state or {})
    sized = bool(program.plan.given or program.plan.counted)
    linked = binaries(library, name, texts, linker, sized=sized) if link else {}
    if link and not (linked or notes):
        hint = "" if library.arena_bytes else ", or name it with --cc"
        notes.append(f"Link {name}.o with your own compiler for {library.triple}{hint}.")
    made = {f"{name}.o": library.code, **library.objects, **linked}
    for key in (*made, f"{name}.h", f"{name}.weights"):
        if (folder / key).exists() and not earlier:
            raise cc.FileError(
                f"{folder / key} is not from an export, and would be replaced; "
                "choose another folder or --name"
            )
    for key, text in list(texts.items()):
        path = folder / key
        if path.exists() and not _signed_for(path) and not (path.is_file() and path.read_bytes() == text):
            notes.append(f"{path} differs from what this export would write, and was kept as it is.")
            del texts[key]

    contents = {key: [memoryview(data)] for key, data in (texts | made).items()}
    contents[f"{name}.weights"] = weights
    given = (Path(x) for x in (model, records) if isinstance(x, str | os.PathLike))
    cc.spare(target.registry.files_of(*given), *(folder / key for key in (*contents, *earlier)))
    try:
        for key, pieces in contents.items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            with cc.replacing(folder / key) as file:
                file.writelines(pieces)
            if key in linked:
                (folder / key).chmod(0o755)
        for stale in earlier - contents.keys():
            (folder / stale).unlink(missing_ok=True)
    except OSError as error:
        raise cc.FileError(f"cannot write to {folder}: {error.strerror}") from None
    return Exported(name, library.triple, tuple(folder / key for key in contents), tuple(notes))


class _Exporter(cc.Codegen):
    """Exports in place of building, so that a rejected kernel is scheduled again as usual."""

    library: Library

    def __init__(self, codegen: Exportable, name: str) -> None:
        self._codegen, self._name = codegen, name

    def source(self, kernel: ir.Kernel, target: cc.Target) -> str:
        return self._codegen.source(kernel, target)

    def build(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        self.library = self._codegen.export(kernels, plan, target, self._name)
        return cc.Artifact({})


def _c_name(given: str | None, model: object) -> str:
    def usable(name: str) -> bool:
        return bool(re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII)) and name not in _TAKEN

    if given is None:
        stem = Path(model).stem if isinstance(model, str | os.PathLike) else "model"
        name = re.sub(r"\W+", "_", stem, flags=re.ASCII)[:90]
        return name if usable(name) else f"model_{name.strip('_')}".rstrip("_")
    if not usable(given):
        raise cc.InputError(
            f"{given!r} cannot begin C names; use a letter and then letters, digits or _, "
            f"and none of {', '.join(sorted(_TAKEN))}"
        )
    return given


def _earlier_files(folder: Path, name: str) -> set[str]:
    """What an earlier export of this name may have written, if its header is there."""
    if folder.exists() and not folder.is_dir():
        raise cc.FileError(f"cannot export to {folder}: it is not a folder")
    if not (triple := _signed_for(folder / f"{name}.h")):
        return set()
    return {*(f"{name}{x}" for x in (".h", ".o", ".weights")), *binary_names(name, triple)}


def _signed_for(path: Path) -> str | None:
    """The triple in its first line, if an export wrote that."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        found = re.search(rb"%b for ([\w.-]+)" % SIGNATURE.encode(), file.readline(200))
    return found[1].decode() if found else None
