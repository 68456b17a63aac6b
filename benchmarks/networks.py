"""The GPU benchmarks' networks, as PyTorch modules with random weights, and their ONNX exports."""

from itertools import pairwise

import numpy as np
import torch
from models import WORDS, image, tokens


class FirstOutput(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, *args):
        return self.network(*args)[0]


def convolutional(name, **options):
    """Batch norms are fitted to random data, so that activations keep their size, and folded."""
    import torchvision
    from torch.fx.experimental.optimization import fuse

    network = torchvision.models.get_model(name, **options)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            torch.nn.init.uniform_(norm.weight, 0.5, 1.0)
            torch.nn.init.uniform_(norm.bias, 0.5, 1.0)
    network.train()(torch.randn(4, 3, 224, 224))
    has_norms = any(isinstance(x, torch.nn.BatchNorm2d) for x in network.modules())
    return fuse(network.eval(), inplace=True) if has_norms else network


def transformer(architecture, *arguments, **config):
    import transformers

    kind = getattr(transformers, architecture)
    return FirstOutput(kind(kind.config_class(**config), *arguments))


def fsrcnn():
    """The super-resolution network of Dong et al., for three times the size."""
    nn, channels, sizes = torch.nn, (3, 56, 12, 12, 12, 12, 12, 56), (5, 1, 3, 3, 3, 3, 1)
    layers = [
        layer
        for (a, b), size in zip(pairwise(channels), sizes, strict=True)
        for layer in (nn.Conv2d(a, b, size, padding=size // 2), nn.PReLU(b))
    ]
    return nn.Sequential(*layers, nn.ConvTranspose2d(56, 3, 9, 3, 4, 2))


MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
FITTED = {  # The GPU heuristics were first fitted to these.
    "resnet50": (lambda: convolutional("resnet50"), image()),
    "mobilenetv2": (lambda: convolutional("mobilenet_v2"), image()),
    "minilm": (lambda: transformer("BertModel", False, **MINILM), tokens()),
    "vit": (lambda: transformer("ViTForImageClassification", num_labels=1000), image()),
}
OTHERS = {
    "efficientnet": (lambda: convolutional("efficientnet_b0"), image()),
    "convnext": (lambda: convolutional("convnext_tiny"), image()),
    "resnext": (lambda: convolutional("resnext50_32x4d"), image()),
    "regnet": (lambda: convolutional("regnet_x_800mf"), image()),
    "googlenet": (lambda: convolutional("googlenet", aux_logits=False, init_weights=False), image()),
    "shufflenet": (lambda: convolutional("shufflenet_v2_x1_0"), image()),
    "swin": (lambda: transformer("SwinForImageClassification", num_labels=1000), image()),
    "segformer": (lambda: transformer("SegformerForSemanticSegmentation", num_labels=19), image(160, 288)),
    "bit": (lambda: transformer("BitForImageClassification", num_labels=1000), image(200, 152)),
    "fsrcnn": (fsrcnn, image(360, 640)),
    "t5": (lambda: transformer("T5EncoderModel"), tokens(45, WORDS[:1])),
}
NETWORKS = FITTED | OTHERS


def build(name, networks=NETWORKS):
    torch.manual_seed(0)
    network = networks[name][0]().eval()
    for title, parameter in network.named_parameters():
        if title.endswith("bias") and not parameter.any():
            parameter.normal_(0, 0.02)
    return network


def inputs_for(name, batch, networks=NETWORKS):
    return networks[name][1](batch, np.random.default_rng(0))


class Narrowed(torch.nn.Module):
    """A float32 network whose inputs and result are of another float type."""

    def __init__(self, network, dtype):
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, *args):
        return self.network(*(x.float() if x.is_floating_point() else x for x in args)).to(self.dtype)


def export(network, inputs, path):
    arguments = tuple(map(torch.as_tensor, inputs.values()))
    options = {"opset_version": 17, "dynamo": False}
    torch.onnx.export(network, arguments, path, input_names=list(inputs), **options)
