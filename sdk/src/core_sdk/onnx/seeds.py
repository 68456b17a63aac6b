"""Hands a seed to each node that draws random numbers.

The seed is an input of the model. A function takes it as one more argument and a loop carries it,
each stirring it, so that no two calls or iterations draw the same numbers.
"""

from collections.abc import Mapping
from itertools import count

from onnx import TensorProto

import core_compiler as cc

from .protos import MAX_DEPTH, TOO_DEEP, Body, Node, Port

SEED = "random_seed"

DRAWS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)
_CARRIED = {"Loop": (2, 1), "Scan": (0, 0)}
"""Where the carried values start among the body's inputs, and among its outputs."""


def add_seed(main: Body, functions: Mapping[tuple[str, str, str], Body]) -> None:
    streams, seeded = count(), dict[Body, bool]()

    def stir(name: str) -> Node:
        stream = next(streams)
        return Node("core", "Stir", name, [SEED], [f"{SEED}.{stream}"], {"stream": stream})

    def draws(body: Body, depth: int) -> bool:
        """Whether a body needs the seed. It is rewritten the first time that this is asked."""
        if depth > MAX_DEPTH:
            raise cc.ModelError(TOO_DEEP)
        if body not in seeded:
            body.nodes = [new for node in body.nodes for new in rewritten(node, depth + 1)]
            for cached in ("last_reads", "captures"):
                vars(body).pop(cached, None)
            seeded[body] = SEED in body.captures
            if seeded[body] and (body is main or body in functions.values()):
                body.inputs.insert(
                    len(body.inputs) if body is main else 0, Port(SEED, TensorProto.UINT64, ())
                )
        return seeded[body]

    def rewritten(node: Node, depth: int) -> list[Node]:
        if function := functions.get((node.domain, node.op, node.overload)):
            if draws(function, depth):
                node.inputs.insert(0, (stirred := stir(node.name)).outputs[0])
                return [stirred, node]
        elif node.kind in DRAWS:
            node.inputs.insert(0, SEED)
            node.attrs["stream"] = next(streams)
        for body in node.bodies:
            if draws(body, depth) and node.kind != "If":
                if node.kind not in _CARRIED:
                    raise cc.ModelError(f"node {node.name!r} ({node.kind}) cannot draw random numbers")
                before, after = _CARRIED[node.kind]
                body.nodes.append(stirred := stir(node.name))
                body.inputs.insert(before, Port(SEED))
                body.outputs.insert(after, Port(stirred.outputs[0]))
                for cached in ("last_reads", "captures"):
                    vars(body).pop(cached, None)
                node.inputs[before:before] = [*[""] * (before - len(node.inputs)), SEED]
                node.outputs.insert(0, "")
        return [node]

    everything = [node for body in (main, *functions.values()) for node in body.walk()]
    if any(node.kind in DRAWS for node in everything):
        if any(SEED in (*node.inputs, *node.outputs) for node in everything):
            raise cc.ModelError(f"a model that draws random numbers is given {SEED!r}; rename its own")
        draws(main, 0)
