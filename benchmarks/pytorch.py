"""`torch.compile(backend="core")` against Inductor with freezing, on a CPU. It needs torch and transformers.

python benchmarks/pytorch.py [tiny] [resnet] [distilbert] [generate]

Each first call is timed in a process of its own: with empty caches, then again with what that left.
The models have random weights.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch
import torch._inductor.config
import transformers as hub
from common import race, relative_error

SMOLLM2_135M = dict(
    vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9,
    num_key_value_heads=3, tie_word_embeddings=True,
)  # fmt: skip
CASES = {
    "tiny": ("One tiny layer", lambda: (torch.nn.Linear(48, 16), torch.randn(1, 48))),
    "resnet": ("ResNet-50", lambda: (hub.ResNetModel(hub.ResNetConfig()), torch.randn(1, 3, 224, 224))),
    "distilbert": (
        "DistilBERT, 128 tokens",
        lambda: (hub.DistilBertModel(hub.DistilBertConfig()), torch.randint(999, (1, 128))),
    ),
    "generate": (
        "SmolLM2-135M, `generate` 32 after 32",
        lambda: (hub.LlamaForCausalLM(hub.LlamaConfig(**SMOLLM2_135M)), torch.randint(999, (1, 32))),
    ),
}


def prepare(case, backend):
    """A function that makes one call, and gives a tensor to check."""
    torch.manual_seed(0)
    model, x = CASES[case][1]()
    model.eval()
    torch._inductor.config.freezing = backend == "inductor"  # Dynamo reads it too, at the first call
    if backend:
        model.forward = torch.compile(model.forward, backend=backend)
    options = dict(min_new_tokens=32, max_new_tokens=32, output_logits=True, return_dict_in_generate=True)

    def call():
        if case != "generate":
            return model(x)[0]
        return model.generate(x, do_sample=False, pad_token_id=0, **options).logits[-1]

    return call


def first_call(case, backend):
    return float(subprocess.check_output([sys.executable, __file__, "--first", case, backend]).split()[-1])


def main(cases):
    print(
        "| Model | Cold, s | Inductor | Restart, s | Inductor | Dynamo alone | Warm, ms | Inductor | Ratio |"
    )
    print("|---" * 9 + "|")
    for case in cases:
        firsts = [first_call(case, x) for x in ("core", "inductor", "core", "inductor", "eager")]
        runs, expected = {}, prepare(case, None)()
        for backend in ("core", "inductor"):
            runs[backend] = prepare(case, backend)
            assert relative_error(runs[backend](), expected) < 1e-4
        ours, theirs = race(runs, rounds=3).values()
        cells = [*(f"{x:.1f}" for x in firsts), f"{ours * 1e3:.3g}", f"{theirs * 1e3:.3g}"]
        print(f"| {CASES[case][0]} | {' | '.join(cells)} | {theirs / ours:.2f}x |", flush=True)
        torch.compiler.reset()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if sys.argv[1:2] == ["--first"]:
        call, start = prepare(*sys.argv[2:]), time.perf_counter()
        call()
        print(time.perf_counter() - start)
    else:
        with tempfile.TemporaryDirectory() as caches:
            os.environ.update(CORE_CACHE_DIR=f"{caches}/core", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
            main(sys.argv[1:] or CASES)
