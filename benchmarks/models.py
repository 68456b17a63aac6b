"""The benchmark models, as ONNX files that are fetched or exported on first use.

Exporting needs PyTorch and transformers (`make bench` installs them); nothing else here does.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import platformdirs

FOLDER = Path(platformdirs.user_cache_dir("core-compiler-benchmarks"))


def image(size=224, width=None):
    return lambda batch, rng: {"x": rng.standard_normal((batch, 3, size, width or size), np.float32)}


def tokens(length=128, names=("input_ids", "attention_mask", "token_type_ids")):
    def make(batch, rng):
        arrays = {
            "input_ids": rng.integers(1000, 20000, (batch, length)),
            "attention_mask": np.ones((batch, length), np.int64),
            "token_type_ids": np.zeros((batch, length), np.int64),
        }
        return {name: arrays[name] for name in names}

    return make


@dataclass
class Model:
    name: str
    write: Callable = field(repr=False)
    make_inputs: Callable = field(repr=False)
    batch: int = 1

    @property
    def path(self):
        path = FOLDER / f"{self.name}.onnx"
        if not path.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                self.write(self, Path(scratch) / path.name)
                (Path(scratch) / path.name).rename(path)
        return path

    def inputs(self, batch=1, seed=0):
        return self.make_inputs(batch, np.random.default_rng(seed))


def fetched(repository, file):
    def write(_, path):
        from huggingface_hub import hf_hub_download

        path.write_bytes(Path(hf_hub_download(repository, file)).read_bytes())

    return write


def exported(build):
    """Exports the module that `build(transformers, torch)` gives, with a symbolic batch."""

    def write(model, path):
        import torch
        import transformers

        torch.manual_seed(0)
        network = build(transformers, torch).eval()
        inputs = {name: torch.from_numpy(array) for name, array in model.inputs(2).items()}

        class FirstOutput(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.network = network

            def forward(self, *args):
                return self.network(*args)[0]

        torch.onnx.export(
            FirstOutput().eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["y"],
            dynamic_axes={name: {0: "batch"} for name in inputs},
            opset_version=17,
            dynamo=False,
        )

    return write


def pretrained(name):
    return exported(lambda hub, _: hub.AutoModelForImageClassification.from_pretrained(name))


def seeded(architecture, **config):
    """A transformers architecture with random weights, and batch norms fitted to random data."""

    def build(hub, torch):
        kind = getattr(hub, architecture)
        network = kind(kind.config_class(**config))
        norms = [m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
            torch.nn.init.uniform_(norm.weight, 0.5, 1.0)
            torch.nn.init.uniform_(norm.bias, 0.0, 1.0)
        if norms:
            with torch.no_grad():
                network.train()(torch.randn(8, 3, 224, 224))
        return network

    return exported(build)


def ssd300(_, torch):
    """The VGG-16 SSD of Liu et al. for 21 classes, as far as its boxes and scores."""
    nn = torch.nn

    def convs(*channels, **options):
        options = {"kernel_size": 3, "padding": 1} | options
        pairs = zip(channels, channels[1:], strict=False)  # noqa: RUF007
        return [layer for a, b in pairs for layer in (nn.Conv2d(a, b, **options), nn.ReLU())]

    def extra(channels, middle, **options):
        return convs(channels, middle, kernel_size=1, padding=0) + convs(middle, 2 * middle, **options)

    half = nn.MaxPool2d(2, ceil_mode=True)
    early = [*convs(3, 64, 64), half, *convs(64, 128, 128), half]
    fc6 = convs(512, 1024, padding=6, dilation=6)
    fc7 = convs(1024, 1024, kernel_size=1, padding=0)
    stages = [
        [*early, *convs(128, 256, 256, 256), half, *convs(256, 512, 512, 512)],
        [half, *convs(512, 512, 512, 512), nn.MaxPool2d(3, 1, 1), *fc6, *fc7],
        extra(1024, 256, stride=2),
        extra(512, 128, stride=2),
        extra(256, 128, padding=0),
        extra(256, 128, padding=0),
    ]
    sources = [(512, 4), (1024, 6), (512, 6), (256, 6), (256, 4), (256, 4)]

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList(nn.Sequential(*stage) for stage in stages)
            self.boxes = nn.ModuleList(nn.Conv2d(c, n * 4, 3, padding=1) for c, n in sources)
            self.scores = nn.ModuleList(nn.Conv2d(c, n * 21, 3, padding=1) for c, n in sources)
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight)

        def forward(self, x):
            found = []
            for number, stage in enumerate(self.stages):
                x = stage(x)
                source = x if number else 20 * nn.functional.normalize(x)
                heads = ((self.boxes[number], 4), (self.scores[number], 21))
                found.append(
                    [head(source).permute(0, 2, 3, 1).reshape(x.shape[0], -1, n) for head, n in heads]
                )
            return (torch.cat([torch.cat(parts, 1) for parts in zip(*found, strict=True)], 2),)

    return Detector()


def quantized(source):
    """ONNX Runtime's static QDQ quantisation of another model."""

    def write(model, path):
        from onnxruntime import quantization

        class Calibration(quantization.CalibrationDataReader):
            batches = (model.inputs(seed=seed) for seed in range(4))

            def get_next(self):
                return next(self.batches, None)

        quantization.quantize_static(
            MODELS[source].path,
            path,
            Calibration(),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
        )

    return write


def tiny(_, torch):
    """A model so small that only the cost of a call shows."""

    class Tiny(torch.nn.Sequential):
        def forward(self, x):
            return (super().forward(x.flatten(1)),)

    return Tiny(torch.nn.Linear(48, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))


WORDS = ("input_ids", "attention_mask")
UNSEEN = [  # picked once the heuristics were settled, at odd sizes and batches
    Model("segformer", seeded("SegformerForSemanticSegmentation", num_labels=19), image(160, 288)),
    Model("mobilevit", seeded("MobileViTForImageClassification", num_labels=1000), image(192), batch=3),
    Model("poolformer", seeded("PoolFormerForImageClassification", num_labels=1000), image(176), batch=2),
    Model("bit", seeded("BitForImageClassification", num_labels=1000), image(200, 152)),
    Model("t5", seeded("T5EncoderModel"), tokens(45, WORDS), batch=3),
    Model("clip-text", seeded("CLIPTextModel"), tokens(77, WORDS), batch=5),
]
MINILM = "Xenova/all-MiniLM-L6-v2"
BASIC = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}

MODELS = {
    model.name: model
    for model in [
        Model("resnet50", pretrained("microsoft/resnet-50"), image()),
        Model("resnet18", seeded("ResNetForImageClassification", num_labels=1000, **BASIC), image()),
        Model(
            "mobilenetv2",
            seeded("MobileNetV2ForImageClassification", num_labels=1000, tf_padding=False),
            image(),
        ),
        Model("minilm", fetched(MINILM, "onnx/model.onnx"), tokens()),
        Model("minilm-int8", fetched(MINILM, "onnx/model_quantized.onnx"), tokens()),
        Model("vit", pretrained("google/vit-base-patch16-224"), image()),
        Model("tiny", exported(tiny), image(4)),
        Model("ssd300", exported(ssd300), image(300)),
        Model("resnet50-int8", quantized("resnet50"), image()),
        Model("mobilenetv2-int8", quantized("mobilenetv2"), image()),
        *UNSEEN,
    ]
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(MODELS[name].path)
