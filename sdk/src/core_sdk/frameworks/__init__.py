"""Models from training frameworks. PyTorch's are read, and others' are answered with advice."""

import core_compiler as cc

from ..torch import TorchFrontend
from .frontends import ConversionAdvice

FRONTENDS: list[cc.Frontend] = [TorchFrontend(), ConversionAdvice()]
