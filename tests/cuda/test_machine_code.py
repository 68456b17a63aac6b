"""What the interpreter cannot see: the assembler's output, read with NVIDIA's disassembler."""

import random
import re
import subprocess
from importlib import metadata

import hopper_cases
import numpy as np
import pytest
from cuda_cases import CASES, configurations, lower, unbiased

import core_compiler as cc
from core_compiler import ops
from core_plugin_cuda import costs, epilogue

TARGET = "cuda -arch=sm_90"

ENDINGS = {
    "rounded": ("float16", lambda y: ops.cast(y, dtype="float16")),
    "rounded-bf16": ("bfloat16", lambda y: ops.cast(y, dtype="bfloat16")),
    "negated": ("float16", lambda y: ops.cast(ops.negate(y), dtype="float16")),
    "transposed": ("float16", lambda y: ops.cast(ops.transpose(y, axes=(1, 0)), dtype="float16")),
    "plain": ("float16", lambda y: y),
    "biased": ("float16", lambda y: ops.cast(y + np.ones(y.shape[-1], np.float32), dtype="float16")),
    "truncated": ("float16", lambda y: ops.cast(y, dtype="int8")),
    "integer": ("int8", lambda y: y),
    "narrowed": ("int8", lambda y: ops.cast(y, dtype="int8")),
    "floated": ("int8", lambda y: ops.cast(y, dtype="float16")),
}


def disassembled(lowering, folder):
    """The instructions of the last kernel."""
    *_, code = lowering.build().artifact.files.values()
    (path := folder / "kernel.cubin").write_bytes(code)
    (nvdisasm,) = (x.locate() for x in metadata.files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")
    listing = subprocess.check_output([nvdisasm, "-c", path], text=True)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", listing)


def early_uses(lowering, folder):
    """The instructions that touch wgmma's sums between a product and the wait for it."""
    instructions, groups, found = disassembled(lowering, folder), [set()], []
    assert any("GMMA" in instruction for instruction in instructions)
    for instruction in instructions:
        if product := re.search(r"GMMA\.64x(\d+)x\S+ R(\d+)", instruction):
            columns, first = map(int, product.groups())
            groups[-1] |= set(range(first, first + columns // 2))
            groups += [set()] * instruction.rstrip().endswith("gsb0")
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\d)", instruction):
            groups = groups[-1 - int(wait[1]) :]
        elif set().union(*groups) & set(map(int, re.findall(r"\bR(\d+)", instruction))):
            found.append(instruction)
    return found


def test_the_check_sees_sums_that_are_rounded_too_soon(tmp_path, monkeypatch):
    graph, choice = unbiased()
    assert not early_uses(lower(graph, TARGET, choice), tmp_path)
    monkeypatch.setattr(epilogue.Epilogue, "_paired", lambda _, x: x)
    assert early_uses(lower(graph, TARGET, choice), tmp_path)


@pytest.mark.parametrize("count", [1, pytest.param(15, marks=pytest.mark.slow)])
@pytest.mark.parametrize("columns", [1536, 1001])
@pytest.mark.parametrize("ending", ENDINGS)
def test_no_sum_is_used_before_it_is_finished(ending, columns, count, tmp_path):
    graph, (dtype, finish) = cc.Graph(), ENDINGS[ending]
    weights = cc.constant(np.ones((576, columns), cc.DType(dtype).numpy))
    graph.output("y", finish(graph.input("x", (360, 576), dtype) @ weights))
    (selection,) = cc.lower(graph, TARGET).selections
    space = selection.candidate.schedule.space(selection.workload)
    overlapping = [x for x in space if x["unit"] in ("wgmma", "persistent") and x["stages"] > 3]
    for config in overlapping[:1] + random.Random(0).sample(overlapping, count - 1):
        assert not early_uses(lower(graph, TARGET, cc.Choice("matmul.cuda", config)), tmp_path), config


@pytest.mark.parametrize("arch", ["sm_90", "sm_120", "sm_121"])
def test_a_bulk_copy_is_an_instruction_and_no_call_to_the_driver(arch, tmp_path):
    graph, target = CASES["matmul-fp16"](), f"cuda -arch={arch}"
    for choice in configurations(graph, target, 4):
        text = "\n".join(disassembled(lower(graph, target, choice), tmp_path))
        assert "UBLKCP" in text and "CALL.ABS" not in text, choice


@pytest.mark.parametrize(
    "name",
    [x if x == "attention-thin" else pytest.param(x, marks=pytest.mark.slow) for x in hopper_cases.CASES],
)
def test_a_persistent_kernel_keeps_its_products_in_flight(name, tmp_path, monkeypatch):
    """The assembler would otherwise wait for each product. The copier's registers must go to the others."""
    monkeypatch.setattr(costs, "_SPACE", None)
    graph, _ = hopper_cases.CASES[name]()
    lowering = lower(graph, TARGET, *hopper_cases.configurations(graph, TARGET, 1, seed=name))
    text = "\n".join(disassembled(lowering, tmp_path))
    assert text.count("USETMAXREG") == 2 and text.count("DEPBAR.LE gsb0") < text.count("GMMA")
    assert not early_uses(lowering, tmp_path)
