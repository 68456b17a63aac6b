"""Whether a model is right and how fast it is, and whether the plugins are sound."""
