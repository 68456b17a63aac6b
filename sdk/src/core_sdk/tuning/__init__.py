"""The tuner: searches each kernel's configurations on the real device, and records what it finds."""

from .tuner import Progress, TaskProgress, tune

__all__ = ["Progress", "TaskProgress", "tune"]
