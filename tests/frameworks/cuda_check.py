"""`torch.compile` on CUDA tensors. Run it as a script, on a machine with a GPU and PyTorch."""

import torch
from torch import nn

from core_sdk.frameworks import tensors
from core_sdk.frameworks.dynamo import backend

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).cuda().eval()
x = torch.randn(8, 64, device="cuda")
compiled = torch.compile(model, backend=backend)
with torch.no_grad():
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
        model[0].bias.data.add_(1)
    compiled(x)
    tensors.xxhash = None  # unchanged weights must not be read again
    torch.testing.assert_close(compiled(x * 2), model(x * 2), atol=1e-4, rtol=1e-4)
print("it agrees with PyTorch on", torch.cuda.get_device_name())
