"""One compile serves every size."""

import copy
import pickle

import numpy as np
import pytest
from frontend import random_graphs
from frontend.models import TARGETS, assert_close, check, model_of, onnx_runtime, real

import core_compiler as cc
from core_compiler import ops
from core_sdk.conformance import free

NUMBERS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "three": [3],
    "minus": [-1],
    "far": [2**63 - 1],
    "first": 0,
    "second": 1,
}
TOKENS = {
    "positions": """s = Shape(x) n = Gather(s, second) i = Range(first, n, second)
        p = Gather(table, i) y = Add(x, p)""",
    "a table cut to length": "s = Shape(x) n = Slice(s, one, two) p = Slice(table, zero, n) y = Add(x, p)",
    "rows joined for a product": """s = Shape(x) width = Slice(s, two, three)
        flat = Concat<axis=0>(minus, width) a = Reshape(x, flat)
        b = Gemm(a, w) c = Relu(b) y = Reshape(c, s)""",
    "differences": "a = Slice(x, one, far, one) b = Slice(x, zero, minus, one) y = Sub(a, b)",
    "a causal mask": """t = Transpose<perm=[0,2,1]>(x) scores = MatMul(x, t) s = Shape(scores)
        ones = ConstantOfShape<value = float[1] {-99}>(s) mask = Trilu(ones, second)
        a = Add(scores, mask) b = Softmax(a) y = MatMul(b, x)""",
    "the mean and the last": """a = ReduceMean(x, one) b = Slice(x, minus, far, one)
        y = Concat<axis=1>(a, x, b)""",
    "the best": "v, i = TopK<axis=1>(x, one) y = Cast<to=1>(i)",
}
IMAGES = {
    "same padding with a stride": 'y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)',
    "no padding": "a = Conv(x, w) y = GlobalAveragePool(a)",
    "pools": """a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)
        y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(a)""",
    "down and up": """a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w) s = Shape(x)
        b = Resize<mode="linear">(a, "", "", s) y = Concat<axis=1>(b, x)""",
    "scales": 'a = Resize(x, "", doubled) y = Resize<mode="linear">(a, "", third)',
    "transposed": "a = ConvTranspose<strides=[2,2]>(x, w) y = InstanceNormalization(a, g, g)",
    "reflected": 'y = Pad<mode="reflect">(x, pads)',
}


@pytest.mark.parametrize("name", TOKENS)
def test_sizes_derived_from_a_batch_and_a_length(name):
    feeds = [{"x": real(*shape, 8)} for shape in ((2, 5), (1, 1), (8, 40), (3, 2))]
    constants = {"table": real(40, 8), "w": real(8, 8), **NUMBERS}
    module = check(TOKENS[name], feeds, free={"x": ("b", "n", 8)}, **constants)
    assert len(module.modules) == 1
    if name == "rows joined for a product":
        assert "matmul(float32[b, n, 8]" in module.explain()


@pytest.mark.parametrize("name", IMAGES)
def test_sizes_derived_from_a_height_and_a_width(name):
    feeds = [{"x": real(1, 4, *shape)} for shape in ((9, 12), (3, 4), (40, 17))]
    scales = {"doubled": [1.0, 1, 2, 2], "third": [1, 1, 1 / 3, 0.7], "pads": [0, 0, 2, 1, 0, 0, 1, 2]}
    module = check(IMAGES[name], feeds, free={"x": (1, 4, "h", "w")}, w=real(4, 4, 3, 3), g=real(4), **scales)
    assert len(module.modules) == 1


@pytest.mark.parametrize(("target", "seeds"), [("llvm", range(16)), ("opencl", range(2))])
def test_random_graphs(target, seeds):
    assert sum(random_graphs.compare_free(target, seed)[0] for seed in seeds) > len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_many_random_graphs(target):
    assert sum(random_graphs.compare_free(target, seed)[0] for seed in range(100, 400)) > 600


@pytest.mark.parametrize("rank", [1, 9])
def test_the_schedules_that_lose_dispatch_are_right_too(rank):
    target = cc.Target.parse("llvm")
    assert free.check(target, target.registry.device(target), rank) is None


def text_model():
    inputs = {"x": real(1, 1, 8), "mask": real(1, 1, 1)}
    free = {"x": ("batch", "length", 8), "mask": ("batch", "length", 1)}
    return model_of("a = MatMul(x, w) y = Mul(a, mask)", inputs, free=free, w=real(8, 8))


def tokens(batch, length):
    return {"x": real(batch, length, 8), "mask": real(batch, length, 1)}


def test_few_compiles_lead_from_the_least_input_to_a_large_one():
    module = cc.compile(text_model())
    for batch, length in [(1, 1), (1, 9), (2, 33), (4, 130), (9, 200), (32, 511), (64, 512), (1, 3)]:
        assert_close(module.run(tokens(batch, length)), onnx_runtime(text_model())(tokens(batch, length)))
    assert len(module.modules) == 3


