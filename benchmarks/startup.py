"""A new process's time to its first result: ours from a saved module, ONNX Runtime's from the model.

    python benchmarks/startup.py [MODEL ...] [--rounds N]

The time runs from before the first import, NumPy's included. Both files are in the page cache.
"Private" is the memory that a second such process cannot share. Last comes a later run of the loaded
module, whose weights are mapped, against one of the module that was saved.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import race, relative_error
from models import MODELS

import core_compiler as cc

CHILD = """
import sys, time
start = time.perf_counter()
import numpy as np
inputs = dict(np.load("inputs.npz"))
{}
seconds = time.perf_counter() - start
private = next(line for line in open("/proc/self/status") if line.startswith("RssAnon"))
np.save("result.npy", results[0])
print([seconds, int(private.split()[1]) * 1024])
"""
CONTENDERS = {
    "ours": 'import core_compiler as cc; results = cc.load("model.ccm").run(inputs)',
    "theirs": """
import onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
results = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"]).run(None, inputs)
""",
}


def measure(model, folder, rounds):
    inputs = model.inputs()
    np.savez(folder / "inputs.npz", **inputs)
    module = cc.compile(model.path, "llvm", shapes={k: x.shape for k, x in inputs.items()})
    module.save(folder / "model.ccm")
    figures, results = {name: [] for name in CONTENDERS}, {}
    for _ in range(1 + rounds):
        for name, code in CONTENDERS.items():
            command = [sys.executable, "-c", CHILD.format(code), model.path, str(cc.usable_cores())]
            figures[name].append(json.loads(subprocess.check_output(command, cwd=folder)))
            results[name] = np.load(folder / "result.npy")
        assert relative_error(results["ours"], results["theirs"]) < 1e-4
    loaded = cc.load(folder / "model.ccm")
    later = race({"mapped": lambda: loaded.run(inputs), "compiled": lambda: module.run(inputs)})
    return *(map(statistics.median, zip(*x[1:], strict=True)) for x in figures.values()), later


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50"])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print("| Model | Ours, s | ONNX Runtime, s | Ratio | Private MB, ours | Theirs | Later, mapped / not |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for model in map(MODELS.get, args.models):
        with tempfile.TemporaryDirectory() as folder:
            (ours, our_bytes), (theirs, their_bytes), later = measure(model, Path(folder), args.rounds)
        memory = (
            f"{our_bytes / 1e6:.0f} | {their_bytes / 1e6:.0f} | {later['mapped'] / later['compiled']:.2f}"
        )
        print(f"| {model.name} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}x | {memory} |")


if __name__ == "__main__":
    main()
