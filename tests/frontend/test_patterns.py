"""Spelt-out layers are recognised, near misses are not, and both give ONNX Runtime's results."""

import numpy as np
import pytest
from frontend.models import TARGETS, check, fused_ops, real

NUMBERS = {"one": 1.0, "two": 2.0, "half": 0.5, "root": 2**0.5, "tiny": 1e-5, "zero": 0.0}
AXES = {"last": [-1], "first": [0]}
VARIANCE = "m = ReduceMean(x, last) c = Sub(x, m) s = Pow(c, two) v = ReduceMean(s, last) "
SQUARES = "s = Mul(x, x) v = ReduceMean(s, last) "
ROOT = "e = Add(v, tiny) r = Sqrt(e) "
GATE = "d = Div(x, root) e = Erf(d) g = Add(e, one) "
SHIFTED = "m = ReduceMax(x, last) c = Sub(x, m) e = Exp(c) s = ReduceSum(e, last) "


@pytest.mark.parametrize(
    ("text", "op", "found"),
    [
        (VARIANCE + ROOT + "y = Div(c, r)", "normalize", True),
        (VARIANCE + ROOT + "i = Reciprocal(r) y = Mul(i, c)", "normalize", True),
        (SQUARES + ROOT + "i = Div(one, r) y = Mul(x, i)", "normalize", True),
        (VARIANCE.replace("x, last", "x, first") + ROOT + "y = Div(c, r)", "sub", True),
        (VARIANCE + ROOT + "y = Div(x, r)", "normalize", False),
        (VARIANCE.replace("Mean(s", "Sum(s") + ROOT + "y = Div(c, r)", "normalize", False),
        (GATE + "p = Mul(x, g) y = Mul(p, half)", "gelu", True),
        (GATE + "p = Mul(half, g) y = Mul(x, p)", "gelu", True),
        (GATE + "p = Mul(x, half) y = Mul(p, g)", "gelu", True),
        (GATE + "y = Mul(x, g)", "gelu", False),
        (GATE.replace("root", "two") + "p = Mul(x, g) y = Mul(p, half)", "gelu", False),
        (SHIFTED + "y = Div(e, s)", "softmax", True),
        (SHIFTED + "l = Log(s) y = Sub(c, l)", "softmax", True),
        (SHIFTED + "y = Div(c, s)", "softmax", False),
    ],
)  # fmt: skip
def test_formulas(text, op, found):
    assert (op in fused_ops(check(text, {"x": real(5, 24)}, **NUMBERS, **AXES))) == found


OLD = "p = MatMul(q, k) s = Div(p, root) b = Add(s, mask) w = Softmax(b) "
NEW = "a = Mul(q, half) c = Mul(k, half) p = MatMul(a, c) b = Add(mask, p) w = Softmax(b) "
GUARD = "bad = IsNaN(w) safe = Where(bad, zero, w) y = MatMul(safe, v)"


def heads():
    return {"q": real(2, 3, 5, 8), "k": real(2, 3, 8, 7), "v": real(2, 3, 7, 4), "mask": real(2, 1, 5, 7)}


@pytest.mark.parametrize(
    ("text", "outputs", "found"),
    [
        (OLD + "y = MatMul(w, v)", "y", True),
        (NEW + GUARD, "y", True),
        ("p = MatMul(q, k) b = Add(p, mask) s = Mul(b, half) w = Softmax(s) y = MatMul(w, v)", "y", True),
        ("t = Transpose<perm=[0,1,3,2]>(k) y = Attention(q, t, v, mask)", "y", True),
        (OLD + "y = MatMul(w, v)", "y w", False),
        (OLD.replace("Softmax", "Softmax<axis=2>") + "y = MatMul(w, v)", "y", False),
    ],
)  # fmt: skip
def test_attention(text, outputs, found):
    inputs = heads() | {"mask": real(2, 3, 5, 7)}
    assert ("attention" in fused_ops(check(text, inputs, outputs, 23, **NUMBERS))) == found


