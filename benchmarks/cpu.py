"""Untuned llvm code against ONNX Runtime and OpenVINO, at equal threads and precision.

    python benchmarks/cpu.py [MODEL[:bf16] ...] [--threads N] [--batch N]

Each contender is called from Python with NumPy arrays in and out. A result is checked before it is
timed. ONNX Runtime has no bf16 mode on x86, so there OpenVINO is the only peer.
"""

import argparse
import sys
from importlib.util import find_spec

import onnxruntime
from common import race, relative_error
from models import MODELS, UNSEEN

import core_compiler as cc

STANDARD = [
    *("ssd300", "resnet18", "mobilenetv2", "resnet50", "minilm", "vit"),
    *("minilm-int8", "resnet50-int8", "resnet50:bf16", "minilm:bf16", "vit:bf16", "tiny"),
]


def onnx_runtime(path, inputs, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


def open_vino(path, inputs, threads, precision):
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports to its makers
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision or "f32",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def compare(spec, args):
    name, _, precision = spec.partition(":")
    model, threads = MODELS[name], args.threads
    inputs = model.inputs(args.batch or model.batch)
    shapes = {name: array.shape for name, array in inputs.items()}
    target = f"{args.target} -num-cores={threads}"
    module = cc.compile(model.path, target, shapes=shapes, precision=precision or None, records=args.records)
    contenders = {"ours": lambda: module.run(inputs)[0], "ort": onnx_runtime(model.path, inputs, threads)}
    error = relative_error(contenders["ours"](), contenders["ort"]())
    if not error < (5e-2 if precision or "int8" in name else 1e-4):
        sys.exit(f"{spec} is wrong: its relative error is {error:.1e}")
    if precision:
        del contenders["ort"]
    if find_spec("openvino"):
        contenders["openvino"] = open_vino(model.path, inputs, threads, precision)
    times = race(contenders, args.rounds)
    cells = [f"{times[x] * 1e3:.4g}" if x in times else "" for x in ("ours", "ort", "openvino")]
    ratio = min(time for peer, time in times.items() if peer != "ours") / times["ours"]
    print(f"| {spec} | {' | '.join(cells)} | {ratio:.2f}x | {error:.0e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=STANDARD)
    parser.add_argument("--unseen", action="store_true", help="the models that no heuristic was fitted to")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--records")
    args = parser.parse_args()
    print("| Model | Ours, ms | ONNX Runtime | OpenVINO | Ratio | Error |\n|---|---|---|---|---|---|")
    for spec in [model.name for model in UNSEEN] if args.unseen else args.models:
        compare(spec, args)


if __name__ == "__main__":
    main()
