"""A GPU target against PyTorch, on one NVIDIA GPU, in one run.

    python benchmarks/gpu.py [-t cuda] [--models resnet50 ...] [--batches 1 32] [--precisions fp32 fp16]

Both sides get the same network, with random weights: PyTorch as a module whose batch norms are
folded, and the target as its ONNX export. PyTorch is timed as a replayed CUDA graph and under
`torch.compile(mode="reduce-overhead")`, with cuDNN autotuned, TF32 off, and fp16 channels-last.
Each figure is the median wall time from the call until the result is ready. Cases are prepared in
parallel, in processes of their own, and timed one at a time. It needs torch, torchvision and
transformers.
"""

import argparse
import copy
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
from networks import FITTED, NETWORKS, build, export, inputs_for

import core_compiler as cc

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def milliseconds(run, seconds=0.2):
    for _ in range(10):
        run()
    times, stop = [], time.perf_counter() + seconds
    while len(times) < 20 or time.perf_counter() < stop:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def error(result, reference):
    result = result.cpu().numpy() if isinstance(result, torch.Tensor) else np.asarray(result)
    return float(np.linalg.norm(result - reference) / np.linalg.norm(reference))


def peers(network, arguments, precision, compiled):
    """PyTorch's ways to run, each as a function that gives the finished result."""
    network = network.to(DTYPES[precision])
    arguments = [x.to(DTYPES[precision]) if x.is_floating_point() else x for x in arguments]
    if precision != "fp32" and arguments[0].ndim == 4:
        network = network.to(memory_format=torch.channels_last)
        arguments = [arguments[0].contiguous(memory_format=torch.channels_last)]
    for _ in range(3):
        network(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = network(*arguments)
    optimised = torch.compile(network, mode="reduce-overhead")

    def replay():
        graph.replay()
        torch.cuda.synchronize()
        return result

    def call():
        output = optimised(*arguments)
        torch.cuda.synchronize()
        return output

    return {"torch graph": replay} | ({"torch.compile": call} if compiled else {})


def prepare(options, name, batch, precision, folder):
    """Each contender as a function, once its result has been checked."""
    network, inputs = build(name), inputs_for(name, batch)
    export(network, inputs, path := Path(folder, "model.onnx"))
    narrow = None if precision == "fp32" else precision
    module = cc.compile(path, options.target, precision=narrow)
    resident = {key: torch.from_numpy(x).cuda() for key, x in inputs.items()}
    wide = [x.double() if x.is_floating_point() else x for x in resident.values()]
    reference = copy.deepcopy(network).cuda().double()(*wide).cpu().numpy()

    runs = {"numpy": lambda: module.run(inputs)[0]}
    if all(module.executable.adopt(spec, resident[spec.name]) for spec in module.inputs):
        runs["resident"] = lambda: module.run(resident)[0]
    torch.backends.cudnn.benchmark = True
    runs |= peers(network.cuda(), list(resident.values()), precision, options.compile)
    errors = {key: max(error(run(), reference) for _ in range(3)) for key, run in runs.items()}
    if not errors["numpy"] <= TOLERANCES[precision] >= errors.get("resident", 0):
        raise AssertionError(f"the result is wrong: {errors}")
    return runs, errors, lambda: module.executable.time(module.arguments(inputs), 30)


def measure(options, case, ready, turn, results):
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    row = dict(zip(("model", "batch", "precision"), case, strict=True))
    try:
        with tempfile.TemporaryDirectory() as folder:
            try:
                runs, row["errors"], on_device = prepare(options, *case, folder)
            finally:
                ready.wait()
        with turn:
            rounds = [{key: milliseconds(run) for key, run in runs.items()} for _ in range(2)]
            row["ms"] = {key: min(times[key] for times in rounds) for key in runs}
            row["ms"]["device"] = statistics.median(on_device()) * 1e3
    except Exception:
        row["failure"] = traceback.format_exc()
    results.put(row)
    ready.wait()


def report(row):
    case = f"{row['model']:12} {row['batch']:5} {row['precision']:9}"
    if "failure" in row:
        return f"{case} failed: {row['failure']}"
    ms = row["ms"]
    best = min(time for key, time in ms.items() if key.startswith("torch"))
    ours = "resident" if "resident" in ms else "device"
    times = " ".join(f"{ms.get(key, np.nan):13.3f}" for key in COLUMNS)
    return f"{case} {times} {best / ms[ours]:6.2f} {row['errors']['numpy']:8.1e}"


COLUMNS = ("torch graph", "torch.compile", "resident", "numpy", "device")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-t", "--target", default="cuda")
    parser.add_argument("--models", nargs="+", default=list(FITTED), choices=NETWORKS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp16"], choices=DTYPES)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cases prepared at once")
    parser.add_argument("--json", type=Path, help="a file to append the rows to")
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

    print("Milliseconds. resident: inputs and outputs on the GPU; numpy: on the host; device: by the")
    print("GPU's own clock. The ratio is the faster PyTorch over resident, or else over device.")
    print(f"model        batch precision {' '.join(f'{key:>13}' for key in COLUMNS)}  ratio    error")
    context = multiprocessing.get_context("fork")
    cases = list(itertools.product(options.models, options.batches, options.precisions))
    for start in range(0, len(cases), options.jobs):
        group = cases[start : start + options.jobs]
        shared = context.Barrier(len(group)), context.Lock(), context.Queue()
        workers = [context.Process(target=measure, args=(options, case, *shared)) for case in group]
        for worker in workers:
            worker.start()
        rows = [shared[2].get() for _ in group]
        for worker in workers:
            worker.join()
        for row in sorted(rows, key=lambda x: cases.index((x["model"], x["batch"], x["precision"]))):
            print(report(row), flush=True)
            if options.json:
                with options.json.open("a") as file:
                    print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
