"""Each ONNX operator alone, at a size that models use, against ONNX Runtime. The worst come first.

    python benchmarks/operators.py [REGEX] [--threads N] [--target TARGET]

A result is checked before it is timed. A ratio is ONNX Runtime's time over ours. Operators that have no
case here, or no kernel in ONNX Runtime, are listed at the end.
"""

import argparse
import re
from functools import partial

import common
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import core_compiler as cc
from core_sdk.onnx.coverage import table

rng = np.random.default_rng(0)
OPSETS = (21, 22, 24, onnx.defs.onnx_opset_version())


def real(*shape):
    return rng.standard_normal(shape, np.float32)


def whole(stop, *shape, dtype=np.int64):
    return rng.integers(0, stop, shape, dtype)


def boxes(*shape, side):
    corners = rng.random((*shape, 2), np.float32) * side
    return np.concatenate([corners, corners + rng.random(corners.shape, np.float32) * side / 4], -1)


SHAPE = (128, 4000)
INPUTS = {
    **{name: real(*SHAPE) for name in "ab"},
    **{name: whole(1000, *SHAPE, dtype=np.int32) + 1 for name in "ij"},
    **{name: real(*SHAPE) > 0 for name in "pq"},
    **{name: whole(256, *SHAPE, dtype=np.uint8) for name in "uv"},
    "unit": rng.uniform(0.01, 0.99, SHAPE).astype("f"),
    "large": rng.uniform(1, 9, SHAPE).astype("f"),
    "places": whole(4000, *SHAPE),
    "labels": whole(4000, 128),
    "pairs": whole(128, 20000, 2),
    "rows": rng.permutation(128)[:, None],
    "keep": real(128) > 0,
    "image": real(1, 64, 56, 56),
    "bytes": whole(256, 1, 64, 56, 56, dtype=np.uint8),
    "feature": real(1, 256, 40, 40),
    "columns": real(1, 64 * 4, 28 * 28),
    "grid": rng.uniform(-1, 1, (1, 56, 56, 2)).astype("f"),
    "offsets": real(1, 18, 54, 54),
    "theta": real(8, 2, 3),
    "tall": real(2000, 512),
    "logits": real(4, 50257),
    "squares": real(1000, 4, 4),
    "sequence": real(32, 4, 128),
    "heads": real(1, 8, 128, 64),
    "signal": real(1, 16000, 1),
    "frames": real(100, 512, 1),
    "boxes": boxes(1, 100_000, side=600),
    "scores": rng.random((1, 80, 100_000), np.float32),
    "rois": boxes(300, side=32),
}
CONSTANTS = {
    **{f"at{n}": np.int64([n]) for n in (0, 1, 2, 40, 100, 4000)},
    "axis0": np.int64(0),
    "axis1": np.int64(1),
    "hop": np.int64(160),
    "depth": np.int64(1000),
    "half": np.float32(0.5),
    "nearly": np.float32(0.999),
    "power": np.float32(1.7),
    "off_on": real(2),
    "zero": np.uint8(128),
    "none": np.int8(0),
    "step": np.float32(0.02),
    "wide": np.float32(20),
    "gain": real(4000),
    "channels": np.abs(real(64)) + 1,
    "slopes": real(64, 1, 1),
    "window": real(400),
    "weights": real(4000, 256),
    "filters": real(64, 64, 3, 3),
    "turns": real(1, 128, 32),
    **{f"gates{n}": real(1, 128 * n, 128) / 12 for n in (1, 3, 4)},
    "weights8": whole(64, 4000, 256, dtype=np.int8),
    "filters8": whole(64, 64, 64, 3, 3, dtype=np.int8),
    "twice": np.float32([1, 1, 2, 2]),
    "flat": np.int64([-1]),
    "copies": np.int64([2, 2]),
    "spread": np.int64([4, *SHAPE]),
    "sides": np.int64([56, 56]),
    "crop": np.int64([100, 3000]),
    "pads": np.int64([0, 0, 2, 2] * 2),
    "picture": np.int64([8, 3, 128, 128]),
    "firsts": np.zeros(300, np.int64),
    "lengths": whole(32, 4) + 1,
}
"""Lines of nodes name these and the inputs. `{}` stands for each of the operators before the colon."""
CASES = """
Abs Neg Relu Sign Ceil Floor Round Exp Expm1 Erf Sigmoid Tanh Sin Cos Tan Atan Sinh Cosh Asinh: {}(a)
Celu Elu Selu Gelu HardSigmoid HardSwish LeakyRelu Mish Softplus Softsign Swish ThresholdedRelu: {}(a)
Shrink IsNaN IsInf Identity Dropout Transpose Flatten Softmax LogSoftmax Hardmax Trilu EyeLike: {}(a)
Shape Size LogCumSumExp: {}(a)
Asin Acos Atanh: {}(unit)
Log Log1p Sqrt Reciprocal Acosh: {}(large)
Add Sub Mul Div Min Max Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual: {}(a, b)
BitwiseAnd BitwiseOr BitwiseXor Mod Div: {}(i, j)
And Or Xor: {}(p, q)
Not NonZero: {}(p)
BitwiseNot: {}(i)
ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare: {}(large, at1)
ReduceLogSum ReduceLogSumExp: {}(large, at1)
ReduceSum ReduceMax: {}(a, at0)
ArgMax ArgMin LpNormalization: {}<axis=1>(a)
ArgMax Softmax: {}<axis=1>(image)
CumSum CumProd: {}(tall, axis0); {}(a, axis1)
LayerNormalization RMSNormalization: {}(a, gain)
InstanceNormalization: {}(image, channels, channels)
GroupNormalization: {}<num_groups=8>(image, channels, channels)
BatchNormalization: {}(image, channels, channels, channels, channels)
GlobalAveragePool GlobalMaxPool GlobalLpPool MeanVarianceNormalization: {}(image)
MaxPool AveragePool LpPool: {}<kernel_shape=[3,3], strides=[2,2]>(image)
MaxPool AveragePool: {}<kernel_shape=[5,5], pads=[2,2,2,2]>(feature)
MaxPool: {}<kernel_shape=[13,13], pads=[6,6,6,6]>(feature)
Conv ConvTranspose: {}(image, filters); {}<strides=[2,2]>(image, filters)
DepthToSpace SpaceToDepth: {}<blocksize=2>(image)
Resize: {}(image, , twice); {}<mode="linear">(image, , twice); {}<mode="cubic">(image, , twice)
Gather: {}<axis=1>(a, labels); {}(a, rows)
MatMul Gemm: {}(a, weights)
NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss: {}(a, labels)
: Pow(large, power); Where(p, a, b); Clip(a, half, power); PRelu(image, slopes); Cast<to=10>(a)
: CastLike(a, i); BitShift<direction="LEFT">(u, v); LRN<size=5>(image); Det(squares); Unique(tall)
: Einsum<equation="bhqd,bhkd->bhqk">(heads, heads); Attention(heads, heads, heads)
: RotaryEmbedding(heads, turns, turns); RNN<hidden_size=128>(sequence, gates1, gates1)
: GRU<hidden_size=128>(sequence, gates3, gates3); LSTM<hidden_size=128>(sequence, gates4, gates4)
: Concat<axis=1>(a, b); Slice(a, at100, at4000, at1, at2); Split<axis=1, num_outputs=1>(a); Tile(a, copies)
: Reshape(a, flat); Unsqueeze(a, at0); Squeeze(image, at0); Expand(a, spread); CenterCropPad(a, crop)
: Pad(image, pads); Pad<mode="reflect">(image, pads); ReverseSequence(sequence, lengths)
: GatherElements<axis=1>(a, places); GatherND(a, pairs); ScatterND(a, rows, b); OneHot(labels, depth, off_on)
: ScatterElements<axis=1, reduction="add">(a, places, b); Compress<axis=0>(a, keep); TopK(logits, at40)
: NonMaxSuppression(boxes, scores, at100, half, nearly); GridSample(image, grid); AffineGrid(theta, picture)
: RoiAlign<output_height=7, output_width=7>(feature, rois, firsts); DeformConv(image, filters, offsets)
: Col2Im<strides=[2,2]>(columns, sides, copies); DFT(frames); STFT(signal, hop, window)
: QuantizeLinear(a, step, zero); DequantizeLinear(u, step, zero); DynamicQuantizeLinear(a)
: MatMulInteger(u, weights8); QLinearMatMul(u, step, zero, weights8, step, none, wide, zero)
: ConvInteger(bytes, filters8); QLinearConv(bytes, step, zero, filters8, step, none, wide, zero)
"""


