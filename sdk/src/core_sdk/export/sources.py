"""The text files of an export: its header, its wrappers and its examples."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import jinja2

import core_compiler as cc

from .binaries import binary_names
from .interface import Library
from .sizes import Sizes
from .state import State
from .triples import architecture, system

SIGNATURE = "Exported by core-compiler"
"""With the triple, in the first line of each file that a later export may replace. Examples are unsigned."""


def sources(
    name: str, plan: cc.Plan, library: Library, weights: Sequence[memoryview], state: Mapping[str, str]
) -> dict[str, bytes]:
    sizes = Sizes(name, plan)
    blanks = {
        **library.blanks,
        "signature": SIGNATURE,
        "name": name,
        "NAME": name.upper(),
        "library": library,
        "arch": architecture(library.triple),
        "shared": binary_names(name, library.triple)[0],
        "sizes": sizes,
        "state": State(sizes, state),
        "inputs": sizes.inputs,
        "outputs": sizes.outputs,
        "max_rank": max(1, *(len(x.shape) for x in (*sizes.inputs, *sizes.outputs))),
        "weights": weights,
        "weights_bytes": sum(piece.nbytes for piece in weights),
    }
    templates = {path: f'% include "{x}.j2"' for path, x in _chosen(name, library).items()} | dict(
        library.templates
    )
    return {path: _engine().from_string(text).render(blanks).encode() for path, text in templates.items()}


def _chosen(name: str, library: Library) -> dict[str, str]:
    """The template of each file."""
    chosen, kind = {f"{name}.h": "model.h", "main.c": "main.c"}, system(library.triple)
    if library.arena_bytes:
        return chosen | {"main.c": "firmware.c", f"{name}_weights.c": "weights.c"}
    if kind == "wasi":
        return chosen | {f"{name}.mjs": "model.mjs", "main.mjs": "main.mjs"}
    return (
        chosen | {f"{name}.py": "model.py"} | ({f"{name}.cmake": "model.cmake"} if kind == "android" else {})
    )


@cache
def _engine() -> jinja2.Environment:
    """A blank is `${...}`, and a statement is a line that begins with `%`, since C is full of braces."""
    engine = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        variable_start_string="${",
        variable_end_string="}",
        line_statement_prefix="%",
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    engine.filters |= {"c": _literal, "py": ascii, "js": json.dumps, "byte_rows": _byte_rows}
    return engine


def _literal(text: str) -> str:
    escaped = re.sub(rb"[^\w ./:;,'()=<>+-]", lambda x: b"\\%03o" % x[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _byte_rows(pieces: Iterable[memoryview]) -> str:
    data = b"".join(pieces)
    return ",\n".join(",".join(map(str, data[at : at + 24])) for at in range(0, len(data), 24))
