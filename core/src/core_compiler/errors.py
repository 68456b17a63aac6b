"""The errors that users see. Each names its cause and the way out."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that a user can cause."""


class TargetError(Error):
    """A target that is misspelt, not installed, or unable to do what was asked."""


class PluginError(Error):
    """A plugin that is installed but broken."""


class DeviceError(Error):
    """A device or toolchain that is absent, unsuitable, or failed while running."""


class ModelError(Error):
    """A model that is malformed or uses something unsupported."""


class InputError(Error):
    """Arrays that do not fit the model they were given to."""


class ShapeError(InputError, ModelError):
    """Input shapes for which the model makes no sense."""


class FileError(Error):
    """A file that cannot be read or written, or is damaged."""


class ScheduleError(Error):
    """Loop IR that is ill-formed, or illegal on its target."""


class KernelRejectedError(DeviceError):
    """Raised by a code generator to make dispatch try another way to build one kernel."""

    def __init__(self, kernel: str, reason: str) -> None:
        super().__init__(f"kernel {kernel} was rejected: {reason}")
        self.kernel = kernel
        self.reason = reason


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices nearest to `word`, or else lists them."""
    known = sorted(choices)
    if near := difflib.get_close_matches(word, known, n=3):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    more = f" and {len(known) - 20} more" if len(known) > 20 else ""
    return f"Choose from: {', '.join(known[:20])}{more}." if known else "There are none."
