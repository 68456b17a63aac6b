"""The system's C compiler: `$CC`, or else `cc`. GCC and Clang both serve."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pydantic

import core_compiler as cc


class HostOptions(cc.Options):
    march: str = "native"
    """The processor, as the C compiler names it."""
    num_cores: pydantic.PositiveInt | None = None
    """Threads to run on; by default, one for each core that this process may use."""


def describe_host(options: HostOptions) -> cc.Machine:
    """The machine that the C compiler sees for `options.march`."""
    features = features_of(options.march)
    x86 = "__SSE2__" in _macros()
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    version = _macros()["__VERSION__"].strip('"')
    return cc.Machine(
        name=f"{options.march}, C compiler {version}",
        cores=options.num_cores or cc.usable_cores(),
        features=features,
        vector_bytes=vector_bytes,
        registers=16 if x86 and vector_bytes < 64 else 32,
    )


def features_of(march: str) -> frozenset[str]:
    """The instruction-set extensions that `march` adds to the compiler's baseline."""
    added = _macros(f"-march={march}").keys() - _macros().keys()
    found = (re.fullmatch(r"__([A-Z0-9_]+)__|__ARM_FEATURE_(\w+)", name) for name in added)
    return frozenset((match[1] or match[2]).lower() for match in found if match)


def _macros(*flags: str) -> dict[str, str]:
    text = _remembered(_command(*flags, "-dM", "-E", "-x", "c", os.devnull))
    return dict(re.findall(r"#define (\w+) (.*)", text))


def shared_library(sources: Mapping[str, str], flags: Sequence[str], link: Sequence[str]) -> bytes:
    """Compiles named C files, several at once, and links them. Headers are only written out."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cc.usable_cores()) as pool:
        for name, text in sources.items():
            Path(folder, name).write_text(text)
        units = [name for name in sources if name.endswith(".c")]
        list(pool.map(lambda name: _run(_command(*flags, "-fPIC", "-c", name), folder), units))
        objects = [f"{name[:-2]}.o" for name in units]
        _run(_command("-shared", "-pthread", "-o", "model.so", *objects, *link), folder)
        return Path(folder, "model.so").read_bytes()


def _command(*args: str) -> tuple[str, ...]:
    return (*shlex.split(os.environ.get("CC") or "cc"), *args)


def _run(command: tuple[str, ...], cwd: str | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise cc.DeviceError(
            f"cannot start the C compiler {command[0]!r} ({error.strerror}); "
            "install GCC or Clang, or name one in the CC environment variable"
        ) from None
    if done.returncode:
        raise cc.DeviceError(f"`{shlex.join(command)}` failed:\n{done.stderr[:2000].rstrip()}")
    return done.stdout


_remembered = cache(_run)
