"""A cached property that takes no lock."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):  # noqa: N801
        """Python 3.11 has one lock for a property of all instances.

        Properties that reach each other through other instances, as formulas and their stages do,
        would deadlock two threads that compile at once.
        """

        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


__all__ = ["cached_property"]