@pytest.mark.parametrize("limits", [{"batch": 4, "length": 20}, {"x": (4, 20, 8)}])
def test_limits_give_one_program_and_are_held_to(limits, tmp_path):
    module = cc.compile(text_model(), limits=limits)
    assert module.program.plan.inputs[0].shape == (4, 20, 8)
    module.save(tmp_path / "m.ccm")
    for each in (module, cc.load(tmp_path / "m.ccm")):
        assert_close(each.run(tokens(3, 20)), onnx_runtime(text_model())(tokens(3, 20)))
        with pytest.raises(cc.InputError, match=r"21.*limit"):
            each.run(tokens(1, 21))
    assert len(module.modules) == 1


def test_a_size_is_fixed_by_its_name():
    module = cc.compile(text_model(), shapes={"batch": 2}, limits={"length": 9})
    assert [x.shape for x in module.inputs] == [(2, -1, 8), (2, -1, 1)]
    for options in ({"shapes": {"bach": 2}}, {"limits": {"bach": 2}}):
        with pytest.raises(cc.InputError, match=r"no free size 'bach'\. Did you mean 'batch'"):
            cc.compile(text_model(), **options)


def test_sizes_that_disagree_spread_or_are_an_input_error():
    module, feed = cc.compile(text_model()), tokens(2, 5)
    module.run(feed)
    spreading = feed | {"mask": real(1, 5, 1)}
    assert_close(module.run(spreading), onnx_runtime(text_model())(spreading))
    with pytest.raises(cc.InputError, match=r"\[2, 4, 1\].*do not broadcast"):
        module.run(feed | {"mask": real(2, 4, 1)})


def test_sizes_with_no_names_are_found_to_be_equal():
    module = check(
        "y = Add(a, b)", [{"a": real(n), "b": real(n)} for n in (3, 9)], free={"a": [None], "b": [None]}
    )
    assert [len(x.program.plan.given) for x in module.modules.values()] == [1]


def test_an_op_that_needs_a_size_is_named_and_leaves_the_others_free():
    feeds = [{"x": real(*shape)} for shape in ((2, 3), (2, 7), (3, 7))]
    module = check("y = SplitToSequence(x)", feeds, free={"x": ("rows", "columns")})
    assert len(module.modules) == 2
    assert "compiled for each value of 'rows': node 'y' (SplitToSequence) needs" in module.explain()


def test_a_counted_size_outgrows_its_first_limit():
    text = "total = ReduceSum<keepdims=0>(lengths) i = Range(first, total, second) y = Mul(i, i)"
    feeds = [{"lengths": np.int64([n, 3])} for n in (5, 0, 900, 5000, 7000, 1)]
    assert len(check(text, feeds, **NUMBERS).modules) == 1


def test_the_missing_shape_error_is_short():
    free = {f"past_key_values_{n}": ("batch", "past") for n in range(60)}
    model = model_of("y = Identity(x)", dict.fromkeys(["x", *free], real(1, 2)), free=free)
    with pytest.raises(cc.InputError, match="57 more") as caught:
        cc.lower(model)
    assert len(str(caught.value)) < 400


def test_a_strangers_op_and_schedule_for_ints_stay_right():
    @cc.op
    def mirrored_sums(x):
        rows, length = x.shape
        return cc.Compute(
            (rows,), lambda i, r: x[i, r] * (length - r).cast("float32"), cc.Reduction("sum", (length,))
        )

    @cc.schedule("by.ints")
    def by_ints(k, w):
        (x,), weighted = w.inputs, w.op == "mirrored_sums"
        for (i,) in k.parallel(x.shape[0]):
            total = k.register(0.0)
            for r in range(x.shape[1]):
                k.set(total, total + x[i, r] * float(x.shape[1] - r if weighted else 1))
            w.store(k, (i, 0)[: len(w.shape)], total)

    class Stranger:
        CORE_API = (1, 1)

        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy(op, "odd", by_ints) for op in ("reduce", "mirrored_sums")]

    graph = cc.Graph()
    x = ops.exp(graph.input("x", (cc.Size.free("rows", 5), cc.Size.free("length", 9))))
    graph.output("sums", ops.reduce(x, kind="sum", axes=[1]))
    graph.output("mirrored", mirrored_sums(x))
    module = cc.compile(graph, "llvm -device=odd", registry=cc.Registry(Stranger()))
    for shape in ((5, 9), (2, 4), (3, 0)):
        powers = np.exp(real(*shape))
        expected = [powers.sum(1, keepdims=True), powers @ np.arange(shape[1], 0, -1, np.float32)]
        assert_close(module.run({"x": real(*shape)}), expected)
    assert (
        "runs by.ints" in module.explain()
        and "refused: it needs the value of the free size" in module.explain()
    )


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("shapes", [{}, {"batch": 1, "length": 3}])
def test_a_module_can_be_copied_and_go_on_compiling(twin, shapes):
    module = cc.compile(text_model(), shapes=shapes)
    module.run(tokens(1, 3))
    for feed in [tokens(1, 3), *[tokens(4, 2)] * (not shapes)]:
        assert_close(twin(module).run(feed), onnx_runtime(text_model())(feed))
