"""Narrower precision."""

import core_compiler as cc

PASSES: list[cc.Pass] = []
