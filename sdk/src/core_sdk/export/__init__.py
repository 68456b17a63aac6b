"""Models that run without Python: an object file with a small C API, its header and its weights."""

from .android import api_level
from .folder import Exported, export
from .interface import Exportable, Library, weights_file, weights_header
from .link import Compiler, zig
from .triples import architecture, system

__all__ = [
    "Compiler",
    "Exportable",
    "Exported",
    "Library",
    "api_level",
    "architecture",
    "export",
    "system",
    "weights_file",
    "weights_header",
    "zig",
]
