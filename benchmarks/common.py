"""Side-by-side timing, for every benchmark."""

import statistics
import time

import numpy as np

PARK = 0.3
"""Seconds for one contender's spinning threads to fall asleep before the next is timed."""


def race(contenders, rounds=5, seconds=0.4):
    """The median seconds of each function in a dict. They take turns, so that drift hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(PARK)
            run()
            run()
            deadline, count = time.perf_counter() + seconds, 0
            while count < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
                count += 1
    return {name: statistics.median(found) for name, found in times.items()}


def relative_error(result, expected):
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)
