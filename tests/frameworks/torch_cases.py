"""PyTorch is the oracle. `make test-torch` runs these in an environment of their own."""

import ctypes
import gc
import logging
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from support import relative_error
from torch import nn
from torch.nn import functional

import core_compiler as cc
from core_sdk.torch import regions, tensors, watching

TARGET = "llvm -num-cores=1"


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def compiles(monkeypatch):
    modules, compile = [], cc.compile
    monkeypatch.setattr(cc, "compile", lambda *a, **k: modules.append(compile(*a, **k)) or modules[-1])
    return modules


@pytest.fixture
def left():
    """What PyTorch's logging says was left to it."""
    handler, messages = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: messages.append(record.getMessage())
    regions.log.addHandler(handler)
    yield messages
    regions.log.removeHandler(handler)


def ours(function, dynamic=None, **options):
    return torch.compile(function, backend="core", dynamic=dynamic, options={"target": TARGET, **options})


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 10),
    )  # fmt: skip
    model[1].running_mean.normal_()
    return model.eval(), torch.randn(2, 3, 16, 16)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), layer).eval(), torch.randint(50, (2, 12))


def agree(result, expected, tolerance=1e-5):
    assert (result.dtype, result.device) == (expected.dtype, expected.device)
    assert relative_error(result.double(), expected.double()) < tolerance


@pytest.mark.parametrize(
    ("make", "freezing"), [(convolutional, False), (convolutional, True), (transformer, False)]
)
def test_the_backend_is_found_by_name_and_takes_weights_as_constants(make, freezing, compiles, left):
    model, x = make()
    compiled = ours(model)
    with torch._inductor.config.patch(freezing=freezing):
        agree(compiled(x), model(x))
    agree(compiled(x.flip(0)), model(x.flip(0)))
    (module,) = compiles
    assert (str(module.target), len(module.inputs), left) == (TARGET, 1, [])


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (lambda x: functional.avg_pool2d(x, 2, divisor_override=1), [[[[[1.0, 1], [1, 1]]]]], [[[[4]]]]),
        (
            lambda i, x: torch.zeros(2).scatter_reduce(0, i, x, "mean", include_self=False),
            [[0, 0, 1, 1], [1.0, 3, 10, 20]],
            [2, 15],
        ),
        (torch.logaddexp, [[200.0], [100.0]], [200]),
        (lambda a, b: a // b, [[1.0], [0.1]], [9]),
        (lambda x: x.log2().floor(), [[8.0, 2**13, 2**26]], [3, 13, 26]),
        (torch.searchsorted, [[1, 3, 5], [0, 3, 6]], [0, 1, 3]),
        (lambda x: x.sort(stable=True).indices, [[2, 1, 2, 1]], [1, 3, 0, 2]),
        (torch.median, [[4, 1, 3, 2]], 2),
    ],
)
def test_what_is_easy_to_get_wrong(function, arguments, expected, left):
    assert ours(function)(*map(torch.tensor, arguments)).tolist() == expected
    assert not left


def test_train_mode_uses_and_updates_batch_statistics(left):
    eager, model = (nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)) for _ in range(2))
    model.load_state_dict(eager.state_dict())
    compiled = ours(model)
    for x in torch.randn(2, 3, 2, 4, 4):
        agree(compiled(x), eager(x))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert not left


def test_random_operators_are_left_to_pytorch_and_follow_its_seed(left):
    def function(x):
        y = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        y = functional.dropout((y * 2).mT, 0.5) + torch.rand_like(y.mT)
        return y, torch.multinomial(y.flatten().softmax(0), 3), torch.randn(2)

    x, results = torch.randn(1, 2, 4, 4), []
    for run in (ours(function), function):
        torch.manual_seed(1)
        results.append([run(x), run(x)])
    torch.testing.assert_close(*results)
    assert "aten.multinomial" in left[0]


def test_an_operator_that_we_lack_runs_between_two_regions(compiles, left):
    def function(x):
        return torch.fft.rfft(torch.linalg.qr(x * 2).Q).abs() + 1

    x = torch.randn(4, 4)
    agree(ours(function)(x), function(x))
    assert len(compiles) == 2 and "linalg_qr" in left[0] and "fft" in left[0]


def test_gradients_are_left_to_pytorch(left):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.enable_grad():
        ours(model)(x).sum().backward()
    agree(model.bias.grad, torch.full([4], 2.0))
    assert "torch.no_grad" in left[0]


