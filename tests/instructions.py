"""Counts the instructions that a model's example runs under qemu."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from exports import program

import core_compiler as cc
from core_sdk import tools
from core_sdk.export import Compiler, export
from core_sdk.remote import Emulator

RISCV = "llvm -mtriple=riscv64-linux-gnu -num-cores=1"


def instructions(model, options, x):
    """Their number on RISC-V, and the output. qemu logs each block when it is made, and when it runs."""
    target = cc.Target.parse(f"{RISCV} {options}")
    tools.provide(RISCV)
    qemu = Emulator(target, "riscv64").command("max,vlen=256")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        export(model, target, folder, name="model", link=False)
        x.tofile(folder / "x")
        example = program(folder, Compiler.bundled("riscv64-linux-gnu", static=True))
        command = [*qemu, "-d", "in_asm,exec,nochain", example, "model.weights", "x", "y"]
        lengths, length, total = {}, 0, 0
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE) as running:
            for line in running.stderr:
                if line.startswith(b"0x"):
                    length += 1
                elif line.startswith(b"Trace"):
                    if length:
                        lengths[line], length = length, 0
                    total += lengths[line]
        return total, np.fromfile(folder / "y", np.float32)
