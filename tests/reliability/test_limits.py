"""The limits that docs/security.md states, and sizes that are large but within them."""

import cProfile
import pstats
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import core_compiler as cc
from core_compiler import ops

HEADER = '<ir_version: 9, opset_import: ["": 18, "own": 1]>'


def model(body, given="float[2] x", functions=""):
    return onnx.parser.parse_model(f"{HEADER} net ({given}) => (float y) {{ {body} }} {functions}")


def functions(depth, body):
    """f0 to f`depth`, each of which calls the next as `body` does."""
    bodies = [*(body.format(f"own.f{n + 1}") for n in range(depth)), "y = Neg(x)"]
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    return " ".join(f"{header} f{n} (x) => (y) {{ {text} }}" for n, text in enumerate(bodies))


def filled(*shape):
    sizes = ", ".join(map(str, shape))
    return f"s = Constant<value_ints = [{sizes}]>() c = ConstantOfShape(s)"


def scan(inside):
    body = f"step (float a) => (float b) {{ {inside} }}"
    return f"Scan<num_scan_inputs = 1, body = {body}>(x)"


def nested(depth):
    inside = "y = Neg(x)"
    for _ in range(depth):
        other = "no () => (float y) { y = Neg(x) }"
        inside = f"y = If<then_branch = yes () => (float y) {{ {inside} }}, else_branch = {other}>(c)"
    return model(inside, "float[2] x, bool c")


def sparse():
    proto = model("y = Add(x, w)", "float[1] x")
    values = helper.make_tensor("w", TensorProto.FLOAT, [1], [1])
    places = helper.make_tensor("i", TensorProto.INT64, [1], [0])
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2**37]))
    return proto


@contextmanager
def memory_cap(room=1 << 30):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def calls(action):
    with cProfile.Profile() as profile:
        action()
    return pstats.Stats(profile).total_calls


BEYOND = {
    "input": (lambda: model("y = Neg(x)", f"float[{2**40}, {2**40}] x"), "1 TiB"),
    "constant": (lambda: model(f"{filled(2**20, 2**20)} y = Mul(c, x)", "float x"), "1 TiB"),
    "rank": (lambda: model("y = Neg(x)", f"float[{', '.join('1' * 33)}] x"), "32 axes"),
    "doubling functions": (
        lambda: model("y = own.f0(x)", functions=functions(40, "t = {0}(x) y = {0}(t)")),
        "1,000,000 nodes",
    ),
    "scan": (lambda: model(f"y = {scan('b = Neg(a)')}", f"float[{10**9}] x"), "1,000,000 nodes"),
    "scan in a scan": (
        lambda: model(f"y = {scan('b = ' + scan('b = Neg(a)'))}", "float[5000] x"),
        "1,000,000 nodes",
    ),
    "recurrence": (
        lambda: model("y = RNN(x, w, w)", f"float[{10**8}, 1, 1] x, float[1, 1, 1] w"),
        "1,000,000 nodes",
    ),
    "deep functions": (lambda: model("y = own.f0(x)", functions=functions(2000, "y = {}(x)")), "64"),
    "recursion": (lambda: model("y = own.f0(x)", functions=functions(1, "y = own.f0(x)")), "64"),
    "memory for weights": (
        lambda: model(f"{filled(1)} n = Constant<value_float = 1e10>() z = Constant<value_float = 1.0>()"
                      "r = Range(z, n, z) y = Mul(r, x)", "float x"),
        "memory",
    ),
    "memory for a sparse tensor": (sparse, "memory"),
}  # fmt: skip
UNROLLED = ["scan", "scan in a scan", "recurrence"]


@pytest.mark.parametrize("case", UNROLLED)
def test_steps_cost_nothing_to_compile_where_the_target_runs_loops(case):
    proto = BEYOND[case][0]()
    assert calls(lambda: cc.compile(proto, "llvm")) < 3_000_000


@pytest.mark.parametrize("case", BEYOND)
def test_a_model_beyond_a_limit_is_refused_quickly_and_in_little_memory(case):
    make, message = BEYOND[case]
    proto = make()
    cc.compile(model("y = Neg(x)"), "llvm")

    def refuse():
        with memory_cap(), pytest.raises(cc.Error, match=message):
            cc.compile(proto, "opencl" if case in UNROLLED else "llvm")

    assert calls(refuse) < 3_000_000


def test_deep_subgraphs_work_as_far_as_protobuf_reads_them(tmp_path):
    module = cc.compile(nested(20), "llvm")
    assert module.run({"x": [1, 2], "c": True})[0].tolist() == [-1, -2]
    proto = nested(1)
    graph = proto.graph
    for _ in range(200):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=5).g
    with pytest.raises(cc.ModelError, match="64"):
        cc.compile(proto, "llvm")


