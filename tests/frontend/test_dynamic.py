"""Free sizes, inputs that act as shapes, sizes that depend on data, and control flow."""

import gc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from frontend.models import TARGETS, assert_close, check, model_of, onnx_runtime, real

import core_compiler as cc
from core_compiler.lowering.planning import Weight

DENSE = {"text": "h = MatMul(x, w) y = Relu(h)", "free": {"x": ("n", 64)}, "w": real(64, 512)}


def dense(*rows):
    return check(inputs=[{"x": real(n, 64)} for n in rows], **DENSE)


def test_limits_grow_by_leaps():
    assert len(dense(3, 5, 3, 0, 8).modules) == 1
    assert len(dense(1, 2, 9, 64, 7, 1).modules) == 3


def test_the_programs_that_are_held_are_bounded():
    module = dense(1)
    module.capacity = 2
    for rows in (2, 1, 9, 70, 1):
        assert module.run({"x": real(rows, 64)})[0].shape == (rows, 512)
    assert sorted(x.program.plan.inputs[0].shape[0] for x in module.modules.values()) == [64, 512]


def test_weights_are_packed_held_and_saved_once(monkeypatch, tmp_path):
    packed, write = [], Weight.write
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Weight, "write", lambda *both: (packed.append(None), write(*both)))
    for _ in ("compiled", "from the disk cache"):
        module = first = second = None
        gc.collect()
        module = check(inputs=[{"x": real(n, 64)} for n in (50, 192)], **DENSE | {"w": real(64, 512, seed=7)})
        first, second = (x.program.constants for x in module.modules.values())
        assert len(packed) == len(first) == 1
        assert first[0] is second[0]
    module.save(tmp_path / "m.ccm")
    assert sum("constants" in name for name in zipfile.ZipFile(tmp_path / "m.ccm").namelist()) == 1


def test_weights_that_differ_are_not_shared():
    text = "a = MatMul(x, v) b = MatMul(a, w) t = Transpose(w) y = MatMul(b, t)"
    check(
        text,
        [{"x": real(n, 32)} for n in (8, 9)],
        free={"x": ("n", 32)},
        v=real(32, 32),
        w=real(32, 32, seed=1),
    )


def test_a_saved_module_takes_any_size_within_its_limits(tmp_path):
    module = dense(3)
    module.prepare({"n": 20})
    module.save(tmp_path / "m.ccm")
    loaded = cc.load(tmp_path / "m.ccm")
    for rows in (0, 3, 5, 64):
        assert_close(loaded.run({"x": real(rows, 64)}), module.run({"x": real(rows, 64)}), 0)
    with pytest.raises(cc.InputError, match=r"given 'x' of shape \[65, 64\].*holds.*n <= 8.*n <= 64.*limits"):
        loaded.run({"x": real(65, 64)})


def test_what_needs_one_program_says_how_to_get_one(tmp_path):
    model = model_of(inputs={"x": real(1, 64)}, **DENSE)
    module = cc.compile(model, "llvm")
    for action in (lambda: module.program, lambda: module.save(tmp_path / "m"), lambda: cc.read(model)):
        with pytest.raises(cc.Error, match=r"'x' has shape \(n, 64\).*shapes="):
            action()
    assert cc.compile(model, "llvm", shapes={"x": (2, 64)}).program.plan.outputs[0].shape == (2, 512)


def test_threads_share_a_module():
    module, sizes = dense(1), [1, 2, 3] * 8
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: module.run({"x": real(n, 64)}), sizes)
    for rows, result in zip(sizes, results, strict=True):
        assert_close(result, [np.maximum(real(rows, 64) @ DENSE["w"], 0)])


def test_inputs_that_act_as_shapes(tmp_path):
    feeds = [{"x": real(4, 6), "s": np.int64(s)} for s in ([2, 12], [-1, 3], [2, 12])]
    module = check("h = Tanh(x) y = Reshape(h, s)", feeds)
    assert len(module.modules) == 2
    with pytest.raises(cc.ModelError, match=r"node 'y'.*24 elements"):
        module.run({"x": real(4, 6), "s": [5, 5]})
    module.save(tmp_path / "m.ccm")
    with pytest.raises(cc.InputError, match=r"node 'y'.*\[3, 8\].*holds.*\[2, 12\]"):
        cc.load(tmp_path / "m.ccm").run({"x": real(4, 6), "s": [3, 8]})


