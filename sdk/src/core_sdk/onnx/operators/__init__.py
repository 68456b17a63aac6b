"""The lowerings, by family. Importing this fills `table.OPERATORS`."""

from . import elementwise, indexing, linear, reductions, shapes, windows

__all__ = ["elementwise", "indexing", "linear", "reductions", "shapes", "windows"]
