"""What a quantised ResNet-18 moves and multiplies on VTA. These are counts, so they are repeatable."""

import argparse
import math
import tempfile
from collections import Counter
from pathlib import Path

import onnx
from onnxruntime import quantization

import core_compiler as cc
from core_sdk import npu, samples
from core_sdk.checking.verify import verify


def write_model(path):
    class Calibration(quantization.CalibrationDataReader):
        spec = cc.TensorSpec("x", (1, 3, 224, 224), cc.DType.FLOAT32)
        batches = map(samples.seeded_inputs, [[spec]] * 2, (1, 2))

        def get_next(self):
            return next(self.batches, None)

    onnx.save(samples.resnet18(), path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, Calibration(), per_channel=True)


def count(placement):
    """Bytes through DMA, by where they go, and the multiply-accumulates that the matrix unit is issued."""
    counts, machine = Counter(), placement.target.machine
    kernels = (k for _, x in placement.scheduled if x.workload.target is placement.target for k in x.kernels)
    for name, (to, *others), _ in (x for kernel in kernels for x in npu.commands(kernel, machine)):
        if name in ("copy", "store"):
            counts[to.memory if name == "copy" else "results"] += math.prod(to.shape)
        elif name == "multiply":
            left, right = (x.shape for x in others)
            counts["issued"] += math.prod(map(max, left[:-2], right[:-2])) * left[-2] * math.prod(right[-2:])
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", help="a library with VTA's driver.h; by default, our simulator")
    target = cc.Target.parse({"kind": "vta", "driver": parser.parse_args().driver})
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "resnet18.onnx"))
        verdict = verify(path, target)
        assert verdict.ok, verdict.cause
        history, counts = cc.compile(path, target).program.report.history, count(cc.lower(path, target))
    useful, regions = sum(x.products for x in history.sites if not x.reason), history.regions
    rows = {
        f"Error against ONNX Runtime, on {verdict.device}": f"{max(verdict.errors.values()):.1e}",
        "Multiply-accumulates on VTA": f"{history.share:.1%} of {useful / history.share:,.0f}",
        "Of those that the matrix unit is issued, useful": f"{useful / counts['issued']:.1%}",
        "Regions on VTA": sum(bool(x.bytes_out) for x in regions),
        "Weights, copied once": f"{sum(x.weight_bytes for x in regions if x.bytes_out):,} bytes",
        "Copied from the host in each run": f"{sum(x.bytes_in for x in regions):,} bytes",
        "Copied back": f"{sum(x.bytes_out for x in regions):,} bytes",
        **{f"DMA of {name}": f"{counts[name]:,} bytes" for name in ("inputs", "weights", "results")},
    }
    print("| ResNet-18, 224×224 | |\n|---|---:|")  # noqa: RUF001
    for label, figure in rows.items():
        print(f"| {label} | {figure} |")


if __name__ == "__main__":
    main()
