"""A tensor compiler whose every back end is a plugin.

Names are imported on first use, so that listing targets does not load NumPy. `__init__.pyi` is the
list of them.
"""

import lazy_loader

from . import forking  # noqa: F401, which must be ready before any thread imports the rest

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
