"""The CPU back end, on llvmlite.

Names are imported on first use, so that listing targets does not load LLVM. `__init__.pyi` is the
list of them: what another LLVM back end can build on.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