def test_the_guard_of_attention_zeroes_masked_rows_and_keeps_other_nans():
    inputs = heads()
    inputs["mask"][0, 0, 2] = -np.inf
    inputs["v"][1, 0, 3, 1] = np.nan
    (y,) = check(NEW + GUARD, inputs, **NUMBERS).run(inputs)
    assert not y[0, :, 2].any()
    assert np.isnan(y).sum() == 5


def test_a_gpu_runs_sibling_products_as_one():
    text = " ".join(f"p{n} = MatMul(x, w{n}) s{n} = Add(p{n}, b{n}) y{n} = Transpose(s{n})" for n in range(3))
    constants = {f"w{n}": real(16, 8 + n) for n in range(3)} | {f"b{n}": real(8 + n) for n in range(3)}
    module = check(text, {"x": real(2, 5, 16)}, "y0 y1 y2", target="opencl", **constants)
    assert fused_ops(module).count("matmul") == 1


LAYER = """q = MatMul(x, w) r = Reshape(q, heads) t = Transpose<perm=[0,2,1,3]>(r)
    h = Reshape(x, heads) k = Transpose<perm=[0,2,3,1]>(h) v = Transpose<perm=[0,2,1,3]>(h)
    p = MatMul(t, k) b = Add(p, mask) s = Softmax(b) a = MatMul(s, v)
    u = Transpose<perm=[0,2,1,3]>(a) m = Reshape(u, merged) e = Add(m, x)
    n = LayerNormalization(e, gain) f = MatMul(n, w) z = Add(f, e) """


@pytest.mark.parametrize(
    ("text", "outputs", "rows"),
    [
        ("y = Gather<axis=1>(z, final)", "y", [1, 1]),
        ("y = Slice(z, start, stop, tokens)", "y", [3, 3]),
        ("y = Slice(z, start, stop, tokens)", "y e", [3, 7]),
        ("y = Slice(z, start, stop, tokens) first = Gather<axis=1>(z, final)", "y first", [7, 7]),
        ("y = Slice(z, start, stop, last)", "y", [7, 7]),
    ],
)
def test_only_the_rows_that_are_read_are_computed(text, outputs, rows):
    indices = {"final": -1, "start": [2], "stop": [5], "tokens": [1], "last": [-1]}
    constants = {"w": real(8, 8), "gain": real(8), "heads": [2, 7, 2, 4], "merged": [2, 7, 8], **indices}
    module = check(LAYER + text, {"x": real(2, 7, 8), "mask": real(7, 7)}, outputs, **constants)
    products = (x.flops for x in module.program.report.groups if "matmul" in x.ops)
    assert sorted(products) == [2 * n * 8 * 8 * 2 for n in rows]


def test_layer_normalisation_of_an_image_as_tokens_stays_one_kernel():
    text = "c = Conv(x, w) t = Transpose<perm=[0, 2, 1]>(c) y = LayerNormalization(t, gain)"
    module = check(text, {"x": real(2, 12, 9)}, w=real(16, 12, 3), gain=real(16))
    assert "normalize" in fused_ops(module) and "reduce" not in fused_ops(module)


@pytest.mark.parametrize("target", [*TARGETS, "opencl -schedules=gpu"])
@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("n = InstanceNormalization(c, gain, shift)", 21),
        ("n = GroupNormalization<num_groups=3>(c, gain, shift)", 21),
        ("g = Reshape(c, groups) i = InstanceNormalization(g, three, three) n = Reshape(i, image)", 17),
    ],
)
def test_group_normalisation_stays_channels_last(text, opset, target):
    constants = {"w": real(12, 12, 1, 1), "gain": real(12), "shift": real(12) + 5, "three": real(3)}
    shapes = {"groups": [2, 3, -1], "image": [2, 12, 5, 7]}
    text = f"b = Conv(x, w, shift) c = Relu(b) {text} y = Conv(n, w)"
    module = check(text, {"x": real(2, 12, 5, 7)}, "y", opset, target=target, **constants, **shapes)
    assert fused_ops(module).count("transpose") == 2
