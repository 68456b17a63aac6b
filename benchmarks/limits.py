"""The llvm target against the hardware: its share of the multiply-add peak, and of cores that it must share.

python benchmarks/limits.py
"""

import multiprocessing
import time
from functools import partial

import numpy as np
from common import race, relative_error
from models import MODELS

import core_compiler as cc
from core_compiler import ir, ops

TASKS, STEPS, CHAINS = 64, 20_000, 14


def spinner(target):
    """A run that is nothing but independent multiply-adds in registers, and their number times two."""
    lanes = target.machine.vector_bytes // 4

    @cc.op
    def spin(x):
        def build(k, out):
            for (task,) in k.parallel(TASKS):
                half = k.let(x[0, ir.lane(lanes)])
                totals = [k.register(x[n, ir.lane(lanes)]) for n in range(CHAINS)]
                for _ in k.range(STEPS // 4):
                    for total in totals * 4:
                        k.set(total, ir.fma(total, half, half))
                k.store(out, (task, ir.lane(lanes)), sum(totals))

        return cc.Procedure((TASKS, lanes), "float32", build, lambda _: np.full((TASKS, lanes), CHAINS))

    graph = cc.Graph()
    graph.output("y", spin(graph.input("x", (CHAINS, lanes))))
    return checked(graph, target, np.full((CHAINS, lanes), 0.5, "f")), 2 * TASKS * STEPS * CHAINS * lanes


def product(target, shape, weights_shape, **attrs):
    rng, graph = np.random.default_rng(0), cc.Graph()
    x, weights = graph.input("x", shape), rng.standard_normal(weights_shape, "f")
    graph.output("y", y := ops.conv(x, weights, **attrs) if attrs else x @ weights)
    return checked(graph, target, rng.standard_normal(shape, "f")), 2 * y.size * weights.size // y.shape[-1]


def checked(graph, target, x):
    run = partial(cc.compile(graph, target).run, {"x": x})
    assert relative_error(run(), graph.evaluate({"x": x})) < 1e-5
    return run


def peaks():
    print("| Target | Peak, GFLOP/s | matmul 1024³ | matmul 197×768×3072 | conv 3×3/2, 56×56×128 |")  # noqa: RUF001
    print("|---|---|---|---|---|")
    for name in ("llvm", "llvm -mcpu=haswell"):
        target = cc.Target.parse(name)
        cases = [
            spinner(target),
            product(target, (1024, 1024), (1024, 1024)),
            product(target, (197, 768), (768, 3072)),
            product(target, (1, 56, 56, 128), (3, 3, 128, 128), window=ops.Window.square(3, 2, 1)),
        ]
        times = race({n: run for n, (run, _) in enumerate(cases)}, seconds=0.2)
        peak, *rates = (flops / times[n] for n, (_, flops) in enumerate(cases))
        print(f"| `{name}` | {peak / 1e9:.0f} | {' | '.join(f'{x / peak:.0%}' for x in rates)} |")


def runs_a_second(name, together):
    model = MODELS[name]
    inputs = model.inputs()
    module = cc.compile(model.path, "llvm", shapes={key: x.shape for key, x in inputs.items()})
    module.run(inputs)
    together.wait()
    start, runs = time.perf_counter(), 0
    while (taken := time.perf_counter() - start) < 2:
        module.run(inputs)
        runs += 1
    return runs / taken


def sharing():
    print("\n| Model | Runs a second, alone | Each of two processes | Both, over alone |\n|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(2) as pool:
        for name in ("resnet50", "mobilenetv2"):
            (alone,), pair = (
                pool.starmap(runs_a_second, [(name, manager.Barrier(n))] * n, 1) for n in (1, 2)
            )
            print(f"| {name} | {alone:.0f} | {pair[0]:.0f}, {pair[1]:.0f} | {sum(pair) / alone:.2f} |")


if __name__ == "__main__":
    peaks()
    sharing()
