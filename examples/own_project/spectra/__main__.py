import numpy as np

import core_compiler as cc

from .energy import energy

graph = cc.Graph()
graph.output("loudness", cc.ops.sqrt(energy(graph.input("frames", (100, 256))) / 256.0))
module = cc.compile(graph, "llvm")
print(module.explain())

frames = np.random.default_rng(0).standard_normal((100, 256), np.float32)
frames[42] *= 3
(loudness,) = module.run({"frames": frames})
print(f"The loudest frame is {loudness.argmax()}.")
