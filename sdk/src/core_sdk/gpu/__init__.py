"""Portable schedules for grid machines."""

import core_compiler as cc

STRATEGIES: list[cc.Strategy] = []
PASSES: list[cc.Pass] = []
