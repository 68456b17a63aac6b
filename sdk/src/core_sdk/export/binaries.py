"""The shared library and the example of an export, as each system names and links them."""

from __future__ import annotations

from collections.abc import Mapping

from . import android
from .interface import Library
from .link import Compiler
from .triples import system

_NAMES = {
    "macos": ("lib{}.dylib", "{}_example"),
    "ios": ("lib{}.dylib", "{}_example"),
    "windows": ("{}.dll", "{}_example.exe"),
    "wasi": ("{}.wasm", "{}_example.wasm"),
    "": ("lib{}.so", "{}_example"),
}


def binary_names(name: str, triple: str) -> tuple[str, str]:
    shared, example = _NAMES.get(system(triple), _NAMES[""])
    return shared.format(name), example.format(name)


def binaries(
    library: Library, name: str, main: Mapping[str, bytes], own: Compiler | None
) -> dict[str, bytes]:
    """Linked by the user's `own` compiler, the library's, or zig; nothing if there is none for it.

    `main` is the example's source.
    """
    triple, kind = library.triple, system(library.triple)
    shared, example = binary_names(name, triple)
    chosen = own or library.linker
    linker = chosen or (Compiler.bundled(triple, static=kind == "android") if library.link else None)
    if not linker or library.arena_bytes:
        return {}
    code = {f"{name}.o": library.code, **library.objects}
    flags = [*library.flags, "-lm", *["-pthread"] * (kind not in ("windows", "wasi"))]
    if kind == "android" and chosen:
        flags += android.PAGES
    made = {example: linker.build({**main, **code}, *flags, output=example)}
    if kind == "android" and not chosen:
        return {shared: android.shared_library(code, triple, shared)} | made
    match kind:
        case "wasi":
            functions = [f"{name}_{x}" for x in ("open", "run", "close")] + ["aligned_alloc", "free"]
            flags += ["-mexec-model=reactor", *(f"-Wl,--export={x}" for x in functions)]
        case "android":
            flags += ["-shared", f"-Wl,-soname,{shared}", "-Wl,-z,defs"]
        case "macos" | "ios":
            flags += ["-shared", f"-Wl,-install_name,@rpath/{shared}"]
        case _:
            flags += ["-shared"]
    return {shared: linker.build(code, *flags, output=shared)} | made
