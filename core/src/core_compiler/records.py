"""Tuning records."""

from pathlib import Path

from .pipeline import Chooser
from .target import Target


def chooser(path: Path, target: Target) -> Chooser:
    raise NotImplementedError
