"""The acl plugin, on the real library under the emulator."""

import os
import shlex
from collections import Counter

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import check_against_definition, random_inputs, relative_error

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk import conformance, samples
from core_sdk.checking import doctor, verify
from core_sdk.export import Compiler

pytestmark = pytest.mark.usefixtures("acl")
versions = pytest.mark.parametrize("version", ["24.11", pytest.param("20.08", marks=pytest.mark.slow)])
LIBRARIES = "usr/lib/aarch64-linux-gnu"


def implementations(module):
    return Counter(group.implementation for group in module.program.report.groups)


def agrees_with_onnx_runtime(model, target, tolerance=1e-4, **options):
    """Gives the module, in which every convolution is the library's."""
    module = cc.compile(model, target, **options)
    for seed in range(2):
        inputs = samples.seeded_inputs(module.inputs, seed)
        (expected,) = verify.expected_outputs(model, inputs, "onnxruntime")
        assert relative_error(module.run(inputs)[0], expected) < tolerance
    used = implementations(module)
    assert used["conv.acl"] + used["conv.acl.depthwise"] == sum(x.op_type == "Conv" for x in model.graph.node)
    return module


@pytest.fixture
def board(ssh, qemu, acl):
    """Makes the URL of an Arm machine with some version's system, as the ssh server plays it."""

    def url(version="24.11", **more):
        root = acl[version]
        libraries = ":".join(map(str, [*more.pop("first", ()), root / LIBRARIES]))
        loader = [str(root / "lib/ld-linux-aarch64.so.1"), "--library-path", libraries]
        return ssh(launcher=shlex.join([qemu, "-cpu", "neoverse-n1", *loader]), **more)

    return url


def test_it_conforms():
    outcome = conformance.check("acl")
    assert outcome.emulated
    assert not [name for name in outcome.unreached if ".acl" in name]


@pytest.mark.slow
def test_the_old_library_conforms():
    conformance.check("acl -version=20.08")


@versions
def test_a_channels_first_resnet(version):
    module = agrees_with_onnx_runtime(samples.resnet18(32, width=8, classes=10), f"acl -version={version}")
    assert module.device.emulated
    assert f"Arm Compute Library {version}" in module.device.description
    groups = module.program.report.groups
    assert [n for n, group in enumerate(groups) if "transpose" in group.ops] == [0]
    assert implementations(module)["matmul.acl"] == 1
    assert implementations(module)["pool.acl"] == (version == "24.11")


def test_a_channels_first_mobilenet_over_ssh(board):
    model = samples.mobilenet_v2(48, width=0.25, classes=10)
    module = agrees_with_onnx_runtime(model, "acl", remote=board())
    assert module.device.emulated == (os.uname().machine != "aarch64")
    assert not any("maximum" in group.ops for group in module.program.report.groups)


@pytest.mark.slow
@pytest.mark.parametrize("model", [samples.resnet18, samples.mobilenet_v2])
def test_full_size_models(model, board):
    agrees_with_onnx_runtime(model(), "acl", remote=board() if model is samples.resnet18 else None)


