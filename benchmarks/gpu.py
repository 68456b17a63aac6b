"""A GPU target against PyTorch, on one NVIDIA GPU, in one run.

    python benchmarks/gpu.py [-t cuda] [--models resnet50 ...] [--batches 1 32] [--precisions fp32 fp16]
    python benchmarks/gpu.py --large [product ...] [--peers eager graph reduce-overhead max-autotune]

Both sides get the same network, with random weights, and inputs and outputs of the same types: PyTorch
as a module whose batch norms are folded, and the target as its ONNX export with `precision=`. PyTorch is
timed eagerly, as a replayed CUDA graph and under `torch.compile` with freezing; cuDNN is autotuned, TF32 is
off, and half images are channels-last. Each figure is the median wall time from the call until the
result is ready. Contenders are prepared in parallel, in processes of their own, and timed one at a
time. It needs torch, torchvision and transformers.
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
from functools import partial
from pathlib import Path

import numpy as np
import torch
from large import LARGE
from networks import FITTED, NETWORKS, Narrowed, build, export, inputs_for

import core_compiler as cc

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
UNCOMPILED, MODES = ("eager", "graph"), ("reduce-overhead", "max-autotune")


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
    result = (
        torch.from_numpy(result.astype(float))
        if isinstance(result, np.ndarray)
        else torch.from_dlpack(result)
    )
    return float((result.to(reference) - reference).norm() / reference.norm())


def converted(inputs, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def finished(run):
    result = run()
    torch.cuda.synchronize()
    return result


def peers(names, network, inputs):
    """PyTorch's ways to run, each as a function that gives the finished result."""
    arguments = list(inputs.values())
    is_image = arguments[0].ndim == 4 and any(isinstance(x, torch.nn.Conv2d) for x in network.modules())
    if is_image and arguments[0].dtype is not torch.float32:
        network = network.to(memory_format=torch.channels_last)
        arguments = [arguments[0].contiguous(memory_format=torch.channels_last)]
    runs = {mode: partial(torch.compile(network, mode=mode), *arguments) for mode in names if mode in MODES}
    if "eager" in names:
        runs["eager"] = partial(network, *arguments)
    if "graph" in names:
        for _ in range(3):
            network(*arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = network(*arguments)
        runs["graph"] = lambda held=(network, arguments): graph.replay() or result
    return {name: partial(finished, run) for name, run in runs.items()}


def ours(target, network, inputs, precision):
    """With arrays on the host, and on the GPU if the target can; and what times it by the GPU's clock."""
    with tempfile.TemporaryDirectory() as folder:
        export(Narrowed(network, DTYPES[precision]).eval(), inputs, path := Path(folder, "model.onnx"))
        module = cc.compile(path, target, precision=None if precision == "fp32" else precision)
    arrays = {
        spec.name: inputs[spec.name].cpu().view(torch.uint8).numpy().view(spec.dtype.numpy)
        for spec in module.inputs
    }
    runs = {"numpy": lambda: module.run(arrays)[0]}
    if all(module.executable.adopt(spec, inputs[spec.name]) for spec in module.inputs):
        runs["resident"] = lambda: module.run(inputs)[0]
    return runs, module, module.arguments(arrays)


def prepare(options, case, side):
    """A side's contenders, their errors, and for ours a function that gives further figures."""
    name, batch, precision = case
    network, dtype = build(name, NETWORKS | LARGE).cuda(), DTYPES[precision]
    arrays = inputs_for(name, batch, NETWORKS | LARGE)
    inputs = converted({key: torch.from_numpy(x).cuda() for key, x in arrays.items()}, dtype)
    reference = copy.deepcopy(network).double()(*converted(inputs, torch.float64).values())
    torch.cuda.empty_cache()
    torch.backends.cudnn.benchmark = True
    runs, *built = (
        [peers(side, network.to(dtype), inputs)] if side else ours(options.target, network, inputs, precision)
    )
    errors = {key: max(error(run(), reference) for _ in range(3)) for key, run in runs.items()}
    if not side and not all(x <= TOLERANCES[precision] for x in errors.values()):
        raise AssertionError(f"the result is wrong: {errors}")
    return runs, errors, built


def measure(options, case, side, ready, turn, results):
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    row = {"ms": {}, "errors": {}}
    try:
        try:
            runs, row["errors"], built = prepare(options, case, side)
        finally:
            ready.wait()
        with turn:
            rounds = [{key: milliseconds(run) for key, run in runs.items()} for _ in range(2)]
            row["ms"] = {key: min(times[key] for times in rounds) for key in runs}
            if built:
                module, arguments = built
                row["ms"]["device"] = statistics.median(module.executable.time(arguments, 10)) * 1e3
    except Exception:
        print(case, side, "failed:", traceback.format_exc(), flush=True)
    results.put((case, row))
    ready.wait()


def report(case, row, columns):
    ms = row["ms"]
    best = min((ms[key] for key in (*UNCOMPILED, *MODES) if key in ms), default=np.nan)
    ratio = best / ms.get("resident", ms.get("device", np.nan))
    times = " ".join(f"{ms.get(key, np.nan):{max(len(key), 8)}.3f}" for key in columns)
    return (
        f"{case[0]:12} {case[1]:5} {case[2]:9} {times} {ratio:6.2f} {row['errors'].get('numpy', np.nan):8.1e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-t", "--target", default="cuda")
    parser.add_argument("--models", nargs="*", choices=NETWORKS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp16"], choices=DTYPES)
    parser.add_argument("--large", nargs="*", choices=LARGE, help="these, or all, at their own sizes")
    parser.add_argument("--peers", nargs="*", default=[*UNCOMPILED, MODES[0]], choices=UNCOMPILED + MODES)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cases prepared at once")
    parser.add_argument("--json", type=Path, help="a file to append the rows to")
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"

    models = options.models or (FITTED if options.large is None else [])
    cases = list(itertools.product(models, options.batches, options.precisions))
    cases += [] if options.large is None else [(name, *LARGE[name][2:]) for name in options.large or LARGE]
    sides = [
        [],
        *filter(None, [[x for x in options.peers if x != MODES[1]], MODES[1:] * (MODES[1] in options.peers)]),
    ]
    columns = [*options.peers, "resident", "numpy", "device"]
    print("Milliseconds. resident: inputs and outputs on the GPU; numpy: on the host; device: by the")
    print("GPU's own clock. The ratio is the fastest PyTorch over resident, or else over device.")
    print(f"model        batch precision {' '.join(f'{key:>8}' for key in columns)}  ratio    error")
    context = multiprocessing.get_context("fork")
    for start in range(0, len(cases), options.jobs):
        rows = {case: {"ms": {}, "errors": {}} for case in cases[start : start + options.jobs]}
        jobs = list(itertools.product(rows, sides))
        shared = context.Barrier(len(jobs)), context.Lock(), context.Queue()
        workers = [context.Process(target=measure, args=(options, *job, *shared)) for job in jobs]
        for worker in workers:
            worker.start()
        for case, row in (shared[2].get() for _ in jobs):
            rows[case] = {key: rows[case][key] | row[key] for key in row}
        for worker in workers:
            worker.join()
        for case, row in rows.items():
            print(report(case, row, columns), flush=True)
            if options.json:
                with options.json.open("a") as file:
                    print(json.dumps({"case": case, **row}), file=file)


if __name__ == "__main__":
    main()
