"""Finds the loudest frames of a signal."""
