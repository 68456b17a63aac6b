"""The conformance suite: `sdk test TARGET`, or from pytest:

def test_conformance():
    conformance.check("mytarget")
"""

from .case import Case, Draw
from .catalogue import CASES
from .outcome import Failure, Outcome
from .suite import check, run

__all__ = ["CASES", "Case", "Draw", "Failure", "Outcome", "check", "run"]
