"""One module for every size on llvm: against a module for each shape, and against the peers on a stream.

    python benchmarks/sizes.py [--threads N]

The text model is MiniLM, and the image model a ResNet-18 with a free batch, height and width. Streams are
seeded, and every contender runs the whole of one in each call. Results are checked before they are timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from common import race, relative_error
from models import MODELS

import core_compiler as cc
from core_sdk import samples

RNG = np.random.default_rng(0)


def text(batch, length):
    ids = RNG.integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def image(height, width):
    return {"x": RNG.standard_normal((1, 3, height, width), np.float32)}


def requests():
    return [text(1, int(n)) for n in np.clip(RNG.lognormal(3.4, 0.8, 80), 4, 256)]


def freed_resnet(folder):
    model = samples.resnet18()
    for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    onnx.save(model, path := Path(folder, "resnet18.onnx"))
    return path


def peers(path, threads):
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports to its makers
    import openvino

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return {
        "ort": lambda feed: session.run(None, feed)[0],
        "openvino": lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0],
    }


def against_static(name, path, target, feeds):
    free = cc.compile(path, target)
    for feed in feeds:
        shapes = {key: array.shape for key, array in feed.items()}
        fixed = cc.compile(path, target, shapes=shapes)
        assert relative_error(free.run(feed)[0], fixed.run(feed)[0]) < 1e-4
        times = race({"free": lambda: free.run(feed), "fixed": lambda: fixed.run(feed)}, 3, 0.25)
        cells = (
            f"{times['free'] * 1e3:.3g} | {times['fixed'] * 1e3:.3g} | {times['free'] / times['fixed']:.2f}"
        )
        print(f"| {name}, {' x '.join(map(str, next(iter(shapes.values()))))} | {cells} |", flush=True)


def against_peers(name, path, target, feeds, threads):
    module = cc.compile(path, target)
    runners = {"ours": lambda feed: module.run(feed)[0], **peers(path, threads)}
    assert max(relative_error(runners["ours"](feed), runners["ort"](feed)) for feed in feeds) < 1e-4
    times = race({key: lambda run=run: list(map(run, feeds)) for key, run in runners.items()}, 3)
    cells = " | ".join(f"{x * 1e3:.4g}" for x in times.values())
    print(f"| {name} | {cells} | {min(times['ort'], times['openvino']) / times['ours']:.2f}x |", flush=True)


def compiling(target):
    """The first pass over the stream, less a second one, in a process that has imported only NumPy."""
    feeds, start = requests(), time.perf_counter()
    module, ends = cc.compile(MODELS["minilm"].path, target), []
    for _ in range(2):
        list(map(module.run, feeds))
        ends.append(time.perf_counter())
    print(f"{2 * ends[0] - start - ends[1]:.2f} s, {len(module.modules)} program(s)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=["static", "peers", "compiling", "child"])
    args = parser.parse_args()
    target, minilm = f"llvm -num-cores={args.threads}", MODELS["minilm"].path
    if args.only == "child":
        return compiling(target)
    with tempfile.TemporaryDirectory() as folder:
        resnet = freed_resnet(folder)
        if args.only in (None, "static"):
            print("| Shape | Free, ms | Fixed, ms | Ratio |\n|---|---:|---:|---:|")
            shapes = [(1, 8), (1, 21), (1, 70), (1, 128), (1, 512), (8, 50)]
            against_static("MiniLM", minilm, target, [text(*shape) for shape in shapes])
            against_static("ResNet-18", resnet, target, [image(224, 224), image(480, 350)])
        if args.only in (None, "peers"):
            print("\n| Stream | Ours, ms | ONNX Runtime | OpenVINO | Ratio |\n|---|---:|---:|---:|---:|")
            against_peers("MiniLM, 80 requests", minilm, target, requests(), args.threads)
            images = [image(*RNG.integers(128, 513, 2)) for _ in range(16)]
            against_peers("ResNet-18, 16 images", resnet, target, images, args.threads)
        for label in ("cold", "from the cache") * (args.only in (None, "compiling")):
            print(f"All compiling for MiniLM's stream, {label}: ", end="", flush=True)
            command = [sys.executable, __file__, "--only", "child", "--threads", str(args.threads)]
            subprocess.run(command, env=os.environ | {"CORE_CACHE_DIR": folder}, check=True)
    return None


if __name__ == "__main__":
    main()