PICK = "mask = Greater(s, t) found = NonZero(mask) i = Squeeze(found, zero) rows = Gather(x, i) "
AFTER_PICKING = {
    "elementwise": "a = Mul(rows, rows) y = Add(a, row)",
    "reductions": "a = ReduceMax(rows, zero) b = ReduceSum(rows, zero) y = Max(a, b)",
    "sums": "y = CumSum(rows, nought)",
    "rows": "a = MatMul(rows, w) b = Softmax(a) y = ReduceMean<keepdims=0>(b, one)",
    "no bias": 'y = Gemm(rows, w, "")',
    "concat": "a = Concat<axis=0>(rows, x, rows) y = Concat<axis=1>(a, a)",
    "views": "a = Transpose(rows) b = Unsqueeze(a, zero) y = Slice(b, one, three, two)",
    "reshape": "a = Reshape(rows, flat) y = Slice(a, two, ten)",
    "like": "n = Shape(i) a = ConstantOfShape(n) b = Cast<to=1>(i) y = Add(a, b)",
    "top": """v = Gather(s, i) n = Shape(v) k = Min(n, three) best, j = TopK(v, k) y = Gather(rows, j)""",
    "nd": "at = Transpose(found) a = GatherND(x, at) b = Neg(a) y = ScatterND(x, at, b)",
    "again": "column = Gather<axis=1>(rows, nought) up = Greater(column, t) y = Compress<axis=0>(rows, up)",
    "unique": "v = Gather(s, i) whole = Cast<to=7>(v) a, b, y, d = Unique(whole)",
}  # fmt: skip
NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "ten": [10], "flat": [-1], "nought": 0}


def picks(*thresholds):
    return [{"x": real(40, 4), "s": 3 * real(40), "t": np.float32([t])} for t in thresholds]


@pytest.mark.parametrize("name", AFTER_PICKING)
def test_one_program_serves_every_size_that_data_gives(name):
    feeds = picks(0, 1, -99, 4, *[99] * (name not in ("rows", "no bias")))
    module = check(PICK + AFTER_PICKING[name], feeds, row=real(4), w=real(4, 3), **NUMBERS)
    assert not isinstance(module, cc.DynamicModule) or len(module.modules) == 1


def test_an_operator_that_needs_a_counted_size_is_compiled_for_each():
    module = check(PICK + "y = SplitToSequence(rows)", picks(0, 1, 0), **NUMBERS)
    assert len(module.modules) == 3
    assert "node 'y' (SplitToSequence) needs the value" in module.explain()


def test_sizes_that_only_happen_to_be_equal():
    text = PICK + "down = Less(u, t) others = Compress<axis=0>(x, down) y = Add(rows, others)"
    feeds = [feed | {"u": 2 * feed["t"] - feed["s"]} for feed in picks(0, 1, 2, 3)]
    module = check(text, feeds, **NUMBERS)
    assert len(module.modules) == 1
    one_row = feeds[0] | {"u": np.float32([-1] + [1] * 39)}
    assert_close(module.run(one_row), [real(40, 4)[real(40) > 0] + real(40, 4)[0]])


def test_an_index_beyond_the_part_that_counts_is_an_error():
    module = check(PICK + "y = Gather(rows, ten)", picks(-99), **NUMBERS)
    with pytest.raises(cc.InputError, match="out of range"):
        module.run(picks(4)[0])


@pytest.mark.parametrize("target", TARGETS)
def test_detection_post_processing(target):
    text = """kept = NonMaxSuppression(boxes, scores, most, overlap, floor)
        which = Gather<axis=1>(kept, two) all = GatherND(scores, kept)
        n = Shape(all) k = Min(n, twenty) best, order = TopK(all, k)
        chosen = Gather(which, order) y = Gather<axis=1>(boxes, chosen)"""
    corners = [real(1, 300, 2, seed=seed) for seed in range(3)]
    feeds = [
        {"boxes": np.concatenate([c, c + 1], 2), "scores": real(1, 3, 300, seed=n) - 1.5 * n}
        for n, c in enumerate(corners)
    ]
    constants = {"most": [50], "overlap": [0.4], "floor": [0.5], "two": 2, "twenty": [20]}
    module = check(text, feeds, "kept best y", target=target, **constants)
    assert len(module.modules) == 1


