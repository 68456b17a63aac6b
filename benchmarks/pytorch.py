"""`torch.compile(backend="core")` against eager PyTorch on a CPU. It needs torch and transformers.

python benchmarks/pytorch.py
"""

import time

import torch
import transformers as hub
from common import race, relative_error


def cases():
    yield "a small MLP", torch.nn.Sequential(torch.nn.Linear(48, 16), torch.nn.ReLU()), torch.randn(1, 48)
    yield "ResNet-50, 192×192", hub.ResNetModel(hub.ResNetConfig()), torch.randn(1, 3, 192, 192)  # noqa: RUF001
    yield "DistilBERT, 50 tokens", hub.DistilBertModel(hub.DistilBertConfig()), torch.randint(999, (1, 50))


@torch.no_grad()
def main():
    print("| Model | First call, s | Ours, ms | Eager | Ratio |\n|---|---|---|---|---|")
    for name, network, x in cases():
        compiled, start = torch.compile(network.eval(), backend="core"), time.perf_counter()
        result = compiled(x)[0]
        first = time.perf_counter() - start
        assert relative_error(result, network(x)[0]) < 1e-4
        ours, eager = race({"ours": lambda: compiled(x), "eager": lambda: network(x)}, rounds=3).values()
        print(f"| {name} | {first:.1f} | {ours * 1e3:.3g} | {eager * 1e3:.3g} | {eager / ours:.2f}x |")


if __name__ == "__main__":
    main()
