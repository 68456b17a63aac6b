"""Every operator over every type that it admits, with values from the middle to the ends of the range.

python tests/frontend/type_sweep.py [TARGET] [--match REGEX]

The nodes are those of ONNX's own tests. Without a target, the graph's definitions are evaluated.
An element is right if it is ONNX Runtime's, or the exact one: what ONNX's reference gives in float64.
The reference in the node's own type counts only where one of those is missing. Where the exact result
does not fit the type, the two oracles must agree for it to be judged.
"""

import argparse
import re
import sys
import warnings
import zlib
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import core_compiler as cc
from core_sdk.onnx.coverage import table
from core_sdk.onnx.model import Model
from core_sdk.onnx.operators.elementwise import POINTWISE

sys.path.insert(0, str(Path(__file__).parents[1]))
from frontend import node_tests
from frontend.models import onnx_runtime

TYPES = {
    f"tensor({ {'float32': 'float', 'float64': 'double'}.get(x, x) })": x.numpy
    for x in cc.DType
    if x != "index"
}
SETTINGS = re.compile(
    "indices|starts|ends|axes|axis|rois?|grid|offsets?|depth|ratio|size|iou_threshold|(.+_)?(scale|zero_point)"
)
"""Inputs that say what to do, whose values stay as the test gave them."""
UNSWEPT = {"Range", "MelWeightMatrix", "Bernoulli", "If", "Loop", "Scan", "SequenceMap", "BitCast"}
EXCUSED = {
    r"(affine_grid|gru|simple_rnn|linear_attention|stft|resize\w*cubic)\w* (bf|float[36])\w+ (large|ends)": (
        "a sum overflows or cancels in our order of its terms, and not in ONNX Runtime's"
    ),
    r"stft\w* float16 (large|ends)": "terms of up to 4e9 cancel, beside results that are infinite",
    r"qlinearmatmul\w*float16|quantizelinear\w* float16": "the reference scales in float16",
    r"attention\w* float16 ends": "ONNX's function rounds the scores to float16",
    r"dequantizelinear\w* int32 ends": "the reference wraps as it takes away the zero point",
    r"(gridsample|resize)(?!\w*nearest)\w* u?int(32|64)": "coordinates are rounded at other steps",
    r"(gridsample|quantizelinear)\w*_T2 bfloat16": "the reference computes in bfloat16",
    r"onehot_negative\w* uint|pow_types_int\w*_T1 \w+ (roots|large|ends)": "it wraps in any case",
    "training_dropout": "it is refused",
}
NODES_EACH = 4


