"""The lowerings, by family. Importing this fills `table.OPERATORS`."""

from . import (  # noqa: F401
    control,
    elementwise,
    indexing,
    linear,
    microsoft,
    quantized,
    randomness,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    spectra,
    stored,
    windows,
)
