"""The PyTorch front end: ATen calls, lowered to the primitive ops. `dynamo` serves `torch.compile`."""

from .frontend import TorchFrontend

__all__ = ["TorchFrontend"]
