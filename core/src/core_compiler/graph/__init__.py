"""What a model is: values, the ops that make them, and the passes that rewrite them."""

from . import ops

__all__ = ["ops"]
