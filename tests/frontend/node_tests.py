"""Counts the node tests of the `onnx` package that pass on a target.

python tests/frontend/node_tests.py TARGET [--jobs N] [--match REGEX] [--verbose]

A test that has not passed is one of:

refused   with a `cc.Error`
inexact   outside the test's tolerance, but within two roundings of the output's greatest element
wrong     any other result
crashed   any other exception

The last two make the exit status 1.
"""

import argparse
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import core_compiler as cc
from core_sdk.onnx import backend
from core_sdk.onnx.seeds import DRAWS


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def plain(data):
    if isinstance(data, list):
        return list(map(plain, data))
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def compare(result, expected, rtol, atol):
    """As ONNX's own runner does, which allows bfloat16 two units in the last place."""
    if expected is None or isinstance(expected, list):
        assert type(result) is type(expected)
        for pair in zip(result or [], expected or [], strict=True):
            compare(*pair, rtol, atol)
        return
    expected = np.asarray(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (
        f"{result.dtype}{result.shape} is not {expected.dtype}{expected.shape}"
    )
    if expected.dtype.itemsize == 1 and expected.dtype.kind not in "biu":
        np.testing.assert_array_equal(result.astype(float), expected.astype(float))
    elif expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
    else:
        if atol is None:
            atol = (
                2 * float(ml_dtypes.finfo(expected.dtype).eps) * np.abs(expected.astype(float)).max(initial=0)
            )
        rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol, atol)


def difference(*arguments):
    try:
        compare(*arguments)
    except AssertionError as error:
        return str(error) or "the kinds of result differ"
    return None


def outcome(target, name):
    """A verdict, and the details."""
    case = cases()[name]
    try:
        prepared = backend.prepare(case.model, target)
        results = [prepared.run(plain(list(inputs))) for inputs, _ in case.data_sets]
    except (cc.ModelError, cc.InputError, cc.TargetError) as error:
        return "refused", str(error)
    except Exception:
        return "crashed", traceback.format_exc()
    for result, (_, outputs) in zip(map(list, results), case.data_sets, strict=True):
        expected = plain(list(outputs))
        if any(node.op_type in DRAWS for node in case.model.graph.node):
            # The test holds one draw of NumPy's generator, so only shapes and types can agree.
            result, expected = ([np.zeros_like(x) for x in arrays] for arrays in (result, expected))
        if problem := difference(result, expected, case.rtol, case.atol):
            return "wrong" if difference(result, expected, 0, None) else "inexact", problem
    return "passed", ""


def count(target, names, jobs=1, verbose=False):
    tally = Counter()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(partial(outcome, target), names, chunksize=8)
        for name, (verdict, details) in zip(names, outcomes, strict=True):
            tally[verdict] += 1
            if verdict not in ("passed", "refused") or (verbose and verdict == "refused"):
                print(verdict, name, " ".join(details.split())[-400:], flush=True)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--match", default="")
    parser.add_argument("--verbose", action="store_true", help="say why each test was refused")
    options = parser.parse_args()
    chosen = [name for name in cases() if re.search(options.match, name)]
    totals = count(options.target, chosen, options.jobs, options.verbose)
    print(f"{options.target}, onnx {onnx.__version__}, {len(chosen)} node tests: {dict(totals)}")
    sys.exit(bool(totals["wrong"] or totals["crashed"]))