def test_the_post_processing_of_ssd_300_as_torchvision_writes_it():
    """For each class a threshold and the best few; then one suppression, with classes set apart."""
    classes = range(3)
    text = "".join(
        f"""s{c} = Gather<axis=1>(scores, class{c}) up{c} = Greater(s{c}, floor) nz{c} = NonZero(up{c})
        at{c} = Transpose(nz{c}) v{c} = GatherND(s{c}, at{c}) b{c} = GatherND(boxes, at{c})
        n{c} = Shape(v{c}) both{c} = Concat<axis=0>(most, n{c}) k{c} = ReduceMin(both{c})
        top{c}, i{c} = TopK(v{c}, k{c}) box{c} = Gather(b{c}, i{c}) m{c} = Shape(top{c})
        label{c} = ConstantOfShape<value = float[1] {{{c}}}>(m{c}) """
        for c in classes
    )
    for name in ("top", "box", "label"):
        text += f"{name} = Concat<axis=0>({', '.join(f'{name}{c}' for c in classes)}) "
    text += """far = ReduceMax(box) column = Unsqueeze(label, one) offset = Mul(column, far)
        apart = Add(box, offset) a = Unsqueeze(apart, zero) b = Unsqueeze(top, front)
        found = NonMaxSuppression(a, b, all, overlap) which = Gather<axis=1>(found, class2)
        kept = Slice(which, zero, most) y = Gather(box, kept) z = Gather(label, kept)"""
    corners = np.abs(real(8732, 2))
    boxes = np.concatenate([corners, corners + 0.3], 1)
    feeds = [{"boxes": boxes, "scores": real(8732, 3, seed=n) - n} for n in range(3)]
    constants = {"floor": 1.5, "most": [200], "front": [0, 1], "all": [2**63 - 1], "overlap": [0.45]}
    module = check(text, feeds, "y z", **constants, **NUMBERS, **{f"class{c}": c for c in classes})
    assert len(module.modules) == 1


BRANCH = """h = Tanh(x) total = ReduceSum<keepdims=0>(h) up = Greater(total, zero)
    y = If(up) <then_branch = a () => (r) { r = Mul(h, x) },
                else_branch = b () => (r) { r = Concat<axis=0>(h, x) }>"""


def test_both_branches_are_compiled_and_saved(tmp_path):
    model = model_of(BRANCH, {"x": real(3)}, zero=0.0)
    cc.compile(model, "llvm").save(tmp_path / "m.ccm")
    module = cc.load(tmp_path / "m.ccm")
    for x in (np.float32([1, 2, 3]), np.float32([-1, -2, 3])):
        assert_close(module.run({"x": x}), onnx_runtime(model)({"x": x}))
    assert sum("tanh" in part.explain() for part in module.modules.values()) == 1


def loop(body, outputs="y", count='""', scans=""):
    signature = f"(int64 i, bool go, float[3] v) => (bool again, float[3] next{scans})"
    return f"{outputs} = Loop({count}, yes, x) <body = b {signature} {{ {body} }}>"


HALVE = "next = Mul(v, half) top = ReduceMax<keepdims=0>(next) again = Greater(top, half)"


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_is_compiled_once_however_often_it_turns(target, tmp_path):
    feeds = [{"x": np.float32([1, 2, top])} for top in (2, 40, 1e30)]
    module = check(loop(HALVE), feeds, target=target, yes=True, half=0.5)
    assert len(module.program.plan.loops) == 1 if target == "llvm" else len(module.modules) == 3
    module.save(tmp_path / "m.ccm")
    assert cc.load(tmp_path / "m.ccm").run({"x": np.float32([0, 0, 2**20])})[0].tolist() == [0, 0, 0.5]


@pytest.fixture(params=["within the program", "from the host"])
def looping(request):
    """A target that runs loops itself, and one that does not."""
    target = cc.Target.parse("llvm")
    return replace(
        target,
        kind=replace(target.kind, runs_loops=request.param != "from the host"),
        registry=cc.Registry(object()),
    )


def test_a_loop_collects_any_number_of_outputs(looping):
    text = loop(
        HALVE + " row = Identity(next) n = Identity(i)", "y, rows, ns", "m", ", float[3] row, int64 n"
    )
    feeds = [{"x": np.float32([1, 2, 1e30]), "m": np.array(m)} for m in (1, 16, 17, 0, 70, 500)]
    check(text + " z = Neg(rows)", feeds, "y z ns", target=looping, yes=True, half=0.5)


def test_loops_nest_and_read_what_surrounds_them(looping):
    inner = """next = Loop(i, yes, v) <body = c (int64 j, bool g, float[3] u) => (bool h, float[3] w) {
        h = Identity(g) w = Add(u, step) }> again = Identity(go)"""
    feeds = [{"x": real(3), "m": np.array(m)} for m in (4, 0, 7)]
    check("step = Tanh(x) " + loop(inner, "r", "m") + " y = Mul(r, step)", feeds, target=looping, yes=True)


@pytest.mark.parametrize("count", [5, 300])
def test_a_loop_of_known_length(count):
    text = loop("f = Cast<to=1>(i) next = Add(v, f) again = Identity(go)", count="m")
    module = check(text, {"x": real(3)}, yes=True, m=count)
    assert len(module.program.plan.loops) == (count == 300)


def test_a_loop_whose_state_grows(looping):
    text = """y = Loop(m, yes, x) <body = b (int64 i, bool go, float[n] v)
        => (bool again, float[k] next) {
        again = Identity(go) next = Concat<axis=0>(v, x) }>"""
    turns = (3, 1, 0, *[1500] * looping.kind.runs_loops)
    module = check(text, [{"x": real(2), "m": np.array(m)} for m in turns], target=looping, yes=True)
    assert (len(module.modules) == 1) == looping.kind.runs_loops


