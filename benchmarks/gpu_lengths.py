"""MiniLM with a free batch and length on one NVIDIA GPU: against static modules, and against PyTorch.

    python benchmarks/gpu_lengths.py [--precision fp16] [--limits 8 512]

One module serves every shape. The peer is the fastest of eager PyTorch and `torch.compile(dynamic=True)`
with freezing. Inputs and outputs are on the GPU, and times are as in gpu.py. The stream is 40 seeded
shapes, each met before.
"""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gpu import DTYPES, TOLERANCES, error, finished, milliseconds
from models import tokens
from networks import Narrowed, build

import core_compiler as cc

SHAPES = [(1, 8), (1, 32), (1, 100), (1, 512), (4, 50), (8, 8), (8, 128), (8, 512)]


def save(folder, name, precision, **sizes):
    cc.compile(folder / "model.onnx", "cuda", precision=precision, **sizes).save(folder / name)
    return folder / name


def request(batch, length):
    arrays = tokens(length)(batch, np.random.default_rng(0))
    return {name: torch.from_numpy(x).cuda() for name, x in arrays.items()}


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--precision", default="fp16", choices=DTYPES)
    parser.add_argument("--limits", nargs=2, type=int, default=[8, 512])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    dtype, network, example = (
        DTYPES[options.precision],
        build("minilm"),
        tokens(16)(2, np.random.default_rng(0)),
    )
    axes = {name: {0: "batch", 1: "length"} for name in example}
    arguments = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(
        Narrowed(network, dtype).eval(), arguments, folder / "model.onnx",
        input_names=list(example), dynamic_axes=axes, opset_version=17, dynamo=False,
    )  # fmt: skip
    saved = partial(save, folder, precision=None if options.precision == "fp32" else options.precision)
    with ProcessPoolExecutor(len(SHAPES) + 1, multiprocessing.get_context("fork")) as pool:
        whole = pool.submit(
            saved, "free.ccm", limits=dict(zip(("batch", "length"), options.limits, strict=True))
        )
        fixed = [pool.submit(saved, f"{b}x{n}.ccm", shapes={"batch": b, "length": n}) for b, n in SHAPES]
        exact, narrow = network.cuda(), build("minilm").cuda().to(dtype)
        peers = {"eager": narrow, "compiled": torch.compile(narrow, dynamic=True)}
        for shape in ((4, 50), (1, 32)):
            peers["compiled"](*request(*shape).values())
    free = cc.load(whole.result())

    def contenders(inputs):
        runs = {name: partial(finished, partial(peer, *inputs.values())) for name, peer in peers.items()}
        return runs | {"free": partial(free.run, inputs)}

    print("batch length    eager compiled     free   static free/static  ratio")
    for shape, path in zip(SHAPES, fixed, strict=True):
        inputs = request(*shape)
        runs = contenders(inputs) | {"static": partial(cc.load(path.result()).run, inputs)}
        assert error(runs["free"]()[0], exact(*inputs.values())) < TOLERANCES[options.precision]
        eager, compiled, ours, static = (milliseconds(run, 0.1) for run in runs.values())
        times = " ".join(f"{ms:8.3f}" for ms in (eager, compiled, ours, static))
        print(f"{shape[0]:5} {shape[1]:6} {times} {ours / static:11.2f} {min(eager, compiled) / ours:6.2f}")
    shapes = np.random.default_rng(0).integers((1, 8), np.add(options.limits, 1), (40, 2)).tolist()
    stream = [contenders(request(*shape)) for shape in shapes]
    for name in stream[0]:
        turns = iter(stream * 1000)
        for runs in stream * 3:
            runs[name]()
        ten = milliseconds(lambda: [next(turns)[name]() for _ in range(10)], 0.1)
        print(f"stream, {name}: {ten / 10:.3f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