def test_weights_are_held_once_for_every_length_and_every_value_of_an_int(compiles):
    layer = nn.Linear(64, 64)

    def function(x, start):
        return layer(x)[start:] + start

    compiled = ours(function)
    for length in range(4, 74):
        x = torch.randn(length, 64)
        agree(compiled(x, length // 2), function(x, length // 2))
    modules = [compiles[0], *(x for module in compiles[1:] for x in module.modules.values())]
    weights = {x.ctypes.data for module in modules for x in module.program.constants if x.size >= 64 * 64 * 4}
    assert len(weights) == 1 and len(modules) <= 5


def test_sizes_that_were_equal_may_part(left):
    def function(x, y, z):
        return torch.cat([x, y]).cumsum(0), torch.cat([x, x[:1]]) + z

    compiled = ours(function, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        for first, second in [(3, 3), (4, 4), (4, 7), (600, 2)]:
            arguments = torch.randn(first), torch.randn(second), torch.randn(first + 1)
            torch.testing.assert_close(compiled(*arguments), function(*arguments), atol=1e-4, rtol=1e-4)
    assert not left


def test_bad_data_raises_what_pytorch_raises():
    table = nn.Embedding(4, 2)
    for index in (4, -1):
        with pytest.raises(IndexError):
            ours(table)(torch.tensor([index]))
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        ours(lambda a, b: a // b)(torch.tensor([1]), torch.tensor([0]))


def test_a_float_that_pytorch_must_fix_is_never_stale():
    def function(x, bound):
        return x.clamp(min=bound) * bound

    compiled, x = ours(function), torch.zeros(2)
    for bound in (0.1, 0.2, 0.3):
        agree(compiled(x, bound), function(x, bound))


def test_sizes_and_scalars_may_change_between_calls(compiles, left):
    norm = nn.LayerNorm(8)

    def function(x, slope, count):
        return functional.leaky_relu(norm(x), slope) * count + torch.arange(count, count + len(x))[:, None]

    compiled = ours(function, dynamic=True)
    for rows, slope, count in [(3, 0.1, 5), (5, 0.2, -7), (3, 0.3, 10**6)]:
        x = torch.randn(rows, 8)
        agree(compiled(x, slope, count), function(x, slope, count))
    assert len(compiles) == 1 and not left


@pytest.mark.parametrize("mask", ["src_mask", "src_key_padding_mask"])
def test_the_fused_transformer_operators_follow_their_masks(mask):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True).eval()
    x, hidden = torch.randn(5, 5, 16), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def function(x):
        return layer(x, **{mask: hidden}), *layer.self_attn(x, x, x)

    for pair in zip(ours(function)(x), function(x), strict=True):
        agree(*pair)


@pytest.mark.parametrize("freeze", [True, False])
def test_changed_weights_never_give_a_stale_result(freeze, compiles):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), torch.randn(4, 8)
    shared = model[1].bias.detach().numpy()
    compiled = ours(model, False, freeze=freeze)
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: shared.fill(3),
        lambda: model[1].running_mean.data.add_(1),
        lambda: setattr(model[0].bias, "data", torch.randn(8)),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(8, 8))),
    ]
    for change in changes:
        change()
        agree(compiled(x), model(x))
    assert len(compiles) == (len(changes) if freeze else 1)
    for _ in range(3):  # a weight that has changed twice is an input
        model[0].weight.add_(1)
        agree(compiled(x), model(x))
    assert len(compiles) == (len(changes) if freeze else 1)


def test_a_write_through_an_address_taken_earlier_is_seen():
    model, x = nn.Linear(256, 256), torch.randn(1, 256)
    address, compiled = model.weight.data_ptr(), ours(model)
    compiled(x)
    ctypes.c_float.from_address(address + 100_000).value = 50
    agree(compiled(x), model(x))


def test_a_weight_that_is_only_viewed_anew_is_not_stale():
    model, x = nn.Linear(4, 4), torch.randn(1, 4)
    compiled = ours(model)
    for _ in range(3):
        agree(compiled(x), model(x))
        agree(compiled(x), model(x))
        model.weight.data = model.weight.data.T


