"""Portable schedules for CPUs."""

import core_compiler as cc

STRATEGIES: list[cc.Strategy] = []
PASSES: list[cc.Pass] = []
