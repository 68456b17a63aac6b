"""The instructions that MobileNetV2 runs on RISC-V, with vectors and without, as qemu counts them.

python benchmarks/riscv.py
"""

import sys
from pathlib import Path

import numpy as np
from common import relative_error

from core_sdk import samples
from core_sdk.checking import verify

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from instructions import instructions

if __name__ == "__main__":
    model, x = samples.mobilenet_v2(), np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    (expected,), counts = verify.expected_outputs(model, {"x": x}, "onnxruntime"), []
    print("| Options | Instructions | Fewer |\n|---|---:|---|")
    for options in ("-mattr=-v", "-mattr=+v", "-mattr=+v,+zvl256b"):
        count, y = instructions(model, options, x)
        assert relative_error(y, expected.ravel()) < 1e-4
        counts.append(count)
        print(f"| `{options}` | {count:,} | {counts[0] / count:.1f}x |", flush=True)