def _mapped(path, shared):
    np.zeros(2**16, np.float32).tofile(path)
    return torch.from_file(str(path), shared, 2**16)


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("memory", ["heap", "shared", "private file", "shared file"])
def test_a_watch_sees_every_write(memory, kernel, tmp_path, monkeypatch):
    if not kernel:
        monkeypatch.setattr(watching, "_kernel", lambda: None)
    x = _mapped(tmp_path / "x", "shared" in memory) if "file" in memory else torch.zeros(2**16)
    x = x.share_memory_() if memory == "shared" else x
    watches = [(watching.Watch([part]), part) for part in (x, x[10:-10], x)]
    elements, random = np.from_dlpack(x), np.random.default_rng(0)

    def by_the_system():
        with open("/dev/urandom", "rb", buffering=0) as source:  # noqa: PTH123
            source.readinto(elements[30_000:30_004])

    def by_a_child():
        if not (child := os.fork()):
            elements[20_000] += 1
            os._exit(0)
        os.waitpid(child, 0)

    def through_the_file():
        with (tmp_path / "x").open("r+b" if "file" in memory else "wb") as file:
            file.seek(50_000), file.write(b"1234")

    places = [0, 10, -11, -1, *random.integers(2**16, size=8)]
    writes = [lambda i=i: np.add.at(elements, i, 1) for i in places]
    for write in [*writes, by_the_system, by_a_child, through_the_file, lambda: None]:
        before = [(watch.digests([part]), part.view(torch.int32).clone()) for watch, part in watches]
        write()
        for (watch, part), (digests, old) in zip(watches, before, strict=True):
            assert (watch.digests([part]) == digests) == torch.equal(part.view(torch.int32), old)


def test_unchanged_weights_are_read_again_only_where_the_kernel_cannot_tell(monkeypatch):
    x, read, digest = torch.randn(2**20), [], watching.xxh3_128_digest
    watch = watching.Watch([x])
    watch.digests([x])
    monkeypatch.setattr(watching, "xxh3_128_digest", lambda view: read.append(len(view)) or digest(view))
    watch.digests([x])
    assert (sum(read) < x.nbytes / 10) == bool(watching._kernel())


def test_the_digest_for_devices_sees_elements_change_places():
    x = torch.arange(6.0).reshape(2, 3)
    digests = watching._on_device([x, x.clone(), x.flip(0), -x, x.bfloat16(), x > 2])
    assert digests[0] == digests[1] and len(set(digests)) == 5


def test_a_model_that_is_dropped_takes_its_module_with_it(compiles):
    apply, layer = ours(lambda layer, x: layer(x)), nn.Linear(8, 8)
    apply(layer, torch.randn(2, 8))
    module = weakref.ref(compiles.pop())
    del layer
    gc.collect()
    assert not module()


def test_a_change_reaches_every_size_and_each_instance_keeps_its_weights(compiles):
    with torch.inference_mode():
        layers = [nn.Linear(8, 8) for _ in range(2)]
        apply = ours(lambda layer, x: (layer(x), x.shape[0] * 2), dynamic=True)
        for _ in range(2):
            layers[0].weight.add_(1)
            for layer, rows in [(layer, rows) for rows in (3, 5, 3) for layer in layers]:
                x = torch.randn(rows, 8)
                result, twice = apply(layer, x)
                agree(result, layer(x))
                assert twice == 2 * rows
    assert len(compiles) == 3


def test_writes_to_inputs_and_buffers_happen(compiles):
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.relu_()
            return self.total * 2

    eager, model = Accumulator(), Accumulator()
    compiled = ours(model)
    for _ in range(3):
        x = torch.randn(4)
        y = x.clone()
        agree(compiled(x), eager(y))
        assert torch.equal(x, y) and torch.equal(model.total, eager.total)
    assert len(compiles) == 1
    x = torch.ones(4)
    assert ours(lambda a, b: a.add_(1) + b)(x[:3], x[1:]).tolist() == [4, 4, 3]


def test_results_alias_each_other_and_lie_in_memory_as_in_eager_mode():
    def function(x):
        y = x * 2
        row = y[0]
        torch._dynamo.graph_break()
        row.zero_()
        return y + 1, y.mT[1:], functional.dropout(x, training=False)

    x = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    results = ours(function)(x)
    torch.testing.assert_close(results, function(x), check_stride=True)
    assert results[2].data_ptr() == x.data_ptr()