def nodes():
    for line in CASES.strip().splitlines():
        names, texts = line.split(": ")
        yield from (text.replace("{}", name) for name in names.split() or [""] for text in texts.split("; "))


def model_of(text):
    """The model of one node, and its inputs."""
    (node,) = onnx.parser.parse_graph(f"g () => () {{ y = {text} }}").node
    opset = next((n for n in OPSETS if onnx.defs.has(node.op_type, n)), onnx.defs.onnx_opset_version())
    node.output.extend(f"y{n}" for n in range(1, onnx.defs.get_schema(node.op_type, opset).min_output))
    inputs = {name: INPUTS[name] for name in node.input if name in INPUTS}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    constants = [numpy_helper.from_array(np.asarray(CONSTANTS[x]), x) for x in {*node.input} & {*CONSTANTS}]
    graph = helper.make_graph(
        [node], "g", ports, list(map(helper.make_empty_tensor_value_info, node.output)), constants
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), inputs


def agrees(results, expected):
    """Quantised results may be a step apart."""
    return all(
        x.shape == y.shape and np.allclose(x * 1.0, y * 1.0, 0, tolerance, equal_nan=True)
        for x, y in zip(results, expected, strict=True)
        for tolerance in [
            1e-3 * np.abs(y[np.isfinite(y)]).max(initial=0) if y.dtype.kind == "f" else y.dtype == np.uint8
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--check", action="store_true", help="check the results, and time nothing")
    args = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = args.threads, 4
    common.PARK = 0 if args.threads == 1 else common.PARK
    rows, peerless, wrong = [], [], []
    for text in filter(re.compile(args.match).search, nodes()):
        model, inputs = model_of(text)
        try:
            theirs = partial(
                onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, inputs
            )
        except Exception:  # it has a class for each cause, with no base of their own
            peerless.append(text)
            continue
        ours = partial(cc.compile(model, f"{args.target} -num-cores={args.threads}").run, inputs)
        if not agrees(ours(), theirs()):
            wrong.append(text)
        elif not args.check:
            times = common.race({"ours": ours, "theirs": theirs}, rounds=2, seconds=0.015)
            rows.append((times["theirs"] / times["ours"], text, times["ours"] * 1e3, times["theirs"] * 1e3))
    print("| Node | Ours, ms | ONNX Runtime | Ratio |\n|---|---|---|---|")
    for ratio, text, ours, theirs in sorted(rows):
        print(f"| `{text}` | {ours:.3g} | {theirs:.3g} | {ratio:.2f}x |")
    untried = set(re.findall(r"(?m)^\| (\w+) \| [le]", table())) - {re.match(r"\w+", x)[0] for x in nodes()}
    print(f"\nNot run by ONNX Runtime: {', '.join(peerless)}\n\nWith no case: {', '.join(sorted(untried))}")
    if wrong:
        raise SystemExit(f"\nThese differ from ONNX Runtime: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
