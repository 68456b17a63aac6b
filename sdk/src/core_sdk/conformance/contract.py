"""What a target's descriptor and its device promise. A check returns what is wrong, or None."""

from __future__ import annotations

import gc
import json
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np

import core_compiler as cc
from core_compiler import Array, ir, ops

from ..checking import doctor
from ..checking.agreement import mismatch, tolerance
from .case import Case, Draw, Sample
from .models import convnet, transformer

_AWKWARD = 'a "name" */ \\ %s\n{0}'


class Subject:
    """A target, and one program that most checks share, since a build can be slow."""

    def __init__(self, target: cc.Target, remote: str | None) -> None:
        self.target, self.remote = target, remote
        self.graph = graph = cc.Graph()
        x, index = graph.input(_AWKWARD, (3, 37)), graph.input("index", (), "int32")
        graph.input("unused", (2,), "int8")
        weights = Draw(np.random.default_rng(0)).weights((37, 37))
        y = ops.relu(x @ weights) @ weights + x
        graph.require(ops.less(index, 3), "the index is out of range")
        outputs = {
            _AWKWARD: y,
            "again": y,
            "input": x,
            "constant": cc.constant([1.0, 2.0]),
            "row": ops.gather(y, index, axis=0),
            "scalar": index + 1,
            "empty": ops.relu(graph.input("empty", (0, 4))),
        }
        for name, value in outputs.items():
            graph.output(name, value)

    @cached_property
    def module(self) -> cc.Module:
        return cc.compile(self.graph, self.target, remote=self.remote)

    def inputs(self, seed: int = 0) -> dict[str, Array]:
        draw = Draw(np.random.default_rng(seed))
        return {name: draw.array(x.shape, x.dtype, (0, 2)) for name, x in self.graph.inputs.items()}

    def judge(self, inputs: Mapping[str, Array], outputs: list[Array]) -> str | None:
        expected = self.graph.evaluate(inputs, wide=True)
        for (name, x), found, right in zip(self.graph.outputs.items(), outputs, expected, strict=True):
            if problem := mismatch(found, right, x.dtype, tolerance({x.dtype})):
                return f"output {name!r}: {problem}"
        return None

    def rerun(self, module: cc.Module, seed: int) -> str | None:
        return self.judge(self.inputs(seed), module.run(self.inputs(seed)))


Check = Callable[[Subject], str | None]
CHECKS: dict[str, Check] = {}


def _check(family: str) -> Callable[[Check], Check]:
    return lambda check: CHECKS.setdefault(f"{family}.{check.__name__}", check)


@_check("descriptor")
def spellings(s: Subject) -> str | None:
    for spelling in (str(s.target), s.target.to_dict(), json.dumps(s.target.to_dict())):
        if cc.Target.parse(spelling, s.target.registry).to_dict() != s.target.to_dict():
            return f"{spelling!r} does not parse back to the same target"
    for tag in s.target.kind.tags:
        if cc.Target.parse(tag, s.target.registry).kind is not s.target.kind:
            return f"the tag {tag} names another kind"
    return None


@_check("descriptor")
def unknown_option(s: Subject) -> str | None:
    try:
        cc.Target.parse(s.target.to_dict() | {"no_such_option": 1}, s.target.registry)
    except cc.TargetError:
        return None
    return "a misspelt option was accepted"


@_check("descriptor")
def machine(s: Subject) -> str | None:
    m = s.target.machine
    if m != s.target.kind.describe(s.target.options):
        return "describe() gave two machines for the same options"
    if min(m.cores, m.registers, m.max_threads, m.warp, m.l1_bytes, m.l2_bytes) < 1:
        return f"its counts and sizes must be positive: {m}"
    if m.vector_bytes < 1 or m.vector_bytes & (m.vector_bytes - 1):
        return f"vector_bytes must be a power of two, not {m.vector_bytes}"
    if m.execution not in ("tasks", "grid") or m.missing_dtypes - set(cc.DType):
        return f"its execution model or one of its missing types does not exist: {m}"
    return None