class Case(NamedTuple):
    name: str
    node: onnx.NodeProto
    opset: int
    data: dict[str, np.ndarray]
    settings: dict[str, np.ndarray]

    @property
    def dtype(self):
        return next(iter(self.data.values())).dtype

    @property
    def may_overflow(self):
        """Whether it may add up floats that have no wider type to be added in, near their limits."""
        narrow = self.dtype.kind in "biu" or self.dtype == np.float16
        return not (narrow or self.name.endswith("plain") or self.node.op_type in POINTWISE)

    def model(self, dtype=None):
        """The model and its inputs, with `dtype` in place of the case's own."""

        def typed(x):
            return x.astype(dtype) if dtype and x.dtype == self.dtype else x

        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(typed(x).dtype), x.shape)
            for name, x in self.data.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.node.output if name]
        constants = [
            numpy_helper.from_array(x if x.dtype.kind in "biu" else typed(x), name)
            for name, x in self.settings.items()
        ]
        graph = helper.make_graph([self.node], "g", inputs, outputs, constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        return model, {name: typed(x) for name, x in self.data.items()}


def fillings(given, dtype, rng):
    """Arrays like `given`: ordinary, with squares or sums that overflow, at the ends, and tiny."""
    if dtype.kind == "b":
        return dict.fromkeys(["plain", "roots", "large", "ends", "small"], rng.random(given.shape) < 0.5)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        root, ends = int(high**0.5), np.array([low, low + 1, high - 1, high, 0, 1, max(low, -1)], dtype)
        spans = {"plain": (max(low, -9), 9), "roots": (root // 2, root * 2), "large": (high // 2, high)}
        found = {kind: rng.integers(*span, given.shape, dtype) for kind, span in spans.items()}
        return found | {"ends": rng.choice(ends, given.shape), "small": (rng.random(given.shape) < 0.7)}
    info, signs = ml_dtypes.finfo(dtype), rng.choice([-1, 1], given.shape)
    high, shares = float(info.max), rng.uniform(0.5, 1, given.shape)
    return {
        "plain": given,
        "roots": signs * shares * high**0.5 * 2,
        "large": shares * high,
        "ends": rng.choice([-high, high, 0, 1, -1, 100, -100], given.shape),
        "small": signs * shares * float(info.tiny) ** 0.5 / 16,
    }


@cache
def templates():
    """For each operator, some of its tests, spread over those that there are."""
    found = defaultdict(list)
    swept = set(re.findall(r"(?m)^\| (\w+) ", table())) - UNSWEPT
    for name, test in sorted(node_tests.cases().items()):
        arrays = node_tests.plain([x for part in test.data_sets[0] for x in part])
        dense = all(isinstance(x, np.ndarray | np.generic) and x.dtype in TYPES.values() for x in arrays)
        node, *others = test.model.graph.node
        if dense and not others and not node.domain and node.input and "expanded" not in name:
            if node.op_type in swept and 0 < min(map(np.size, arrays)) <= max(map(np.size, arrays)) < 4000:
                found[node.op_type].append(test)
    return {op: tests[:: -(-len(tests) // NODES_EACH)] for op, tests in found.items()}


def cases(op):
    """Each type variable varies in turn. The first, and an elementwise op's, take every filling."""
    for test in templates()[op]:
        (node,), opset = test.model.graph.node, test.model.opset_import[0].version
        schema = onnx.defs.get_schema(op, opset)
        names = [x.name for x in test.model.graph.input]
        arrays = dict(zip(names, map(np.asarray, node_tests.plain(list(test.data_sets[0][0]))), strict=True))
        formals = {name: schema.inputs[min(n, len(schema.inputs) - 1)] for n, name in enumerate(node.input)}
        ranked = sorted(names, key=lambda name: bool(SETTINGS.fullmatch(formals[name].name)))
        for number, variable in enumerate(dict.fromkeys(formals[name].type_str for name in ranked)):
            alike = [name for name in names if formals[name].type_str == variable]
            varied = [name for name in alike if not SETTINGS.fullmatch(formals[name].name)]
            varied = varied if not number or op in POINTWISE else []
            for dtype in (dtype for spelling, dtype in TYPES.items() if spelling in formals[alike[0]].types):
                rng = np.random.default_rng(zlib.crc32(f"{test.name} {dtype}".encode()))
                filled = {name: fillings(arrays[name], dtype, rng) for name in varied}
                for kind in next(iter(filled.values()), ["plain"] * (dtype != arrays[alike[0]].dtype)):
                    with np.errstate(all="ignore"):
                        chosen = {x: filled[x][kind] if x in filled else arrays[x] for x in alike}
                        typed = arrays | {name: np.asarray(x).astype(dtype) for name, x in chosen.items()}
                    data = {name: typed.pop(name) for name in varied or ranked[:1]}
                    name = f"{test.name.removeprefix('test_')}{f'_{variable}' * bool(number)} {dtype} {kind}"
                    if not re.match("|".join(EXCUSED), name):
                        yield Case(name, node, opset, data, typed)


def attempt(run, model, inputs):
    try:
        return [np.asarray(x) for x in run(model)(inputs)]
    except Exception:
        return None


def reference(model):
    return lambda inputs: ReferenceEvaluator(model).run(None, inputs)


def ours(target, model, inputs):
    if not target:
        source = Model(model)
        trace = cc.Trace(source, (str([list(x.shape) for x in inputs.values()]),))
        if set(trace.graph.outputs) == {x.name for x in source.outputs}:
            return trace.graph.evaluate(inputs)
    return cc.compile(model, target or "llvm -num-cores=1").run(inputs)


def near(result, wanted, dtype):
    """Elementwise, as a `dtype`, within a few roundings of the greatest element."""
    if result is None or wanted is None or result.shape != wanted.shape:
        return np.False_
    if dtype.kind in "biu":
        if wanted.dtype.kind in "biu":
            return result == wanted
        return np.abs(result.astype(float) - wanted) < max(np.abs(wanted).max(initial=0) * 1e-14, 1)
    tolerance = max(4 * float(ml_dtypes.finfo(dtype).eps), 1e-5)
    floor = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 1e-37)
    result, wanted = (x.astype(dtype).astype(float) for x in (result, wanted))
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.isclose(result, wanted, 0, tolerance * scale + floor, equal_nan=True)


def fits(exact, dtype):
    if exact is None:
        return np.False_
    if dtype.kind not in "iu" or exact.dtype.kind in "biu":
        return np.isfinite(exact.astype(dtype).astype(float))
    return (exact > np.iinfo(dtype).min - 1) & (exact < np.iinfo(dtype).max + 1)


def problem(case, target=None):
    """What is wrong with our result, if anything."""
    if target and case.may_overflow:  # whether it does hangs on a schedule's order of the terms
        return None
    model, inputs = case.model()
    runtime, own = attempt(onnx_runtime, model, inputs), attempt(reference, model, inputs)
    exact = attempt(reference, *case.model(np.float64))
    if not (typed := runtime or own):
        return None
    if case.dtype.name == "bfloat16":  # which has float32's range
        runtime = runtime or attempt(onnx_runtime, *case.model(np.float32))
    try:
        results = ours(target, model, inputs)
    except cc.Error as error:
        return f"refused: {error}"
    declared = [x.type.tensor_type.elem_type for x in onnx.shape_inference.infer_shapes(model).graph.output]
    for n, result in enumerate(results):
        dtype = helper.tensor_dtype_to_np_dtype(declared[n]) if declared[n] else typed[n].dtype
        if (result.dtype, result.shape) != (dtype, typed[n].shape):
            return f"output {n} is {result.dtype}{result.shape}, not {dtype}{typed[n].shape}"
        given = [x[n] if x and x[n].shape == typed[n].shape else None for x in (runtime, own, exact)]
        if not (right := judged(case, result, *given)).all():
            at = np.argmin(right)
            found = [None if x is None else x.flat[at] for x in (result, *given)]
            return "output {}[{}] is {}; runtime {}, reference {}, exact {}".format(n, at, *found)
    return None


def judged(case, result, runtime, own, exact):
    """Whether each element is right, or has no right value."""
    dtype = result.dtype
    if case.may_overflow:
        settled = near(runtime, own if exact is None else exact, dtype) & fits(runtime, dtype)
    else:
        settled = np.True_ if exact is None else fits(exact, dtype)
    agreed = near(runtime, own, dtype) & (dtype.kind in "biu" or case.node.op_type in POINTWISE)
    right = near(result, runtime, dtype) | near(result, exact, dtype) | ~(settled | agreed)
    return right | (near(result, own, dtype) & (runtime is None or exact is None))


def problems(chosen, target=None):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: found for case in chosen if (found := problem(case, target))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?")
    parser.add_argument("--match", default="")
    options, failed = parser.parse_args(), 0
    for op in sorted(op for op in templates() if re.search(options.match, op)):
        for name, found in problems(cases(op), options.target).items():
            failed += 1
            print(f"{name}: {found[:200]}", flush=True)
    sys.exit(bool(failed))
