"""One printer for languages with braces. Each is a `Dialect`: some tables and a few overrides."""

from .c import CDialect
from .dialect import Dialect, Parameter
from .functions import FORMULAS
from .printer import print_kernels

__all__ = ["FORMULAS", "CDialect", "Dialect", "Parameter", "print_kernels"]
