"""PyTorch is the oracle. `make test-torch` runs these in an environment of their own."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import relative_error
from torch import nn

import core_compiler as cc
from core_sdk.frameworks import tensors


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def compiles(monkeypatch):
    modules, compile = [], cc.compile
    monkeypatch.setattr(cc, "compile", lambda *a, **k: modules.append(compile(*a, **k)) or modules[-1])
    return modules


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


@pytest.mark.parametrize("make", [convolutional, transformer])
def test_the_backend_is_found_by_name_and_takes_weights_as_constants(make, compiles):
    model, x = make()
    compiled = torch.compile(model, backend="core", options={"target": "llvm -num-cores=1"})
    agree(compiled(x), model(x))
    agree(compiled(x.flip(0)), model(x.flip(0)))
    (module,) = compiles
    assert (str(module.target), len(module.inputs)) == ("llvm -num-cores=1", 1)


@pytest.mark.parametrize("mask", ["src_mask", "src_key_padding_mask"])
def test_the_fused_transformer_operators_follow_their_masks(mask):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True).eval()
    x, hidden = torch.randn(5, 5, 16), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def function(x):
        return layer(x, **{mask: hidden}), *layer.self_attn(x, x, x)

    for pair in zip(torch.compile(function, backend="core")(x), function(x), strict=True):
        agree(*pair)


@pytest.mark.parametrize("freeze", [True, False])
def test_changed_weights_never_give_a_stale_result(freeze, compiles):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), torch.randn(4, 8)
    shared = model[1].bias.detach().numpy()
    compiled = torch.compile(model, backend="core", dynamic=False, options={"freeze": freeze})
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[0].weight.data.add_(1),
        lambda: shared.fill(3),
        lambda: model[0].bias.detach().numpy().fill(2),
        lambda: model[1].running_mean.data.add_(1),
        lambda: setattr(model[0].weight, "data", torch.randn(8, 8)),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(8, 8))),
        lambda: model[0].load_state_dict(nn.Linear(8, 8).state_dict()),
    ]
    for change in changes:
        change()
        agree(compiled(x), model(x))
        agree(compiled(x), model(x))
    assert len(compiles) == (len(changes) if freeze else 1)


def test_unchanged_weights_are_not_read_again(monkeypatch):
    model, x = convolutional()
    compiled = torch.compile(model, backend="core")
    compiled(x), compiled(x)
    monkeypatch.setattr(tensors, "xxhash", None)
    agree(compiled(x), model(x))


def test_a_change_reaches_every_size_and_each_instance_keeps_its_weights(compiles):
    with torch.inference_mode():
        layers = [nn.Linear(8, 8) for _ in range(2)]
        apply = torch.compile(lambda layer, x: (layer(x), x.shape[0] * 2), backend="core", dynamic=True)
        for _ in range(2):
            layers[0].weight.add_(1)
            for layer, rows in [(layer, rows) for rows in (3, 5, 3) for layer in layers]:
                x = torch.randn(rows, 8)
                result, twice = apply(layer, x)
                agree(result, layer(x))
                assert twice == 2 * rows
    assert len(compiles) == 6


def test_writes_to_inputs_and_buffers_happen(compiles):
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.relu_()
            return self.total * 2

    eager, model = Accumulator(), Accumulator()
    compiled = torch.compile(model, backend="core")
    for _ in range(3):
        x = torch.randn(4)
        y = x.clone()
        agree(compiled(x), eager(y))
        assert torch.equal(x, y) and torch.equal(model.total, eager.total)
    assert len(compiles) == 1
    with pytest.raises(cc.InputError, match="shares memory"):
        torch.compile(lambda a, b: a.add_(1) + b, backend="core")(x, x[:])


def test_a_view_of_an_input_stays_a_view_across_a_graph_break():
    def function(x):
        column, doubled = x.T[1], x * 2
        torch._dynamo.graph_break()
        column += doubled[:, 0]

    x = torch.randn(5, 3)
    y = x.clone()
    torch.compile(function, backend="core")(x[1:]), function(y[1:])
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
    compiled = torch.compile(function, backend="core")
    agree(compiled(x, y), function(x, y))
    with torch.autocast("cpu"):
        agree(compiled(x, y), function(x, y), 2e-2)


def test_mistakes_are_our_errors():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.enable_grad(), pytest.raises(cc.ModelError, match=r"gradients.*torch\.no_grad"):
        torch.compile(model, backend="core")(x)
    with pytest.raises(cc.InputError, match="Did you mean 'target'"):
        torch.compile(model, backend="core", options={"taget": "llvm"})(x)
    with pytest.raises(cc.ModelError, match="complex"):
        torch.compile(lambda x: torch.fft.fft(x), backend="core")(x)
    with pytest.raises(cc.ModelError, match="linalg_qr"):
        torch.compile(lambda x: torch.linalg.qr(x).Q, backend="core")(x)
    with pytest.raises(cc.ModelError, match=r"torch\.export\.export"):
        cc.compile(model, "llvm")
    with pytest.raises(cc.ModelError, match=r"model\.eval"):
        cc.compile(torch.export.export(nn.BatchNorm1d(4), (x,)), "llvm")


def test_an_exported_program_keeps_its_free_sizes():
    model, x = convolutional()
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    module = cc.compile(program, "llvm")
    for x in torch.randn(8, 3, 16, 16).split([3, 5]):
        agree(torch.from_numpy(module.run({"input": x})[0]), model(x))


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
