"""A back end's ordinary parts: C built by the system's compiler, and run in this process.

Names are imported on first use, so that a plugin's light module can use the options.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
