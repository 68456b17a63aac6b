"""Compares seeded random graphs, optimised and compiled, with ONNX Runtime.

    python tests/frontend/random_graphs.py TARGET... [--count N] [--first SEED] [--free] [--show]

A graph grows one node at a time, and ONNX Runtime runs each proposal on the actual inputs. That
drops invalid ones, and lets a node that jumps (a comparison, a rounding) be given only inputs on
which rounding errors cannot tip it.
"""

import argparse
import contextlib
import itertools
import math
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import core_compiler as cc

sys.path.insert(0, str(Path(__file__).parents[1]))

from frontend.models import onnx_runtime

SIZES = (1, 1, 2, 3, 3, 4, 5, 7, 8, 13, 16, 17, 33)
MAX_ELEMENTS = 40_000
RULES = []


def rule(weight=1):
    return lambda propose: RULES.extend([propose] * weight) or propose


class Grower:
    """`arrays` has the contents of every name. Those in `exact` are alike on every runtime."""

    def __init__(self, seed, free=False):
        self.rng, self.free = np.random.default_rng(seed), free
        self.opset = self.pick(13, 17, 18, 19, 21)
        self.arrays, self.nodes, self.inputs, self.constants = {}, [], [], []
        self.tensors, self.exact = [], set()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def axis(self, x):
        return self.between(-x.ndim, x.ndim - 1)

    def axes(self, x):
        return self.rng.permutation(x.ndim)[: self.between(1, x.ndim)].tolist()

    def leaf(self, array, constant=True):
        name = f"t{len(self.arrays)}"
        self.arrays[name] = np.asarray(array)
        self.exact.add(name)
        (self.constants if constant else self.inputs).append(name)
        return name

    def ints(self, values):
        return self.leaf(np.array(values, np.int64))

    def real(self, shape, scale=1.0, constant=True):
        return self.leaf(np.asarray(self.rng.standard_normal(shape) * scale, "f"), constant)

    def partner(self, x):
        """An earlier tensor that broadcasts with `x`, or a new one."""

        def fits(name):
            pairs = zip(self.arrays[name].shape[::-1], x.shape[::-1], strict=False)
            return all(a == b or 1 in (a, b) for a, b in pairs)

        if self.rng.random() < 0.5:
            return self.pick(*filter(fits, self.tensors))
        shape = [self.pick(n, n, 1) for n in x.shape][self.pick(0, self.between(0, x.ndim)) :]
        return self.real(shape, constant=self.rng.random() < (0.1 if self.free else 0.7))

    def add(self, op, *inputs, outputs=1, exact=False, **attrs):
        names = [f"t{len(self.arrays) + n}" for n in range(outputs)]
        node = helper.make_node(op, inputs, names, **attrs)
        given = [name for name in dict.fromkeys(inputs) if name]
        feeds = {name: self.arrays[name] for name in given}
        results = onnx_runtime(self.model([node], given, names, []))(feeds)
        if not all(
            (op == "Slice" and x.dtype == np.int64)
            or (0 < x.size <= MAX_ELEMENTS and np.abs(x * 1.0).max() < 1e3)
            for x in results
        ):
            raise ValueError("the result is empty, too large or not finite")
        self.nodes.append(node)
        self.arrays.update(zip(names, results, strict=True))
        self.tensors += [name for name in names if self.arrays[name].dtype == np.float32]
        self.exact.update(names if exact and self.exact.issuperset(given) else ())
        return names[0]

    def model(self, nodes, inputs, outputs, constants):
        def port(name):
            x = self.arrays[name]
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            return helper.make_tensor_value_info(name, code, x.shape)

        graph = helper.make_graph(
            nodes,
            "random",
            map(port, inputs),
            map(helper.make_empty_tensor_value_info, outputs),
            [numpy_helper.from_array(self.arrays[name], name) for name in constants],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def reduce(self, op, name, axes, **attrs):
        if self.opset >= 18 or op == "ReduceSum":
            return self.add(op, name, self.ints(axes), **attrs)
        return self.add(op, name, axes=axes, **attrs)


@rule(4)
def unary(g, name, x):
    if g.rng.random() < 0.3:
        g.add(g.pick("Relu", "Neg", "Abs", "Identity"), name, exact=True)
    else:
        smooth = "Tanh Sigmoid Erf Sin Softplus Softsign Elu LeakyRelu HardSigmoid Selu Exp Atan"
        g.add(g.pick(*smooth.split()), name)


@rule(7)
def binary(g, name, x):
    op = g.pick("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min")
    g.add(op, *g.rng.permutation([name, g.partner(x)]).tolist(), exact=op in ("Max", "Min"))


@rule()
def quotient(g, name, x):
    g.add("Div", name, g.add("Add", g.add("Abs", g.partner(x)), g.leaf(np.float32(0.5))))


@rule()
def power(g, name, x):
    g.add("Pow", name, g.leaf(np.float32(g.pick(1, 2, 3))))


@rule()
def clip(g, name, x):
    low, high = g.leaf(np.float32(g.pick(0, -1))), g.leaf(np.float32(g.pick(6, 0.5)))
    g.add("Clip", name, g.pick(low, low, ""), high, exact=True)


@rule(2)
def choose(g, name, x):
    other = g.partner(x)
    if {name, other} <= g.exact or np.abs(x - g.arrays[other]).min() > 1e-2:
        g.add("Where", g.add(g.pick("Less", "GreaterOrEqual"), name, other), name, g.partner(x))


@rule(2)
def integers(g, name, x):
    if name in g.exact:
        kind = g.pick(onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        whole = g.add("Cast", g.add("Mul", name, g.leaf(np.float32(8))), to=kind)
        operand = g.leaf(np.array(g.pick(-3, 2, 5), g.arrays[whole].dtype))
        g.add("Cast", g.add(g.pick("Mod", "Div", "Mul", "Max"), whole, operand), to=1)


@rule(4)
def transpose(g, name, x):
    g.add("Transpose", name, perm=g.rng.permutation(x.ndim).tolist(), exact=True)


@rule(4)
def reshape(g, name, x):
    if g.free and g.pick(True, True, False):  # as exporters do it: merge two axes by their measured sizes
        axis, measured = g.between(0, x.ndim - 1), g.add("Shape", name)
        before, after = (
            g.add("Slice", measured, g.ints([a]), g.ints([b])) for a, b in ((0, axis), (axis + 2, 9))
        )
        merged = g.add("Reshape", name, g.add("Concat", before, g.ints([-1]), after, axis=0), exact=True)
        if g.pick(True, False):
            g.add("Reshape", g.add("Tanh", merged), measured)
        return
    shape, left = [], x.size
    for n in x.shape[: g.between(0, x.ndim)]:
        shape, left = [*shape, n], left // n
    while left > 1 and len(shape) < 4:
        shape.append(g.pick(*(n for n in range(1, left + 1) if left % n == 0)))
        left //= shape[-1]
    g.add("Reshape", name, g.ints(shape + [-1] * (left > 1 or not shape)), exact=True)


@rule(2)
def slice_(g, name, x):
    axes = g.axes(x)[:2]
    spans = [(g.between(-n, n // 2), g.pick(n, -1, 99), g.pick(1, 1, 2)) for n in np.take(x.shape, axes)]
    starts, ends, steps = zip(*(g.pick(span, span, (-1, -99, g.pick(-1, -3))) for span in spans), strict=True)
    g.add("Slice", name, *map(g.ints, (starts, ends, axes, steps)), exact=True)


@rule(2)
def concat(g, name, x):
    axis = g.axis(x) % x.ndim
    rest = np.delete(x.shape, axis).tolist()
    alike = [
        other
        for other in g.tensors
        if g.arrays[other].ndim == x.ndim and np.delete(g.arrays[other].shape, axis).tolist() == rest
    ]
    g.add("Concat", name, *(g.pick(*alike) for _ in range(g.between(1, 3))), axis=axis, exact=True)


@rule()
def split(g, name, x):
    axis = g.axis(x)
    first = g.between(0, x.shape[axis])
    g.add("Split", name, g.ints([first, x.shape[axis] - first]), axis=axis, outputs=2, exact=True)


@rule()
def spread(g, name, x):
    if g.pick(True, False):
        g.add("Tile", name, g.ints([g.pick(1, 1, 2, 3) for _ in x.shape]), exact=True)
    else:
        shape = [g.pick(1, 3), *(g.pick(*SIZES[:7]) if n == 1 else 1 for n in x.shape)]
        g.add("Expand", name, g.ints(shape[g.pick(0, 1) :]), exact=True)


@rule(2)
def pad(g, name, x):
    mode = g.pick("constant", "constant", "edge", "reflect")
    pads = [min(g.pick(0, 0, 1, 2), n - 1) * (a >= x.ndim - 2) for a, n in enumerate(x.shape)]
    fill = g.leaf(np.float32(g.pick(0, 0, 1.5)))
    g.add("Pad", name, g.ints(pads + [g.pick(n, 0) for n in pads]), fill, mode=mode, exact=True)


@rule(2)
def gather(g, name, x):
    axis, op = g.axis(x), g.pick("Gather", "Gather", "GatherElements")
    shape = x.shape if op == "GatherElements" else g.pick((), (1,), (3,), (2, 5))
    indices = g.rng.integers(-x.shape[axis], x.shape[axis], shape)
    g.add(op, name, g.leaf(indices, g.pick(True, False)), axis=axis, exact=True)


@rule(3)
def reduce(g, name, x):
    op = "Reduce" + g.pick("Sum", "Mean", "Mean", "Max", "Min", "L1", "L2", "LogSumExp")
    g.reduce(op, name, g.axes(x), keepdims=g.pick(0, 1, 1))


@rule()
def order(g, name, x):
    axis = g.axis(x)
    if g.pick(True, False) and name in g.exact:
        g.add("Cast", g.add(g.pick("ArgMax", "ArgMin"), name, axis=axis), to=1)
    elif name in g.exact:
        g.add("TopK", name, g.ints([g.between(1, x.shape[axis])]), axis=axis, outputs=2, exact=True)
    else:
        g.add("CumSum", name, g.ints(axis), reverse=g.pick(0, 1), exclusive=g.pick(0, 1))


@rule(2)
def softmax(g, name, x):
    g.add(g.pick("Softmax", "Softmax", "LogSoftmax"), name, axis=g.pick(-1, g.axis(x)))


@rule(2)
def normalize(g, name, x):
    channels, epsilon = x.shape[1:2], g.leaf(np.float32(0.1))
    match g.between(0, 3):
        case 0:
            variance = g.leaf(g.rng.uniform(0.5, 2, channels).astype("f"))
            g.add("BatchNormalization", name, *(g.real(channels) for _ in range(3)), variance)
        case 1:
            g.add("InstanceNormalization", name, g.real(channels), g.real(channels), epsilon=0.1)
        case 2 if g.opset >= 17:
            axis = g.axis(x)
            g.add("LayerNormalization", name, g.real(x.shape[axis:]), axis=axis, epsilon=0.1)
        case _:
            axes = g.axes(x)
            centred = g.pick(name, g.add("Sub", name, g.reduce("ReduceMean", name, axes)))
            squares = g.reduce("ReduceMean", g.add("Mul", centred, centred), g.pick(axes, axes, [-1]))
            g.add("Div", centred, g.add("Sqrt", g.add("Add", squares, epsilon)))


@rule(4)
def matmul(g, name, x):
    depth = x.shape[-1]
    shape = (*g.pick((), (), x.shape[:-2]), depth, g.pick(*SIZES))
    g.add("MatMul", name, g.real(shape, depth**-0.5, g.pick(True, True, False)))


@rule()
def attention(g, name, x):
    count, depth = g.pick(*SIZES), x.shape[-1]
    keys = g.real((*x.shape[:-2], depth, count), depth**-0.5, g.pick(True, False, False))
    scores = g.add(g.pick("Mul", "Div"), g.add("MatMul", name, keys), g.leaf(np.float32(1.3)))
    if g.pick(True, False):
        scores = g.add("Add", scores, g.partner(g.arrays[scores]))
    values = g.real((*x.shape[:-2], count, g.pick(*SIZES)), constant=False)
    g.add("MatMul", g.add("Softmax", scores, axis=-1), values)


def window(g, x, dilate=True):
    size = [min(g.pick(1, 2, 3, 3, 5), n) for n in x.shape[2:]]
    attrs = {"kernel_shape": size, "strides": [g.pick(1, 1, 2, 3) for _ in size]}
    if dilate and g.rng.random() < 0.2:
        attrs["dilations"] = [
            g.pick(1, 2) if 2 * k <= n else 1 for k, n in zip(size, x.shape[2:], strict=True)
        ]
    return attrs | {"pads": [g.between(0, n // 2) for n in size * 2]}


@rule(6)
def conv(g, name, x):
    channels, attrs = x.shape[1], window(g, x)
    group = g.pick(1, 1, channels, *(n for n in (2, 3) if channels % n == 0))
    each = g.pick(1, 1, 2) if group > 1 else g.pick(*SIZES)
    op = g.pick("Conv", "Conv", "Conv", "ConvTranspose")
    shape = (each * group, channels // group) if op == "Conv" else (channels, each)
    scale = (channels // group * math.prod(attrs["kernel_shape"])) ** -0.5
    weights = g.real((*shape, *attrs["kernel_shape"]), scale, g.rng.random() < 0.9)
    g.add(op, name, weights, g.pick(g.real([each * group]), ""), group=group, **attrs)


@rule(3)
def pool(g, name, x):
    match g.between(0, 4):
        case 0:
            g.add(g.pick("GlobalAveragePool", "GlobalMaxPool"), name)
        case 1 | 2:
            g.add("MaxPool", name, ceil_mode=g.pick(0, 1), exact=True, **window(g, x, False))
        case _:
            g.add("AveragePool", name, count_include_pad=g.pick(0, 1), **window(g, x, False))


@rule()
def resize(g, name, x):
    scales = [1] * (x.ndim - 2) + [g.pick(0.5, 1.5, 2, 4), g.pick(1, 2)]
    mode, rule = g.pick("nearest", "linear", "cubic"), g.pick("half_pixel", "asymmetric")
    g.add("Resize", name, "", g.leaf(np.float32(scales)), mode=mode, coordinate_transformation_mode=rule)


def generate(seed, free=False):
    """A model, its inputs, and the outputs that ONNX Runtime gave."""
    g = Grower(seed, free)
    shape = [g.pick(*SIZES) for _ in range(g.pick(1, 2, 3, 3, 4, 4, 4, 4, 5))]
    while math.prod(shape) > MAX_ELEMENTS // 4:
        shape[np.argmax(shape)] //= 2
    g.tensors.append(g.real(shape, constant=False))
    length = g.between(2, 14)
    while len(g.nodes) < length:
        name = g.pick(*g.tensors[-g.pick(1, 1, 1, 3, 99) :])
        try:
            g.pick(*RULES)(g, name, g.arrays[name])
        except Exception:  # the proposal does not suit this tensor
            continue
    read = {name for node in g.nodes for name in node.input}
    made = [name for node in g.nodes for name in node.output]
    outputs = [name for name in made if name not in read or g.rng.random() < 0.1]
    inputs, constants = ([name for name in names if name in read] for names in (g.inputs, g.constants))
    model = g.model(g.nodes, inputs, outputs, constants)
    return model, {name: g.arrays[name] for name in inputs}, [g.arrays[name] for name in outputs]


def compare(target, model, inputs, expected):
    for result, wanted in zip(cc.compile(model, target).run(inputs), expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(result, wanted, 0, 3e-4 * max(np.abs(wanted).max(), 1))


def compare_free(target, seed, draws=5):
    """Frees some sizes, and runs one module at several. Gives how many were valid, and the programs made."""
    model, inputs, _ = generate(seed, free=True)
    rng, first = np.random.default_rng(seed), next(iter(inputs.values())).shape
    freed = {n for n in first if n > 1 and rng.random() < 0.7} or {max(first)}
    for port in model.graph.input:
        for axis in port.type.tensor_type.shape.dim:
            if axis.dim_value in freed:
                axis.dim_param = f"n{axis.dim_value}"
    module, theirs, valid = cc.compile(model, target), onnx_runtime(model), 0
    for draw in range(draws):
        sizes = {
            n: int(rng.choice([n, 0, 1, n + 1, 2 * n, rng.integers(2, 20)])) if draw else n for n in freed
        }
        feed = {name: np.resize(x, [sizes.get(n, n) for n in x.shape]) for name, x in inputs.items()}
        try:
            # ONNX Runtime can crash on an empty tensor, and lets some invalid sizes through.
            expected = cc.read(model, shapes={name: x.shape for name, x in feed.items()}).evaluate(feed)
            expected = expected if 0 in sizes.values() else theirs(feed)
        except Exception:
            with contextlib.suppress(cc.InputError):
                module.run(feed)
            continue
        for result, wanted in zip(module.run(feed), expected, strict=True):
            if not wanted.size and any(node.op_type == "Reshape" for node in model.graph.node):
                result = result.reshape(wanted.shape)  # beside a 0, a -1 could be anything
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), sizes
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(result, wanted, 0, 3e-4 * scale, err_msg=str(sizes))
        valid += 1
    return valid, module


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each graph that fails")
    parser.add_argument("--free", action="store_true", help="free some sizes, and run at several")
    options = parser.parse_args()
    failures = 0
    seeds = range(options.first, options.first + options.count)
    for seed, target in itertools.product(seeds, options.targets):
        if target == options.targets[0]:
            case = generate(seed, options.free)
        try:
            compare_free(target, seed) if options.free else compare(target, *case)
        except Exception as error:
            failures += 1
            print(f"seed {seed} on {target}: {' '.join(repr(error).split())[:300]}", flush=True)
            if options.show:
                print(*map(helper.printable_node, case[0].graph.node), sep="\n")
    print(f"{options.count} graphs from seed {options.first} on {options.targets}: {failures} failed")
    sys.exit(bool(failures))
