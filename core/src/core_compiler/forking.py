"""Keeps a forked child from waiting for threads that stayed behind in its parent."""

import _thread
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from .errors import Error


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that a forked child, or a copy, finds free.

    The thread that held it is not in the child, so what it guards must be whole at every moment:
    build a thing aside, then store it. For state that cannot be, see `hold_during_fork`.
    """

    def __init__(self) -> None:
        _LOCKS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()


def after_fork(mend: Callable[[], object]) -> None:
    """Has each forked child call `mend`, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=mend)


def hold_during_fork(lock: AbstractContextManager[Any]) -> None:
    """Makes a fork wait for a re-entrant lock, which must never be held around a user's code."""
    if hasattr(os, "register_at_fork"):
        release = functools.partial(lock.__exit__, None, None, None)
        os.register_at_fork(before=lock.__enter__, after_in_parent=release, after_in_child=release)


def _free_locks() -> None:
    for lock in [*_LOCKS, *_property_locks()]:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


def _property_locks() -> Iterator[Any]:
    """Before Python 3.12, each `functools.cached_property` has a lock."""
    for name, module in list(sys.modules.items()) if sys.version_info < (3, 12) else ():
        if name.startswith("core_") and module:
            own = (x for x in vars(module).values() if issubclass(type(x), type) and x.__module__ == name)
            members = (x for owner in own for x in vars(owner).values())
            yield from (vars(x)["lock"] for x in members if type(x) is functools.cached_property)


def _refuse_stranded_imports() -> None:
    """Python would wait for ever for a module that another thread was importing at the fork."""
    for name, reference in list(importlib._bootstrap._module_locks.items()):  # type: ignore[attr-defined]
        if (lock := reference()) and lock.owner not in (None, _thread.get_ident()):
            lock.acquire = functools.partial(_refuse_import, name)


def _refuse_import(name: str) -> NoReturn:
    raise Error(
        f"this process was forked while another thread was importing {name}, which can never finish; "
        "fork before starting threads, or start workers with multiprocessing's 'spawn'"
    )


def _count_threads() -> None:
    global _threads
    _threads = len(sys._current_frames())


def _mend() -> None:
    if _threads > 1:
        _free_locks()
        _refuse_stranded_imports()


_threads = 1
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_threads, after_in_child=_mend)
