"""Untuned opencl code against a peer, in float32 at batch 1.

    python benchmarks/opencl.py llvm [MODEL ...]        # a CPU device, against our llvm plugin
    python benchmarks/opencl.py tinygrad [MODEL ...]    # against tinygrad's OpenCL back end

Against llvm, both sides take and give NumPy arrays. Against tinygrad, the networks are those of
benchmarks/gpu.py, so torchvision is needed; tinygrad has its default settings, its JIT, and its
inputs already on the device, and it only waits for its result, while ours copies both ways.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from common import race, relative_error
from models import MODELS

import core_compiler as cc


def compiled(path, target, inputs):
    module = cc.compile(path, target, shapes={name: x.shape for name, x in inputs.items()})
    return lambda: module.run(inputs)[0]


def llvm(name, inputs, _folder):
    """The model's file, the peer's run, and its result."""
    run = compiled(MODELS[name].path, "llvm", inputs)
    return MODELS[name].path, run, run()


def tinygrad(name, inputs, folder):
    os.environ["DEV"] = "CL"
    import gpu
    import torch
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    with torch.no_grad():
        gpu.export(gpu.build(name), inputs, path := Path(folder, f"{name}.onnx"))
    runner = OnnxRunner(path)
    resident = {key: Tensor(x).realize() for key, x in inputs.items()}
    model = TinyJit(lambda **tensors: next(iter(runner(tensors).values())).realize())

    def run():
        result = model(**resident)
        Device["CL"].synchronize()
        return result

    run(), run()
    return path, run, run().numpy()


PEERS = {
    "llvm": (llvm, ["resnet18", "resnet50", "mobilenetv2", "minilm", "vit", "ssd300"]),
    "tinygrad": (tinygrad, ["resnet50", "mobilenetv2"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("models", nargs="*")
    parser.add_argument("-t", "--target", default="opencl")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    prepare, standard = PEERS[args.peer]
    print(f"{cc.Target.parse(args.target).machine.name}; median milliseconds\n")
    print(f"| model | opencl | {args.peer} | {args.peer} / opencl | error |\n|---|---|---|---|---|")
    for name in args.models or standard:
        inputs = MODELS[name].inputs(1)
        with tempfile.TemporaryDirectory() as folder:
            path, peer, expected = prepare(name, inputs, folder)
            ours = compiled(path, args.target, inputs)
        if not (error := relative_error(ours(), expected)) < 1e-4:
            sys.exit(f"{name} is wrong: its relative error is {error:.1e}")
        a, b = race({"ours": ours, "peer": peer}, args.rounds).values()
        print(f"| {name} | {a * 1e3:.4g} | {b * 1e3:.4g} | {b / a:.2f} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
