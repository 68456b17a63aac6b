"""`torch.compile` on CUDA tensors. Run it as a script, on a machine with a GPU and PyTorch."""

import logging

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from core_sdk.torch.dynamo import backend, log

left = logging.Handler(logging.WARNING)
left.emit = lambda record: messages.append(record.getMessage())
log.addHandler(left)
messages = []


def check(compiled, function, *args, tolerance=2e-3):
    torch.testing.assert_close(compiled(*args), function(*args), atol=tolerance, rtol=tolerance)


def attention(q, mask):
    attend = functional.scaled_dot_product_attention
    return attend(q, q, q, is_causal=True), attend(q, q, q, mask)


with torch.no_grad():
    x = torch.randn(2, 8, 8, 8, device="cuda")
    for freeze in (False, True):
        torch.compiler.reset()
        model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Linear(6, 6)).cuda().eval()
        compiled, alias = (
            torch.compile(model, backend=backend, options={"freeze": freeze}),
            model[0].bias.data,
        )
        for _ in range(2):
            check(compiled, model, x)
            alias.add_(1)
    for dtype in (torch.float32, torch.float16):
        q = torch.randn(1, 2, 32, 64, device="cuda", dtype=dtype)
        mask = torch.from_numpy(np.tri(32, k=4, dtype=bool)).cuda()
        check(torch.compile(attention, backend=backend), attention, q, mask, tolerance=1e-2)
assert not messages, messages
print("it agrees with PyTorch", torch.__version__, "on", torch.cuda.get_device_name())
