"""The core's graph passes."""

from .fuse import Group, fuse
from .layout import lay_out
from .simplify import scalar, simplify

__all__ = ["Group", "fuse", "lay_out", "scalar", "simplify"]
