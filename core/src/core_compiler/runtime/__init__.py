"""Compiled programs: their plans, files and modules. Nothing here imports the compiler."""
