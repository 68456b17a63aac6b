"""Untuned llvm code against LiteRT with XNNPACK, on the same .tflite files and threads.

    python benchmarks/litert.py [FILE ...] [--threads N]

With no files, it times a network of MobileNetV2's blocks at 224 x 224, in float32 and in int8.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from common import race, relative_error

import core_compiler as cc
from core_sdk import samples


def compare(name, content, threads):
    peer = Interpreter(model_content=content, num_threads=threads)
    peer.allocate_tensors()
    inputs, outputs = peer.get_input_details(), peer.get_output_details()
    names = [x.name for x in cc.compile(content).inputs]
    shapes = {name: x["shape"].tolist() for name, x in zip(names, inputs, strict=True)}
    module = cc.compile(content, f"llvm -num-cores={threads}", shapes=shapes)
    feed = samples.seeded_inputs(module.inputs)

    def litert():
        for x, array in zip(inputs, feed.values(), strict=True):
            peer.set_tensor(x["index"], array)
        peer.invoke()
        return [peer.get_tensor(x["index"]) for x in outputs]

    for result, expected in zip(module.run(feed), litert(), strict=True):
        steps = np.abs(result.astype(float) - expected).max()
        if not (relative_error(result, expected) < 1e-4 if result.dtype.kind == "f" else steps <= 3):
            sys.exit(f"{name} is wrong: it is off by up to {steps:.3g}")
    times = race({"ours": lambda: module.run(feed), "litert": litert})
    ours, theirs = (times[x] * 1e3 for x in times)
    print(f"| {name} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f}x |", flush=True)


def standard():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from frontend.litert import mobilenet

    widths = (16, 24, 24, 32, 32, 32, 64, 64, 64, 64, 64, 64, 160, 160, 160)
    return {f"mobilenet-{dtype}": mobilenet(dtype, 224, widths, 1000)[0] for dtype in ("float32", "int8")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print("| Model | Ours, ms | LiteRT | Ratio |\n|---|---|---|---|")
    for name, content in ({x.stem: x.read_bytes() for x in args.files} or standard()).items():
        compare(name, content, args.threads)
