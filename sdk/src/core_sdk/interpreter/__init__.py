"""Runs loop IR in NumPy, for any target and with no hardware, and says where it is wrong.

    outputs = interpreter.run(cc.lower(graph, "cuda -arch=sm_90"), inputs)

A `Fault` names the line of the schedule that went out of bounds, raced with another task or thread,
used memory that nothing had written, or left part of its result unwritten.
"""

from .launches import run, run_groups, run_kernels, run_selection
from .memory import Fault

__all__ = ["Fault", "run", "run_groups", "run_kernels", "run_selection"]
