"""From a graph to a program: workloads, dispatch, schedules and the plan."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["default_schedule", "records"])
