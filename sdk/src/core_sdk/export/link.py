"""Compiles C and links objects for any triple: with the ziglang wheel, or the user's compiler."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import core_compiler as cc

from ..tools import data_dir
from .triples import architecture, system


def zig(*arguments: str) -> list[str]:
    """A zig command, such as `cc`, or `clang` for its compiler with no defaults."""
    spec = find_spec("ziglang")
    if not spec or not spec.origin:
        raise cc.DeviceError(
            "linking needs zig; `pip install './plugins/llvm[link]'`, or `pip install ziglang`"
        )
    return [str(Path(spec.origin).with_name("zig")), *arguments]


@dataclass(frozen=True)
class Compiler:
    """A C compiler's command, with the flags that choose its target."""

    command: tuple[str, ...]

    @staticmethod
    def given(command: str) -> Compiler:
        """The user's own, as they would type it."""
        try:
            program, *flags = shlex.split(command)
        except ValueError:
            raise cc.InputError(f"{command!r} is not a compiler's command") from None
        return Compiler((str(Path(program).absolute()) if os.sep in program else program, *flags))

    @staticmethod
    def bundled(triple: str, *, static: bool = False) -> Compiler | None:
        """zig, if it has a C library for `triple`. A `static` program runs on any Linux or Android.

        zig builds its libraries at first use, and again for every other set of flags.
        """
        arch, kind = architecture(triple), system(triple)
        floats = ("eabihf" if triple.endswith("hf") else "eabi") * (arch == "arm")
        if kind == "linux" or (kind == "android" and static):
            target = f"linux-{'musl' if static or '-musl' in triple else 'gnu'}{floats}"
        elif kind == "wasi" or (kind in ("macos", "windows") and not static and "-msvc" not in triple):
            target = kind
        else:
            return None
        old = ["-mcpu=arm1176jzf_s"] * triple.startswith("armv6")  # to zig, any Arm is an ARMv7
        return Compiler(tuple(zig("cc", "-target", f"{arch}-{target}", *old, "-O2", "-s")))

    @staticmethod
    def for_sysroot(triple: str, sysroot: Path) -> Compiler:
        """zig's clang and lld alone, with the C and C++ libraries of a GCC-based system."""
        script = f'#!/bin/sh\nexec {shlex.join(zig("ld.lld"))} "$@"\n'.encode()
        linker = data_dir() / "zig" / f"ld.lld-{hashlib.sha256(script).hexdigest()[:16]}"
        if not linker.exists():
            linker.parent.mkdir(parents=True, exist_ok=True)
            with cc.replacing(linker) as file:
                file.write(script)
                os.fchmod(file.fileno(), 0o755)
        headers = Path(zig()[0]).parent / "lib/include"
        flags = (f"--target={triple}", f"--sysroot={sysroot}", f"-isystem{headers}", "-O2", "-s")
        return Compiler(tuple(zig("clang", *flags, "-fuse-ld=lld", f"--ld-path={linker}")))

    def build(self, files: Mapping[str, bytes], *flags: str, output: str = "program") -> bytes:
        """What it makes of `files`. Headers among them are only put in reach of the others."""
        inputs = [name for name in files if not name.endswith(".h")]
        with tempfile.TemporaryDirectory() as folder:
            caches = {"ZIG_GLOBAL_CACHE_DIR": str(data_dir() / "zig"), "ZIG_LOCAL_CACHE_DIR": folder}
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            try:
                done = subprocess.run(
                    [*self.command, *inputs, *flags, "-o", output],
                    cwd=folder,
                    env=caches | os.environ,
                    capture_output=True,
                    text=True,
                    errors="replace",
                )
            except OSError as error:
                raise cc.DeviceError(f"cannot run {self.command[0]}: {error.strerror}") from None
            if done.returncode or not Path(folder, output).exists():
                raise cc.DeviceError(
                    f"{shlex.join(self.command)} could not build {output}:\n{done.stderr[-3000:].strip()}"
                )
            return Path(folder, output).read_bytes()
