"""The Hexagon back end: the llvm plugin's emitter and the cpu schedules, with HVX."""
