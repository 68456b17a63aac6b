"""Guided search against random search: the trials that each needs to come within 5% of the best.

    python benchmarks/search.py

The space is that of a plugin's first matmul, unpruned. It is timed exhaustively on this CPU, several
times over, and then each search is replayed on the median times, with the space in a seeded order.
"""

import itertools
import math
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import core_compiler as cc
from core_compiler import ir
from core_compiler.lowering.records import read_records
from core_sdk.tuning import tune
from core_sdk.tuning.guided import Guided
from core_sdk.tuning.search import Task, random_search

PASSES, SEEDS = 3, 30
CHOICES = {
    "rows": (1, 2, 3, 4, 6, 8, 12, 16),
    "lanes": (2, 4, 8, 16, 32, 64),
    "by_rows": (0, 1),
    "packed": (0, 1),
}
SPACE = [dict(zip(CHOICES, values, strict=True)) for values in itertools.product(*CHOICES.values())]


@cc.schedule("matmul.first", lambda _: SPACE)
def matmul(k, w, rows, lanes, by_rows, packed):
    (a, b), (height, width) = w.inputs, w.shape
    panels = cc.Compute((width // lanes, b.shape[0], lanes), lambda p, r, j: b[r, p * lanes + j])
    panels, grid = panels.stage if packed else panels, (height // rows, width // lanes)
    for place in k.parallel(*(grid if by_rows else grid[::-1])):
        tile, panel = place if by_rows else place[::-1]
        totals = [k.register(0.0, lanes) for _ in range(rows)]
        for r in k.range(b.shape[0]):
            right = k.let(panels[panel, r, ir.lane(lanes)])
            for i, total in enumerate(totals):
                k.set(total, ir.fma(a[tile * rows + i, r], right, total))
        for i, total in enumerate(totals):
            w.store(k, (tile * rows + i, panel * lanes + ir.lane(lanes)), total)


class Plugin:
    @cc.hookimpl
    def strategies(self):
        return [cc.Strategy("matmul", "llvm", matmul)]


def exhausted():
    """A record of each configuration, with its median time."""
    graph, weights = cc.Graph(), np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    graph.output("y", graph.input("x", (96, 1024)) @ weights)
    target, trials = cc.Target.parse("llvm", cc.Registry(Plugin())), defaultdict(list)
    for _ in range(PASSES):
        with tempfile.TemporaryDirectory() as folder:
            result = tune(graph, target, path := Path(folder, "r"), trials=len(SPACE), search="exhaustive")
            assert not result.failures
            for record in read_records(path)[: len(SPACE)]:
                trials[record.rank].append(record)
    return [
        same[0].model_copy(update={"time": statistics.median(x.time for x in same), "rank": None})
        for same in trials.values()
    ]


def trials_needed(records, make_search, seed):
    order = [records[n] for n in np.random.default_rng(seed).permutation(len(records))]
    task, history = Task("", order[0].sizes, 1, [x.choice for x in order]), []
    search, goal = make_search(history, seed), 1.05 * min(x.time for x in records)
    while min(task.times.values(), default=math.inf) > goal:
        position = search(task)
        task.tried[position] = order[position]
        history.append(order[position])
    return len(history)


def main():
    records = exhausted()
    best = min(x.time for x in records)
    print(f"{sum(x.time <= 1.05 * best for x in records)} of {len(records)} are within 5% of the best")
    for name, search in {"guided": Guided, "random": lambda _, seed: random_search(seed)}.items():
        print(
            f"{name}: {statistics.fmean(trials_needed(records, search, n) for n in range(SEEDS)):.1f} trials"
        )


if __name__ == "__main__":
    main()