def test_a_loop_swaps_its_state_and_checks_each_turn():
    text = """a, b = Loop(m, yes, x, z) <body = b (int64 i, bool go, float[3] u, float[3] v)
        => (bool again, float[3] p, float[3] q) {
        again = Identity(go) p = Identity(v) row = Gather(table, i) q = Add(u, row) }>"""
    feeds = [{"x": real(3), "z": real(3, seed=1), "m": np.array(m)} for m in (0, 1, 4, 5)]
    module = check(text, feeds, "a b", yes=True, table=real(5, 3))
    assert module.program.plan.loops
    with pytest.raises(cc.InputError, match="out of range"):
        module.run(feeds[0] | {"m": 6})


def test_a_branch_within_a_loop_does_only_its_own_work():
    choice = """odd = Mod(i, two) skip = Cast<to=9>(odd) again = Identity(go) next = If(skip) <
        then_branch = a () => (r) { r = Neg(v) },
        else_branch = c () => (r) { row = Gather(x, at) r = Add(v, row) }>"""
    feeds = [{"x": real(3), "m": np.array(m), "at": np.array(at)} for m, at in ((5, 1), (0, 7), (2, -1))]
    module = check(loop(choice, count="m"), feeds, yes=True, two=2)
    assert len(module.program.plan.loops) == 3
    with pytest.raises(cc.InputError, match="out of range"):
        module.run(feeds[1] | {"m": 1})


def test_a_sequence_built_in_a_loop():
    text = """empty = SequenceEmpty()
        items = Loop(m, yes, empty) <body = b (int64 i, bool go, seq(float[2]) s)
        => (bool again, seq(float[2]) next) {
            again = Identity(go) row = Gather(x, i) next = SequenceInsert(s, row) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(items)"""
    check(text, [{"x": real(4, 2), "m": np.array(m)} for m in (3, 1)], "y items", yes=True)


@pytest.mark.parametrize(
    ("op", "gates", "attrs"),
    [
        ("RNN", 1, 'activations=["LeakyRelu", "Tanh"], activation_alpha=[0.3]'),
        ("GRU", 3, "linear_before_reset=1"),
        ("GRU", 3, "clip=0.7"),
        ("LSTM", 4, "input_forget=0"),
    ],
)
@pytest.mark.parametrize("free", [{}, {"x": ("steps", 3, 4)}])
def test_recurrent_layers(op, gates, attrs, free):
    text = f'y, last = {op}<hidden_size=5, direction="bidirectional", {attrs}>(x, w, r, b, lengths, h)'
    inputs = {"x": real(6, 3, 4), "lengths": np.int32([6, 2, 4]), "h": real(2, 3, 5)}
    weights = {"w": real(2, gates * 5, 4), "r": real(2, gates * 5, 5) / 2, "b": real(2, gates * 10)}
    module = check(
        text, [inputs, *[inputs | {"x": real(8, 3, 4)}] * len(free)], "y last", free=free, **weights
    )
    assert not free or len(module.modules) == 1


def test_the_steps_of_a_scan_share_their_weights():
    text = """y, rows = Scan<num_scan_inputs=1, body = b (float[1,32] h, float[1,32] row)
        => (float[1,32] next, float[1,32] out) {
            sum = Gemm<transB=1>(h, w, row) next = Tanh(sum) out = Identity(next) }>(start, x)"""
    inputs = {"start": real(1, 32), "x": real(30, 1, 32)}
    module = check(text, inputs, "y rows", w=real(32, 32) / 6)
    assert sum(module.program.plan.constants) < 3 * 32 * 32 * 4


def test_the_steps_of_a_recurrent_layer_share_their_kernels():
    def kernels(steps):
        weights = {"w": real(1, 32, 4), "r": real(1, 32, 8)}
        model = model_of('"", y = LSTM<hidden_size=8>(x, w, r)', {"x": real(steps, 1, 4)}, **weights)
        return len(cc.lower(model, "llvm").kernels)

    assert kernels(20_000) == kernels(20) and kernels(8) == kernels(5)


def test_a_repeated_shape_is_checked_like_a_new_one():
    feeds = [{"x": real(n, 3, seed=seed)} for seed, n in enumerate((2, 2, 5, 2, 2))]
    module = check("y = Relu(x)", feeds, free={"x": ["n", 3]})
    with pytest.raises(cc.InputError, match="must be float32"):
        module.run({"x": np.zeros((2, 3))})
    with pytest.raises(cc.InputError, match="no input 'z'"):
        module.run(feeds[0] | {"z": 1})
