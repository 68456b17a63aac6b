"""The lowerings, by family. Importing this fills `table.OPERATORS`."""

from . import elementwise, indexing, linear, quantized, reductions, shapes, windows

__all__ = ["elementwise", "indexing", "linear", "quantized", "reductions", "shapes", "windows"]
