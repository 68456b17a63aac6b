"""Runs the samples of PyTorch's own operator suite through our front end, against eager mode.

python tests/frameworks/op_db.py [--samples N] [--compile] [NAME ...]
"""

import argparse
import collections
import contextlib
import itertools
import logging
import math
import random
import warnings
from unittest import mock

import numpy as np
import torch
from functorch.compile import aot_function
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import core_compiler as cc
from core_sdk.torch.calls import read
from core_sdk.torch.decompositions import decompositions
from core_sdk.torch.partition import partition
from core_sdk.torch.regions import Region, Runner, log

DTYPES = (torch.float32, torch.int64, torch.bool, torch.bfloat16)
ENTRIES = {x.full_name: x for x in op_db}
_UNINITIALISED = ("empty", "new_empty", "resize")
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 1e-7}


class Evaluated:
    """Stands in for a module, with the ops' definitions in NumPy."""

    def __init__(self, model, **_options):
        self.graph = cc.read(model)

    def run(self, inputs):
        known = {value: np.asarray(inputs[name]) for name, value in self.graph.inputs.items()}
        arrays = [np.array(x, order="C") for x in cc.evaluate(self.graph.results, known)]
        for _, message in reversed(self.graph.checks):
            if not arrays.pop().all():
                raise cc.InputError(message)
        return arrays


def _through_us(function, left, reached, compiled):
    def compiler(module, _examples):
        reached.append(module)
        cut = partition(read(module))
        left.extend(f"{op}: {why}" for op, why in cut.left.items())
        return Runner(cut, {"target": "llvm -num-cores=1"})

    def replay(region, known, replay=Region._replay):
        left.append("a call was replayed")
        replay(region, known)

    def run(*tensors):
        evaluating = contextlib.nullcontext() if compiled else mock.patch.object(cc, "compile", Evaluated)
        with evaluating, mock.patch.object(Region, "_replay", replay):
            options = dict(decompositions=decompositions(), keep_inference_input_mutations=True)
            return aot_function(function, compiler, **options)(*tensors)

    return run


def _copy(x):
    if x.layout is not torch.strided:
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _observe(function, tensors):
    """The results, then the inputs as they are left, and which of those share memory."""
    tensors = [_copy(x) for x in tensors]
    torch.manual_seed(0)
    results = [*pytree.tree_leaves(function(*tensors)), *tensors]
    strided = [x for x in results if torch.is_tensor(x) and x.layout is torch.strided and x.numel()]
    addresses = [x.untyped_storage().data_ptr() for x in strided]
    return results, [addresses.index(x) for x in addresses]


def _compare(name, got, expected):
    # The back end mends idle dropout in Dynamo's graph, which these samples do not pass through.
    assert got[1] == expected[1] or "dropout" in name, "the results share memory differently"
    for x, y in zip(got[0], expected[0], strict=True):
        if not torch.is_tensor(y):
            assert x == y or (x != x and y != y)
        elif name.startswith(_UNINITIALISED):
            assert (x.shape, x.dtype) == (y.shape, y.dtype)
        else:
            tolerance = _TOLERANCES.get(y.real.dtype if y.is_complex() else y.dtype, 0)
            finite = y.to_dense().abs().nan_to_num(0, 0, 0) if tolerance and y.numel() else torch.ones(1)
            typical = max(float(finite.double().mean().clamp(max=finite.double().median() * 10)), 0.5)
            torch.testing.assert_close(x, y, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def _samples(entry, dtype, count):
    """Every third has gaps in memory. An elementwise operator also gets each pair of awkward numbers."""
    cases = list(entry.sample_inputs("cpu", dtype))
    for number, sample in enumerate(random.Random(entry.name).sample(cases, len(cases))[:count]):
        with contextlib.suppress(Exception):  # a sparse sample has no such form
            sample = sample.noncontiguous() if number % 3 == 1 else sample
        yield sample
    if dtype is torch.float32 and isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo):
        x = torch.tensor([0, 1e-8, 1e-3, 0.1, 0.5, 1, 2.5, 3, 20, 100, 1e30, math.inf, math.nan])
        x = torch.cat([x, -x])
        others = (x[:, None].clone(),) if isinstance(entry, BinaryUfuncInfo) else ()
        yield SampleInput(x, args=others, kwargs=entry.sample_kwargs("cpu", dtype, x)[0], name="extremes")


def check(name, dtype, samples=None, compiled=False):
    """For each sample: "ours", "left" to PyTorch, "untraced" by PyTorch or "wrong", and why."""
    entry = ENTRIES[name]
    if dtype not in entry.supported_dtypes("cpu"):
        return
    for sample in _samples(entry, dtype, samples):
        flat, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = list(filter(torch.is_tensor, flat))

        def function(*given):
            rest = iter(given)
            x, args, kwargs = tree.unflatten([next(rest) if torch.is_tensor(y) else y for y in flat])
            # The suite's wrapper of random operators seeds the generator, which cannot be traced.
            with mock.patch("torch.manual_seed"), mock.patch("torch.set_rng_state"):
                return entry.op(x, *args, **kwargs)

        try:
            expected = _observe(function, tensors)
        except Exception:
            continue
        left, reached = [], []
        try:
            _compare(name, _observe(_through_us(function, left, reached, compiled), tensors), expected)
        except Exception as error:
            shown = f"{' '.join(str(error).split())[:300]} for {sample.summary()[:400]}"
            yield "wrong" if reached else "untraced", f"{type(error).__name__}: {shown}"
        else:
            yield ("left", left[0]) if left else ("ours", "")


@torch.no_grad()
def sweep(names, samples=None, compiled=False):
    """The outcomes of each entry. Types other than float32 get half as many samples."""
    for name in names:
        counts = [samples, *[samples and max(samples // 2, 1)] * 3]
        runs = (check(name, dtype, count, compiled) for dtype, count in zip(DTYPES, counts, strict=True))
        with warnings.catch_warnings(action="ignore"):
            outcomes = list(itertools.chain(*runs))
        yield name, outcomes


def verdict(outcomes):
    kinds = {kind for kind, _ in outcomes}
    return next((kind for kind in ("wrong", "untraced", "left", "ours") if kind in kinds), "no samples")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=ENTRIES)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--compile", action="store_true")
    given, totals = parser.parse_args(), collections.Counter()
    log.setLevel(logging.ERROR)
    for name, outcomes in sweep(given.names, given.samples, given.compile):
        totals[kind := verdict(outcomes)] += 1
        reasons = list(dict.fromkeys(why for outcome, why in outcomes if outcome == kind and why))
        print(f"{kind} {name}", *reasons[:2], sep="\n    ", flush=True)
    print(dict(totals))
