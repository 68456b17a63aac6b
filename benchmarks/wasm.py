"""An export for WebAssembly against onnxruntime-web, in Node and on one thread.

    python benchmarks/wasm.py

It needs node and npm, with which it installs onnxruntime-web in the data folder.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import onnx

import core_compiler as cc
from core_sdk import samples, tools
from core_sdk.export import export

TARGET = "llvm -mtriple=wasm32-wasi"
MODELS = {"MobileNetV2": samples.mobilenet_v2, "ResNet-18": samples.resnet18, "Encoder": samples.encoder}


def main():
    packages = tools.data_dir() / "npm"
    if not (packages / "node_modules/onnxruntime-web").is_dir():
        install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", packages, "onnxruntime-web"]
        subprocess.run(install, check=True)
    print("| Model | Ours, ms | onnxruntime-web, ms | Ratio |\n|---|---|---|---|")
    for name, make in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model := make(), f"{folder}/net.onnx")
            export(model, TARGET, folder, name="net")
            for n, array in enumerate(samples.seeded_inputs(cc.compile(model, TARGET).inputs).values()):
                array.tofile(f"{folder}/{n}.bin")
            command = ["node", Path(__file__).resolve().with_suffix(".mjs"), packages]
            ours, theirs, version = json.loads(subprocess.check_output(command, cwd=folder))
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x |", flush=True)
    print(f"onnxruntime-web {version}, Node {subprocess.check_output(['node', '-v'], text=True).strip()}")


if __name__ == "__main__":
    main()
