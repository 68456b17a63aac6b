"""One printer for the C family. A language is a `Dialect`: some tables and a few overrides."""

from .c import CDialect
from .dialect import Dialect, Parameter
from .printer import print_kernels

__all__ = ["CDialect", "Dialect", "Parameter", "print_kernels"]
