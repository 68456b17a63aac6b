"""The lowerings, by family. Importing this fills `table.OPERATORS`."""

from . import (  # noqa: F401
    control,
    elementwise,
    indexing,
    linear,
    measures,
    quantized,
    ragged,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    spectra,
    windows,
)
