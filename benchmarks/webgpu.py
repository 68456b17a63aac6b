"""Untuned webgpu code against our opencl target on the same GPU, in float32 at batch 1.

    python benchmarks/webgpu.py [-t TARGET ...] [--models MODEL ...]

The networks are those of benchmarks/gpu.py, so PyTorch is needed. Both sides take and give NumPy
arrays, and each result is checked against PyTorch's before it is timed.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import race, relative_error

import core_compiler as cc


def export(folder, name):
    import networks
    import torch

    with torch.no_grad():
        network, inputs = networks.build(name), networks.inputs_for(name, 1)
        networks.export(network, inputs, folder / f"{name}.onnx")
        return inputs, np.asarray(network(*map(torch.from_numpy, inputs.values())))


def compiled(folder, name, target):
    """The saved module. It has run, so the driver has its kernels cached."""
    module = cc.compile(folder / f"{name}.onnx", target)
    module.run({x.name: np.zeros(x.shape, x.dtype.numpy) for x in module.inputs})
    module.save(path := folder / f"{name} {target}.ccm")
    return path


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=["resnet50", "minilm"])
    parser.add_argument("-t", "--targets", nargs="+", default=["webgpu"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    targets = ["opencl", *args.targets]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        cases = dict(zip(args.models, pool.map(partial(export, folder), args.models), strict=True))
        saved = {(name, x): pool.submit(compiled, folder, name, x) for name in cases for x in targets}
    print(*(cc.Target.parse(x).machine.name for x in targets[:2]), "median milliseconds\n", sep="; ")
    print("| model | target | time | over opencl's | launches | error |\n|---|---|---|---|---|---|")
    for name, (inputs, expected) in cases.items():
        modules = {x: cc.load(saved[name, x].result()) for x in targets}
        errors = {x: relative_error(module.run(inputs)[0], expected) for x, module in modules.items()}
        if not all(error < 1e-4 for error in errors.values()):
            sys.exit(f"{name} is wrong: its relative errors are {errors}")
        times = race({x: partial(module.run, inputs) for x, module in modules.items()}, args.rounds, 0.2)
        for x, seconds in times.items():
            figures = f"{seconds * 1e3:.3g} | {seconds / times['opencl']:.2f}"
            print(f"| {name} | {x} | {figures} | {len(modules[x].program.plan.steps)} | {errors[x]:.0e} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