@_check("descriptor")
def registrations(s: Subject) -> str | None:
    for intrinsic in s.target.intrinsics.values():
        for spelling in filter(None, (*intrinsic.params, intrinsic.result)):
            ir.parse_type(spelling)
    owners = {plugin.name for plugin in s.target.registry.owners(s.target.kind.name)}
    found = doctor.registrations(s.target.registry)
    return "\n".join(str(x) for x in found if x.plugin in owners and x.fatal) or None


@_check("descriptor")
def source(s: Subject) -> str | None:
    selection = cc.lower(s.graph, s.target).selections[0]
    kernel, target = selection.kernels[0], selection.workload.target
    text = target.registry.codegen(target).source(kernel, target)
    return None if text.strip() else f"the source of {kernel.name} is empty"


@_check("device")
def every_kind_of_output(s: Subject) -> str | None:
    return s.rerun(s.module, 0)


@_check("device")
def results_outlive_later_runs(s: Subject) -> str | None:
    inputs = s.inputs(1)
    outputs = s.module.run(inputs)
    if any(not np.array_equal(inputs[name], array) for name, array in s.inputs(1).items()):
        return "a run changed its inputs"
    if any(np.shares_memory(x, y) for x in inputs.values() for y in outputs):
        return "an output shares memory with an input"
    return s.rerun(s.module, 2) or s.judge(inputs, outputs)


@_check("device")
def inputs_at_any_address(s: Subject) -> str | None:
    inputs = s.inputs(3)
    x = inputs[_AWKWARD]
    inputs[_AWKWARD] = cc.aligned_empty(x.nbytes + 4)[4:].view(x.dtype).reshape(x.shape)
    inputs[_AWKWARD][...] = x
    inputs[_AWKWARD].flags.writeable = False
    return s.judge(inputs, s.module.run(inputs))


@_check("device")
def failed_requirement(s: Subject) -> str | None:
    try:
        s.module.run(s.inputs() | {"index": np.array(3, np.int32)})
    except cc.InputError:
        return s.rerun(s.module, 4)
    return "a run whose check is false did not fail"


@_check("device")
def several_threads(s: Subject) -> str | None:
    module, inputs = s.module, [s.inputs(seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(module.run, inputs))
    return next(filter(None, map(s.judge, inputs, outputs)), None)


@_check("device")
def timing(s: Subject) -> str | None:
    executable, arguments = s.module.executable, s.module.arguments(s.inputs())
    if len(times := executable.time(arguments, 2)) != 2 or min(times) <= 0:
        return f"time() gave {times} for two runs"
    if not s.module.program.plan.regions and type(executable).profile is not cc.Executable.profile:
        times, steps = executable.profile(arguments, 1), len(s.module.program.plan.steps)
        if len(times) != steps or min(times) < 0:
            return f"profile() gave {times} for {steps} steps"
    return None


@_check("device")
def save_and_load(s: Subject) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        s.module.save(Path(folder, "saved.ccm"))
        loaded = cc.load(Path(folder, "saved.ccm"), registry=s.target.registry, remote=s.remote)
    problem = s.rerun(loaded, 5) or s.rerun(s.module, 6)
    del loaded
    gc.collect()
    return problem or s.rerun(s.module, 7)


@_check("device")
def nothing_to_compute(s: Subject) -> str | None:
    graph = cc.Graph()
    graph.output("y", ops.relu(graph.input("x", (0,))))
    (y,) = cc.compile(graph, s.target, remote=s.remote).run({"x": np.empty(0, np.float32)})
    return None if y.shape == (0,) else f"an empty result came back with shape {y.shape}"


@_check("device")
def whole_models(s: Subject) -> str | None:
    """Unlike the cases, these run from the real plan, whose arena reuses memory."""
    sample = Sample(Case("both", lambda d: ops.concat(convnet(d), transformer(d), axis=1)), seed=0)
    module = cc.compile(sample.graph, s.target, remote=s.remote)
    (first,), (second,) = module.run(sample.inputs), module.run(sample.inputs)
    return sample.mismatch(first, s.target.machine) or sample.mismatch(second, s.target.machine)
