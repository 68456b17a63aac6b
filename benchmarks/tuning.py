"""What tuning gains: each model untuned and tuned, side by side.

    python benchmarks/tuning.py -t cuda --seconds 270 --records FOLDER resnext:16:fp16 convnext:1:fp32

A case is a network, a batch and a precision. The gain is measured afresh, apart from the tuner's own
race, and once the two modules' results agree. It needs torch, torchvision and transformers.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from common import relative_error
from networks import build, export, inputs_for

import core_compiler as cc
from core_sdk.tuning import tune


def write(name, batch, path):
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        export(build(name), inputs_for(name, batch), path)


def measure(options, name, batch, precision, path):
    narrow = None if precision == "fp32" else precision
    records = options.records / f"{options.target.split()[0]}-{name}-{batch}-{precision}.jsonl"
    start = time.perf_counter()
    result = tune(path, options.target, records, seconds=options.seconds, precision=narrow)
    seconds = time.perf_counter() - start

    inputs = inputs_for(name, batch)
    modules = [cc.compile(path, options.target, precision=narrow, records=x) for x in (None, records)]
    assert relative_error(*(module.run(inputs)[0] for module in modules)) < (2e-2 if narrow else 1e-4)
    rounds = [[x.executable.time(x.arguments(inputs), 10)[-5:] for x in modules] for _ in range(20)]
    untuned, tuned = (float(np.median(times)) * 1e3 for times in zip(*rounds, strict=True))
    print(
        f"{name:12} {batch:5} {precision:9} {seconds:7.0f} {result.trials:6} {result.failures:6} "
        f"{untuned:10.3f} {tuned:8.3f} {untuned / tuned:5.2f} {result.estimated_gain:9.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="+", metavar="NETWORK:BATCH:PRECISION")
    parser.add_argument("-t", "--target", default="cuda")
    parser.add_argument("--seconds", type=float, default=270, help="for each search; the finals follow")
    parser.add_argument("--records", type=Path, required=True, help="a folder for the records")
    options = parser.parse_args()
    options.records.mkdir(exist_ok=True)
    cases = [
        (name, int(batch), precision) for name, batch, precision in (x.split(":") for x in options.cases)
    ]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.onnx") for number in range(len(cases))]
        with multiprocessing.get_context("fork").Pool(len(cases)) as pool:
            pool.starmap(write, [(*case[:2], path) for case, path in zip(cases, paths, strict=True)])
        print("model        batch precision seconds trials failed untuned ms tuned ms  gain estimated")
        for case, path in zip(cases, paths, strict=True):
            measure(options, *case, path)


if __name__ == "__main__":
    main()
