"""A checkpoint as a `cc.Traceable`. It states no shapes, so the graph is built once the inputs' are known."""

import ast
import json
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import core_compiler as cc

from . import detection, layers
from .parameters import read_parameters
from .plugin import contents

_OPERATORS = layers.OPERATORS | detection.OPERATORS
_IGNORED = re.compile(
    r"__.*__|cudnn_.*|.*_mult|workspace|num_(filter|hidden|args)|ctx_group|momentum|use_global_stats"
)
"""Attributes that matter only to training or to MXNet's own kernels, or that the shapes repeat."""
_MALFORMED = (
    struct.error,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


class _Node(NamedTuple):
    op: str
    name: str
    inputs: list[tuple[int, int]]
    """Each is a node, and the number of one of its results."""
    attrs: dict[str, Any]

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "_Node":
        stated = entry.get("param", {}) | entry.get("attr", {}) | entry.get("attrs", {})
        attrs = {key: _literal(text) for key, text in stated.items() if not _IGNORED.fullmatch(key)}
        inputs = [(int(node), int(result)) for node, result, *_ in entry["inputs"]]
        op, given = str(entry["op"]), {key: x for key, x in attrs.items() if x not in (None, ())}
        return cls(op, str(entry["name"]), inputs[:1] if op in layers.LOSSES else inputs, given)


def _literal(text: str) -> Any:
    """Attributes are Python's spellings of their values, some of them Python 2's."""
    try:
        return ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text).title() if text != "inf" else "1e999")
    except (ValueError, SyntaxError):
        return text


@contextmanager
def _blaming(subject: object, problem: str) -> Iterator[None]:
    try:
        yield
    except (*_MALFORMED, cc.ModelError) as error:
        raise cc.ModelError(f"{subject} {problem} ({error})") from None


class Network(cc.Traceable):
    def __init__(self, symbol: Path, parameters: Path) -> None:
        with _blaming(parameters, "is damaged, or does not hold MXNet's dense arrays"):
            self.weights = {name: cc.constant(x) for name, x in read_parameters(contents(parameters)).items()}
        with _blaming(symbol, "is damaged, or is not an MXNet symbol"):
            document = json.loads(contents(symbol))
            nodes = dict(enumerate(map(_Node.of, document["nodes"])))
            self.heads = [(int(node), int(result)) for node, result, *_ in document["heads"]]
            needed = {node for node, _ in self.heads}
            for number in reversed(nodes):
                needed.update(node for node, _ in nodes[number].inputs if number in needed)
            self.nodes = {number: nodes[number] for number in sorted(needed)}
            names = [f"{nodes[node].name}_output{result or ''}" for node, result in self.heads]
            if not names or len(set(names)) < len(names):
                raise ValueError("it needs outputs, each with a name of its own")
        if missing := {x.op: x.name for x in self.nodes.values() if x.op not in ("null", *_OPERATORS)}:
            lines = (f"\n  the operator {op!r}, in {name!r}" for op, name in missing.items())
            raise cc.ModelError(f"{symbol} uses what is not supported:{''.join(lines)}")
        given = [x.name for x in self.nodes.values() if x.op == "null" and x.name not in self.weights]
        if lost := [name for name in given if name.endswith(("_weight", "_bias", "_gamma", "_beta"))]:
            raise cc.ModelError(
                f"{parameters} lacks {lost[0]!r}; give the parameters that were saved with {symbol}"
            )
        self.inputs = [cc.Parameter(name, cc.DType.FLOAT32, None) for name in dict.fromkeys(given)]
        self.outputs = [cc.Parameter(name, cc.DType.FLOAT32, None) for name in names]

    def trace(self, trace: cc.Trace, arguments: Sequence[cc.Argument]) -> list[cc.Value]:
        known: dict[str, Any] = self.weights | {
            x.name: y for x, y in zip(self.inputs, arguments, strict=True)
        }
        results: dict[tuple[int, int], cc.Value] = {}
        for number, node in self.nodes.items():
            with _blaming(f"node {node.name!r} ({node.op})", "cannot be compiled"):
                inputs = [results[source] for source in node.inputs]
                if node.op == "BatchNorm" and len(inputs) == 3:  # before MXNet 0.9, a symbol left these out
                    inputs += [known[f"{node.name}_moving_{name}"] for name in ("mean", "var")]
                made = known[node.name] if node.op == "null" else _OPERATORS[node.op](*inputs, **node.attrs)
                for place, value in enumerate(made if isinstance(made, list) else [made]):
                    results[number, place] = value.label(node.name)
        with _blaming("an output", "is not computed"):
            return [results[head] for head in self.heads]