def draw_window(rng, dilated=True):
    size = tuple(rng.choice([1, 2, 3, 3, 3, 5], 2) if rng.random() < 0.4 else [rng.choice([1, 3, 3, 5])] * 2)
    strides = tuple(rng.integers(1, 4, 2)) if rng.random() < 0.3 else (rng.integers(1, 3),) * 2
    dilations = tuple(rng.integers(1, 3, 2)) if dilated and rng.random() < 0.2 else (1, 1)
    pads = [(n // 2,) * 2 if rng.random() < 0.6 else rng.integers(0, n, 2) for n in size]
    plain = lambda numbers: tuple(map(int, numbers))  # noqa: E731
    window = ops.Window(plain(size), plain(strides), tuple(map(plain, pads)), plain(dilations))
    channels = rng.choice([1, 3, 8, 16, 19, 32])
    return window, plain([rng.integers(1, 3), *(n + rng.integers(0, 7) for n in window.spans), channels])


def draw_layer(rng, graph, name):
    kind = rng.choice(["conv", "conv", "depthwise", "dense", "max", "average"])
    window, shape = draw_window(rng, kind in ("conv", "depthwise"))
    x, channels, filters = (graph.input(name, shape), shape[-1], int(rng.choice([1, 5, 4, 12, 16, 24])))
    if kind == "max":
        return ops.pool(x, window=window, kind="max")
    if kind == "average":
        ones = cc.constant(np.ones((1, *shape[1:3], 1), np.float32))
        counts = (
            ops.pool(ones, window=window, kind="sum") if rng.random() < 0.5 else float(np.prod(window.size))
        )
        return ops.pool(x, window=window, kind="sum") / counts
    groups = channels if kind == "depthwise" else 1
    filters = channels * int(rng.choice([1, 1, 2])) if kind == "depthwise" else filters
    weights = rng.standard_normal((*window.size, channels // groups, filters), np.float32)
    y = x @ weights[0, 0] if kind == "dense" else ops.conv(x, weights, window=window, groups=groups)
    y = y + rng.standard_normal(filters, np.float32) if rng.random() < 0.7 else y
    low, high = [(None, None), (0.0, None), (0.0, 6.0), (-1.0, 2.0), (0.5, None), (None, 1.0)][
        rng.integers(6)
    ]
    y = y if low is None else ops.maximum(y, low)
    return y if high is None else ops.minimum(y, high)


@versions
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
def test_random_layers_mean_what_they_are_defined_to(version, seed):
    graph, rng = cc.Graph(), np.random.default_rng(seed)
    for n in range(100):
        graph.output(f"y{n}", draw_layer(rng, graph, f"x{n}"))
    module = cc.compile(graph, f"acl -version={version}")
    for inputs in (random_inputs(graph, 0), random_inputs(graph, 1)):
        results = zip(module.run(inputs), graph.evaluate(inputs, wide=True), strict=True)
        assert not [n for n, pair in enumerate(results) if not relative_error(*pair) < 2e-5]
    for extreme in (np.nan, -np.inf):  # a product may make NaN of an infinity, but a pool may not
        inputs = {name: np.full_like(array, extreme) for name, array in inputs.items()}
        for y, found in zip(graph.outputs.values(), module.run(inputs), strict=True):
            if np.isnan(extreme) or y.op is ops.pool:
                np.testing.assert_array_equal(found, extreme)
    assert sum(n for name, n in implementations(module).items() if ".acl" in name) >= (
        60 if version == "20.08" else 75
    )


def quantised_layer(rng, name):
    """The nodes and constants of a layer from `name` to `name`y, and the type of its input."""
    kind = rng.choice(["conv", "conv", "depthwise", "dense", "max"])
    window, (batch, *spatial, channels) = draw_window(rng, kind != "max")
    dtype, by_channel = rng.choice([np.uint8, np.int8]), rng.random() < 0.5
    shape, limits = (batch, channels, *spatial), np.iinfo(dtype)
    attrs = {
        "strides": window.strides,
        "pads": np.transpose(window.pads).ravel().tolist(),
        "kernel_shape": window.size,
    }
    if kind == "max":
        return [helper.make_node("MaxPool", [name], [f"{name}y"], **attrs)], {}, dtype, shape
    groups = channels if kind == "depthwise" else 1
    filters = channels * int(rng.choice([1, 1, 2])) if groups > 1 else int(rng.choice([5, 16, 24]))
    sizes = (channels, filters) if kind == "dense" else (filters, channels // groups, *window.size)
    skewed = dtype is np.uint8 and not by_channel and rng.random() < 0.5
    weights = rng.integers(0, 256, sizes, np.uint8) if skewed else rng.integers(-63, 64, sizes, np.int8)
    scales = rng.uniform(0.5, 1, filters if by_channel else ()).astype(np.float32)
    zeros = rng.integers(limits.min + 60, limits.max - 60, 2, dtype)
    constants = {
        "xs": np.float32(1),
        "xz": zeros[0],
        "w": weights,
        "ws": scales,
        "wz": np.full(scales.shape, 100 * skewed, weights.dtype),
        "ys": np.float32(50 * (weights.size / filters) ** 0.5),
        "yz": zeros[1],
    }
    if kind == "dense":
        op, shape, attrs = "QLinearMatMul", (batch * spatial[0], channels), {}
    else:
        op, attrs = "QLinearConv", attrs | {"group": groups, "dilations": window.dilations}
        constants["bias"] = rng.integers(-3000, 3000, filters, np.int32)
    constants = {name + key: array for key, array in constants.items()}
    return ([helper.make_node(op, [name, *constants], [f"{name}y"], **attrs)], constants, dtype, shape)


@versions
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
def test_random_8_bit_layers_are_within_a_step_of_onnx_runtime(version, seed):
    rng, graph = np.random.default_rng(seed), helper.make_graph([], "layers", [], [])
    for name in (f"x{n}_" for n in range(60)):
        nodes, constants, dtype, shape = quantised_layer(rng, name)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph.node.extend(nodes)
        graph.initializer.extend(numpy_helper.from_array(np.asarray(x), key) for key, x in constants.items())
        graph.input.append(helper.make_tensor_value_info(name, element, shape))
        graph.output.append(helper.make_tensor_value_info(f"{name}y", element, [None] * len(shape)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    module = cc.compile(model, f"acl -version={version}")
    for inputs in (samples.seeded_inputs(module.inputs, n) for n in range(2)):
        results = zip(module.run(inputs), verify.expected_outputs(model, inputs, "onnxruntime"), strict=True)
        wrong = [n for n, (found, right) in enumerate(results) if np.abs(found - right.astype(int)).max() > 1]
        assert not wrong
    assert sum(n for name, n in implementations(module).items() if ".acl" in name) >= 50


@versions
def test_explain_gives_the_reason_for_each_node(version):
    graph, rng = cc.Graph(), np.random.default_rng(0)
    x, window = graph.input("x", (1, 9, 9, 8)), ops.Window.square(3)
    weights = rng.standard_normal((3, 3, 8, 8), np.float32)
    bytes_, narrow = graph.input("q", x.shape, "uint8"), rng.integers(-9, 9, weights.shape, np.int8)
    reasons = {
        "validate() says: Grouping": ops.conv(x, weights[:, :, :4], window=window, groups=2),
        "weights are not constant": ops.conv(x, graph.input("w", weights.shape), window=window),
        "not requantised to 8 bits": ops.conv(bytes_, narrow, window=window),
        "no dilated pooling": ops.pool(x, window=ops.Window.square(2, dilation=2), kind="max"),
        "only convolution, fully connected and pooling": ops.softmax(x, axis=3),
    }
    for reason, value in reasons.items():
        graph.output(reason, value)
    graph.output("offloaded", ops.conv(x, weights, window=window))
    module = check_against_definition(graph, f"acl -version={version}")
    assert implementations(module)["conv.acl"] == 1
    assert all(reason in module.explain() for reason in reasons)


def small():
    graph = cc.Graph()
    graph.output("y", graph.input("x", (2, 4)) @ np.eye(4, dtype=np.float32))
    return graph


def test_each_fault_of_a_devices_libraries_has_its_message(board, acl, tmp_path):
    name, inputs = "libarm_compute.so.43", {"x": np.ones((2, 4), np.float32)}
    library = (acl["24.11"] / LIBRARIES / name).read_bytes()
    empty = Compiler.for_sysroot("aarch64-linux-gnu", acl["24.11"]).build({"x.c": b""}, "-shared")
    older = (acl["20.08"] / LIBRARIES / "libstdc++.so.6").read_bytes()
    faults = {
        r"has libraries that lack the symbol _Z\w+arm_compute": (name, empty),
        r"wrong version of Arm Compute Library, 24\.09 and not 24\.11": (
            name,
            library.replace(b"=v24.11", b"=v24.09"),
        ),
        r"wrong version of .*libstdc\+\+\.so\.6, without (GLIBCXX|CXXABI)": ("libstdc++.so.6", older),
    }
    folder = tmp_path / "libraries"
    folder.mkdir()
    module = cc.compile(small(), "acl", remote=board(first=[folder]))
    for message, (file, content) in faults.items():
        (folder / file).write_bytes(content)
        with pytest.raises(cc.DeviceError, match=message):
            module.run(inputs)
        (folder / file).unlink()
    np.testing.assert_array_equal(module.run(inputs)[0], inputs["x"])
    with pytest.raises(cc.DeviceError, match=f"ssh://board lacks the library {name}"):
        cc.compile(small(), "acl", remote=board("20.08")).run(inputs)


def test_a_cpp_exception_is_reported(board):
    emit = {"llvm": "call void @_ZSt16__throw_bad_castv()"}
    declare = {"llvm": "declare void @_ZSt16__throw_bad_castv()"}

    def define(x):
        def build(k, out):
            with k.when(x[0].ne(0)):
                k.call(ir.Intrinsic("throw", "acl", (), None, emit, lambda: None, declare))
            k.store(out, 0, x[0])

        return cc.Procedure((1,), "int32", build, lambda x: x)

    graph = cc.Graph()
    graph.output("y", cc.Op("throws", define, cc.Role.OPAQUE)(graph.input("x", (1,), "int32")))
    module = cc.compile(graph, "acl", remote=board())
    with pytest.raises(cc.DeviceError, match=r"C\+\+ exception .* in kernel k_throws.*std::bad_cast"):
        module.run({"x": [1]})
    assert module.run({"x": [0]})[0] == 0


def test_the_users_own_build(acl, tmp_path):
    target = {"kind": "acl", "library": str(tmp_path), "sysroot": str(acl["20.08"])}
    with pytest.raises(cc.TargetError, match=r"does not hold both libarm_compute\.so"):
        cc.compile(small(), target)
    (tmp_path / "build").mkdir()
    for path in (acl["20.08"] / LIBRARIES).glob("libarm_compute*.so*"):
        (tmp_path / "build" / path.name).write_bytes(path.read_bytes().replace(b"=v20.08", b"=vmine1"))
    for name in ("arm_compute", "support", "half"):
        (tmp_path / name).symlink_to(acl["20.08"] / "usr/include/aarch64-linux-gnu" / name)
    module = check_against_definition(small(), target)
    assert module.device.description.endswith("Arm Compute Library mine1")
    assert implementations(module) == {"matmul.acl": 1}


def test_the_doctor_names_the_command_that_fetches_it(monkeypatch, tmp_path):
    monkeypatch.setenv("CORE_DATA_DIR", str(tmp_path))
    with pytest.raises(cc.DeviceError, match=r"run `sdk fetch 'acl -version=24\.11'`"):
        doctor.probe(cc.Target.parse("acl -version=24.11"))


@versions
def test_a_bad_pixel_stays_in_its_windows_and_zeros_stay_zeros(version):
    rng, graph = np.random.default_rng(0), cc.Graph()
    x = rng.standard_normal((1, 20, 20, 32), np.float32)
    x[0, 4, 4], x[0, 4, 14], x[0, 11:17, 6:13] = 1e9, np.nan, 0
    for n, pads in enumerate([((1, 1), (1, 1)), ((0, 2), (1, 0))]):
        window, weights = ops.Window((3, 3), (1, 1), pads, (1, 1)), rng.standard_normal((3, 3, 32, 16), "f")
        image = graph.inputs.get("x") or graph.input("x", x.shape)
        graph.output(f"y{n}", ops.conv(image, weights, window=window))
    module = cc.compile(graph, f"acl -version={version}")
    assert implementations(module)["conv.acl"] == 2
    for result, expected in zip(module.run({"x": x}), graph.evaluate({"x": x}, wide=True), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3)
        np.testing.assert_array_equal(result == 0, expected == 0)
