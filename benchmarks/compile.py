"""Compile time and peak memory, each in a new process: cold, and then from the cache.

    python benchmarks/compile.py [MODEL ...] [--target TARGET]

The time runs from before `import core_compiler` until the first result is back.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile

from models import MODELS

CHILD = """
import json, pickle, sys, time
path, target = sys.argv[1:]
inputs = pickle.load(sys.stdin.buffer)
start = time.perf_counter()
import core_compiler as cc
module = cc.compile(path, target, shapes={name: x.shape for name, x in inputs.items()})
module.run(inputs)
seconds = time.perf_counter() - start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([seconds, int(peak.split()[1]) * 1024]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenetv2", "minilm", "vit"])
    parser.add_argument("--target", default="llvm")
    args = parser.parse_args()
    print("| Model | Cold, s | Cached, s | Peak, MB | Peak / weights |\n|---|---|---|---|---|")
    for model in map(MODELS.get, args.models):
        with tempfile.TemporaryDirectory() as cache:
            (cold, peak), (warm, _) = (
                json.loads(
                    subprocess.check_output(
                        [sys.executable, "-c", CHILD, model.path, args.target],
                        input=pickle.dumps(model.inputs()),
                        env=os.environ | {"CORE_CACHE_DIR": cache},
                    )
                )
                for _ in range(2)
            )
        share = peak / model.path.stat().st_size
        print(f"| {model.name} | {cold:.2f} | {warm:.2f} | {peak / 1e6:.0f} | {share:.1f} |")


if __name__ == "__main__":
    main()
