"""Lets OpenCL start where the user's cache folder cannot be written."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import pyopencl as cl

import core_compiler as cc


@cache
def lend_a_cache() -> None:
    """Without that folder PoCL offers no device and pyopencl raises. Each looks for it once, on starting."""
    with suppress(OSError, RuntimeError):
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        usual.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=usual):
            return
    if not (folder := cc.cache_folder("drivers")):
        folder, owner = Path(tempfile.mkdtemp()), os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    before = os.environ.get("XDG_CACHE_HOME")
    os.environ["XDG_CACHE_HOME"] = str(folder)
    try:
        import_module("pyopencl.invoker")
        for platform in cl.get_platforms():
            platform.get_devices()
    finally:
        del os.environ["XDG_CACHE_HOME"]
        os.environ.update({} if before is None else {"XDG_CACHE_HOME": before})
