"""What it costs that Winograd's convolutions watch their data, and what it costs when they give way.

    python benchmarks/winograd.py [MODEL ...] [--target TARGET] [--batch N]

"Unwatched" is the same module with the gauges left out. The last column has an image of NaN, on
which every tile is summed directly.
"""

import argparse
import sys
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
from common import race, relative_error
from models import MODELS

import core_compiler as cc
from core_sdk.algebra import exactness, winograd
from core_sdk.gpu.teams import Team


def unwatched(build):
    with ExitStack() as stack:
        stack.enter_context(patch.object(exactness, "_is_candidate", lambda _: False))
        stack.enter_context(patch.object(winograd, "is_even", lambda *_: cc.ir.as_expr(True)))
        stack.enter_context(patch.object(winograd, "greater", lambda level, _: level))
        combine = Team.combine
        idle = lambda team, how, values: values if how is winograd.greater else combine(team, how, values)  # noqa: E731
        stack.enter_context(patch.object(Team, "combine", idle))
        return build()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "ssd300"])
    parser.add_argument("--target", default="llvm -num-cores=2")
    parser.add_argument("--batch", type=int, default=1)
    args = parser.parse_args()
    print("| Model | Unwatched, ms | Watched | Cost | All direct, ms |\n|---|---|---|---|---|")
    for name in args.models:
        inputs = MODELS[name].inputs(args.batch)
        shapes = {key: x.shape for key, x in inputs.items()}
        build = partial(cc.compile, MODELS[name].path, args.target, shapes=shapes, choose=lambda _: None)
        module, free = build(), unwatched(build)
        if not (error := relative_error(module.run(inputs)[0], free.run(inputs)[0])) < 1e-4:
            sys.exit(f"{name} is wrong: its relative error is {error:.1e}")
        spoilt = {key: np.full_like(x, np.nan) for key, x in inputs.items()}
        runs = [partial(free.run, inputs), partial(module.run, inputs), partial(module.run, spoilt)]
        before, after, worst = (seconds * 1e3 for seconds in race(dict(enumerate(runs)), 7).values())
        print(
            f"| {name} | {before:.4g} | {after:.4g} | {after / before - 1:+.1%} | {worst:.4g} |", flush=True
        )


if __name__ == "__main__":
    main()
