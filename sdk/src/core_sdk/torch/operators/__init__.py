"""The lowerings, by family. Importing this fills `table.OPERATORS`."""

from . import elementwise, indexing, linear, ordering, reductions, shapes, windows  # noqa: F401
