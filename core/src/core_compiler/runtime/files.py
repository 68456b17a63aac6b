"""Writing files so that nothing is lost."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import FileError


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    final = Path(os.path.realpath(path))
    partial = final.parent / f".{final.name[:100]}.{secrets.token_hex(6)}.partial"
    try:
        if os.path.lexists(final) and not final.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file")
        try:
            with partial.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


def spare(sources: Iterable[Path], *destinations: Path) -> None:
    """Raises `FileError` if a destination is one of the sources, under any name."""
    for source in sources:
        for destination in destinations:
            with suppress(OSError):
                if Path(os.path.realpath(destination)).samefile(source):
                    raise FileError(
                        f"writing {destination} would destroy {source}, an input; choose another name"
                    )