def test_a_view_of_an_input_stays_a_view_across_a_graph_break():
    def function(x):
        column, doubled = x.T[1], x * 2
        torch._dynamo.graph_break()
        column += doubled[:, 0]

    x = torch.randn(5, 3)
    y = x.clone()
    ours(function)(x[1:]), function(y[1:])
    agree(x, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_tensors_cross_without_copies(dtype):
    x = torch.ones(3, 4, dtype=dtype)
    back = tensors.to_tensor(tensors.to_array(x))
    assert (back.data_ptr(), back.dtype) == (x.data_ptr(), dtype)


def test_strided_inputs_graph_breaks_and_autocast():
    def function(x, y):
        z = x @ y
        torch._dynamo.graph_break()
        return z.softmax(-1) + z.sum()

    x, y = torch.randn(6, 4).T, torch.randn(6, 10)[:, ::2]
    compiled = ours(function)
    agree(compiled(x, y), function(x, y))
    with torch.autocast("cpu"):
        agree(compiled(x, y), function(x, y), 2e-2)


def test_mistakes_are_our_errors():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with pytest.raises(cc.InputError, match="Did you mean 'target'"):
        ours(model, taget="llvm")(x)
    with pytest.raises(cc.TargetError, match="llvm"):
        ours(model, target="lvm")(x)
    with pytest.raises(cc.ModelError, match=r"torch\.export\.export"):
        cc.compile(model, "llvm")
    with pytest.raises(cc.ModelError, match=r"model\.eval"):
        cc.compile(torch.export.export(nn.BatchNorm1d(4), (x,)), "llvm")
    with pytest.raises(cc.ModelError, match=r"linalg_qr.*torch\.compile"):
        cc.compile(exported(lambda x: torch.linalg.qr(x).Q, x), "llvm")
    with pytest.raises(cc.ModelError, match="complex"):
        cc.compile(exported(lambda x: x * 2, x.cfloat()), "llvm")


def exported(function, *examples, **options):
    return torch.export.export(
        type("Model", (nn.Module,), {"forward": lambda _, x: function(x)})(), examples, **options
    )


def test_an_exported_program_may_depend_on_its_data():
    def function(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])
        return y[x > 0].sum(), (x > 0).nonzero(), x * x.argmax().item(), x, x

    module = cc.compile(exported(function, torch.randn(2, 3)), TARGET)
    for x in (torch.tensor([[1.0, -2, 3], [4, 5, -6]]), -torch.ones(2, 3)):
        torch.testing.assert_close(
            list(map(torch.from_numpy, module.run({"x": x.numpy()}))), list(function(x))
        )


def test_an_exported_program_keeps_its_free_sizes():
    model, x = convolutional()
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch", max=6)}])
    module = cc.compile(program, "llvm")
    for x in torch.randn(8, 3, 16, 16).split([3, 5]):
        agree(torch.from_numpy(module.run({"input": x})[0]), model(x))
    assert len(module.modules) == 1
    with pytest.raises(cc.ModelError, match="at most 6"):
        module.run({"input": torch.randn(7, 3, 16, 16)})


def test_an_exported_lstm():
    model, x = nn.LSTM(3, 4, bidirectional=True, batch_first=True).eval(), torch.randn(1, 3, 3)
    results, (y, state) = cc.compile(torch.export.export(model, (x,)), TARGET).run({"input": x}), model(x)
    torch.testing.assert_close(list(map(torch.from_numpy, results)), [y, *state])


def test_a_pt2_file_compiles_and_is_then_cached_without_torch(tmp_path):
    (model, x), path = transformer(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (x,)), path)
    np.testing.assert_allclose(cc.compile(path, "llvm").run({"input": x})[0], model(x), atol=1e-4)
    script = "import sys, core_compiler as cc; cc.compile(sys.argv[1], 'llvm'); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert "torch" not in imported.split()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(cc.ModelError, match="damaged"):
        cc.compile(path, "llvm")


@pytest.mark.slow
def test_a_restart_traces_and_compiles_nothing_of_ours(tmp_path):
    script = """
import sys, torch
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="core")(x), model(x))
print("core_sdk.torch.partition" in sys.modules, "onnx" in sys.modules)
"""
    caches = {**os.environ, "CORE_CACHE_DIR": tmp_path / "ours", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "its"}
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True, env=caches) for _ in range(2)]
    assert runs == ["True True\n", "False False\n"]
