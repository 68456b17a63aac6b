"""What a back-end author waits for, and what the tutorial gains.

    python benchmarks/sdk.py [--quick]

Plugins are installed into a temporary folder, so the environment is left as it is.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from core_sdk import samples

ROOT = Path(__file__).parents[1]
SHAPES = {
    "mytarget": [],
    "myextension": ["--extends", "llvm"],
    "mylibrary": ["--library"],
    "mynpu": ["--accelerator"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only checks that this script runs")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = os.environ | {"PYTHONPATH": str(folder / "site"), "CORE_CACHE_DIR": name}
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": name}  # as pip leaves it

        def run(*command):
            done = subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE)
            return done.stdout

        def sdk(*args):
            return run(Path(sys.executable).with_name("sdk"), *args)

        def seconds(function, *args):
            start = time.perf_counter()
            function(*args)
            return time.perf_counter() - start

        sdk("targets")
        listing = statistics.median(seconds(sdk, "targets") for _ in range(1 if quick else 11))
        waits = {}
        pip = (ROOT / ".tools/bin/python", "-m", "pip", "install", "-q", "--no-deps", "-t", "site")
        for target, flags in SHAPES.items():
            waits[" ".join(["sdk new-target NAME", *flags])] = (
                seconds(sdk, "new-target", target, *flags),
                seconds(run, *pip, f"./core-plugin-{target}"),
                seconds(sdk, "test", target, *["--case", "matmul.one"] * quick),
            )
        times = tutorial(folder, sdk, ["--repeats", "1"] * quick)

    print("| Schedule | One layer | Gain |\n|---|---|---|")
    for label, taken in times.items():
        print(f"| {label} | {taken * 1e3:.2f} ms | {times['As generated'] / taken:.1f}x |")
    print("\n| Project | Generate | Install | `sdk test` | In all |\n|---|---|---|---|---|")
    for command, steps in waits.items():
        print(f"| `{command}` | {' | '.join(f'{x:.1f} s' for x in (*steps, sum(steps)))} |")
    print(f"\n`sdk targets`: {listing:.2f} s")


def tutorial(folder, sdk, options):
    """The median time of the tutorial's model under each of its schedules, once it is verified."""
    onnx.save(samples.encoder(layers=1), folder / "layer.onnx")
    schedule = folder / "site/core_plugin_mytarget/matmul.py"
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    sources = [schedule.read_text(), *blocks]

    def median(target):
        sdk("verify", "layer.onnx", "-t", target)
        return json.loads(sdk("bench", "layer.onnx", "-t", target, "--json", *options))["median"]

    times = {}
    for label, source in zip(("As generated", "Vectorised", "Tiled and packed"), sources, strict=True):
        schedule.write_text(source)
        times[label] = median("mytarget")
    return times | {"The `llvm` target": median("llvm")}


if __name__ == "__main__":
    main()
