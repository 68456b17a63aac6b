"""What accelerators and libraries have in common: whole layers, tiling, commands and a driver."""

from .commands import Command, CommandCodegen, Operand, commands
from .driver import Driver, DriverDevice
from .fitting import take_layer, take_product
from .layers import Chain, Layer, planar
from .products import LAYER, REQUANTISE, SUMS, requantise, store_sums
from .tiling import Drain, Product, tiled, transfer

__all__ = [
    "LAYER", "REQUANTISE", "SUMS", "Chain", "Command", "CommandCodegen", "Drain", "Driver", "DriverDevice",
    "Layer", "Operand", "Product", "commands", "planar", "requantise", "store_sums", "take_layer",
    "take_product", "tiled", "transfer",
]  # fmt: skip
