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
    library: Library, name: str, texts: Mapping[str, bytes], own: Compiler | None, *, sized: bool
) -> dict[str, bytes]:
    """Linked by the user's `own` compiler, the library's, or zig; nothing if there is none for it.

    `texts` holds the header and the example's source. If the model is `sized`, the library gets the
    functions that the header defines.
    """
    triple, kind = library.triple, system(library.triple)
    shared, example = binary_names(name, triple)
    chosen = own or library.linker
    linker = chosen or (Compiler.bundled(triple, static=kind == "android") if library.link else None)
    if not linker or library.arena_bytes:
        return {}
    header = {f"{name}.h": texts[f"{name}.h"]}
    code = {f"{name}.o": library.code, **library.objects}
    flags = [*library.flags, "-lm", *["-pthread"] * (kind not in ("windows", "wasi"))]
    if kind == "android" and chosen:
        flags += android.PAGES
    made = {example: linker.build({"main.c": texts["main.c"], **header, **code}, *flags, output=example)}
    if sized:
        linkage = f"#define {name.upper()}_LINKAGE {'__declspec(dllexport)' * (kind == 'windows')}"
        code |= header | {"sizes.c": f'{linkage}\n#include "{name}.h"\n'.encode()}
        flags.append("-fPIC" if kind not in ("windows", "wasi") else "-O2")
    if kind == "android" and not chosen:
        return {shared: android.shared_library(code, triple, shared)} | made
    match kind:
        case "wasi":
            functions = [
                f"{name}_{x}" for x in ("open", *(("shapes", "run_sized") if sized else ("run",)))
            ] + ["aligned_alloc"]
            flags += ["-mexec-model=reactor", *(f"-Wl,--export={x}" for x in functions)]
        case "android":
            flags += ["-shared", f"-Wl,-soname,{shared}", "-Wl,-z,defs"]
        case "macos" | "ios":
            flags += ["-shared", f"-Wl,-install_name,@rpath/{shared}"]
        case _:
            flags += ["-shared"]
    return {shared: linker.build(code, *flags, output=shared)} | made
