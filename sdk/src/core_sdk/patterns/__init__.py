"""Passes that recognise larger ops."""

import core_compiler as cc

PASSES: list[cc.Pass] = []
