"""Products of int8 by int8 weights, summed in int32, against `torch._int_mm`. Times are as in gpu.py."""

from functools import partial

import torch
from gpu import finished, milliseconds

import core_compiler as cc

SHAPES = [(8192, 4096, 4096), (16384, 768, 3072), (128, 4096, 4096)]


def main():
    print("rows depth columns: ms for torch._int_mm, for ours, ratio")
    for rows, depth, columns in SHAPES:
        x, weights = (torch.randint(-128, 128, (n, depth), dtype=torch.int8).cuda() for n in (rows, columns))
        graph = cc.Graph()
        graph.output("y", graph.input("x", (rows, depth), "int8") @ cc.constant(weights.T.cpu().numpy()))
        ours = partial(cc.compile(graph, "cuda").run, {"x": x})
        peer = partial(finished, partial(torch._int_mm, x, weights.T))  # in the layout that cuBLAS prefers
        assert torch.equal(torch.from_dlpack(ours()[0]), peer())
        rounds = [[milliseconds(run) for run in (peer, ours)] for _ in range(2)]
        theirs, own = map(min, zip(*rounds, strict=True))
        print(f"{rows} {depth} {columns}: {theirs:.3f} {own:.3f} {theirs / own:.2f}")


if __name__ == "__main__":
    main()
