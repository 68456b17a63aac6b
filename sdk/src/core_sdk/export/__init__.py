"""Models that run without Python: an object file with a small C API, its header and its weights."""

from .folder import Exported, export
from .interface import Exportable, Library, weights_file, weights_header
from .link import Compiler, architecture, zig

__all__ = [
    "Compiler",
    "Exportable",
    "Exported",
    "Library",
    "architecture",
    "export",
    "weights_file",
    "weights_header",
    "zig",
]