def test_a_run_that_needs_more_memory_than_there_is():
    graph = cc.Graph()
    x = graph.input("x", (1 << 17,))
    graph.output("y", ops.reshape(x, shape=(1 << 17, 1)) * x)
    module = cc.compile(graph, "llvm")
    with memory_cap(), pytest.raises(cc.DeviceError, match="memory"):
        module.run({"x": np.zeros(1 << 17, np.float32)})


@pytest.mark.parametrize("location", ["../secret", "inner/../../secret", "link", "{}/secret", "\0"])
def test_external_data_cannot_leave_the_models_folder(location, tmp_path):
    (folder := tmp_path / "model").joinpath("inner").mkdir(parents=True)
    for place in (tmp_path / "secret", folder / "inner/weights"):
        np.float32([1, 2]).tofile(place)
    (folder / "link").symlink_to(tmp_path / "secret")

    def compile(location):
        proto = model("y = Add(x, w)")
        tensor = proto.graph.initializer.add(name="w", data_type=1, dims=[2], data_location=1)
        tensor.external_data.add(key="location", value=location)
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        return cc.compile(folder / "model.onnx", "llvm")

    assert compile("inner/weights").run({"x": [1, 1]})[0].tolist() == [2, 3]
    with pytest.raises(cc.ModelError, match=r"outside its folder|damaged"):
        compile(location.format(tmp_path))


def layers(nodes):
    """Residual blocks of four nodes, each with weights of its own."""
    rng, body, weights = np.random.default_rng(0), [], []
    for n in range(nodes // 4):
        body.append(f"a{n} = MatMul(x{n}, w{n}) b{n} = Tanh(a{n}) c{n} = Mul(b{n}, k)")
        body.append(f"x{n + 1} = Add(x{n}, c{n})")
        weights.append(rng.standard_normal((4, 4), np.float32))
    text = f"k = Constant<value_float = 0.001>() {' '.join(body)} y = Identity(x{len(weights)})"
    proto = model(text, "float[1, 4] x0")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights))
    expected = np.ones((1, 4))
    for w in weights:
        expected += np.tanh(expected @ w) * 0.001
    return proto, expected


def chain(nodes):
    """Elementwise nodes alone, all of which could be fused."""
    body = (f"a{n} = Abs(x{n}) x{n + 1} = Sub(x0, a{n})" for n in range(nodes // 2))
    proto = model(f"{' '.join(body)} y = Identity(x{nodes // 2})", "float[1, 4] x0")
    return proto, np.full((1, 4), 1 - nodes // 2 % 2)


def fan(nodes):
    """Branches that all stay alive until one node joins them."""
    body = (
        f"k{n} = Constant<value_floats = [{n}.0, 0.5, 0.5, 0.5]>() b{n} = Add(x0, k{n})"
        for n in range(nodes // 2)
    )
    parts = ", ".join(f"b{n}" for n in range(nodes // 2))
    proto = model(f"{' '.join(body)} y = Concat<axis = 0>({parts})", "float[1, 4] x0")
    return proto, [[n + 1, 1.5, 1.5, 1.5] for n in range(nodes // 2)]


@pytest.mark.parametrize("nodes", [1000, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [layers, chain, fan])
def test_the_work_of_compiling_is_linear_in_the_nodes(make, nodes):
    def work(nodes):
        (proto, expected), modules = make(nodes), []
        count = calls(lambda: modules.append(cc.compile(proto, "llvm")))
        (result,) = modules[0].run({"x0": np.ones((1, 4), np.float32)})
        np.testing.assert_allclose(result, expected, atol=1e-3)
        return count

    work(8)
    assert work(nodes) < 4.4 * work(nodes // 4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**31 + 4099,), (2**15 + 1, 2**16 + 3)])
def test_a_tensor_of_more_than_two_to_the_31_elements_is_indexed_correctly(shape):
    graph, data = cc.Graph(), np.zeros(shape, np.uint8)
    marked = np.array([5, 2**31 - 1, 2**31, data.size - 1])
    data.flat[marked] = [1, 2, 3, 4]
    x = graph.input("x", shape, "uint8")
    flat = ops.reshape(x, shape=(data.size,))
    graph.output("each", x + 1)
    graph.output("picked", ops.gather(flat, graph.input("at", (4,), "int64"), axis=0))
    graph.output("most", ops.reduce(x, kind="max", axes=range(x.rank)))
    each, picked, most = cc.compile(graph, "llvm").run({"x": data, "at": marked})
    assert (picked.tolist(), most.item()) == ([1, 2, 3, 4], 4)
    assert each.flat[marked].tolist() == [2, 3, 4, 5]
    each.flat[marked] = 1
    assert each.min() == each.max() == 1
