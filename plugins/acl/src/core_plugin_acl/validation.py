"""Asks the library's own `validate()`, through a small module that runs where the library can."""

from __future__ import annotations

import math
import re
from functools import cache, lru_cache

import core_compiler as cc
from core_compiler import ir

from .installation import Installation
from .layers import Kind, Layer

_ANSWER_BYTES = 512


def _unknowable(*_: cc.Array) -> cc.Array:
    raise cc.ModelError("only the library knows what it accepts")


_VALIDATE = ir.Intrinsic(
    "acl.validate",
    "acl",
    ("int32*", "uint8*"),
    None,
    {"llvm": f"call void @core_acl_validate(ptr $0, ptr $1, i32 {_ANSWER_BYTES})"},
    _unknowable,
    {"llvm": "declare void @core_acl_validate(ptr, ptr, i32)"},
)


def _define(words: ir.Buffer) -> cc.Procedure:
    def build(k: ir.Builder, out: ir.Buffer) -> None:
        k.call(_VALIDATE, words.address(), out.address())

    return cc.Procedure((_ANSWER_BYTES,), "uint8", build, _unknowable)


_ASK = cc.Op("acl_validate", _define, cc.Role.OPAQUE)


@cache
def _oracle(target: cc.Target, _: Installation, words: int) -> cc.Module:
    graph = cc.Graph()
    graph.output("answer", _ASK(graph.input("layer", (words,), "int32")))
    return cc.compile(graph, target)


@lru_cache(maxsize=4096)
def _answer(oracle: cc.Module, layer: Layer) -> str:
    (answer,) = oracle.run({"layer": layer.words()})
    text = answer.tobytes().partition(b"\0")[0].decode(errors="replace")
    return " ".join(re.sub(r"^(ERROR )?in .*?:\d+: (?=\S)", "", text).split())


def _fault_of_old_versions(layer: Layer) -> str | None:
    """What 20.08 gets wrong in a layer that its `validate()` accepts."""
    if not layer.dtype.is_float:
        return None
    if layer.kind is Kind.MAX_POOL:
        return "loses minus infinity in max pooling"
    if layer.kind not in (Kind.CONV, Kind.DENSE):
        return None
    window = layer.window
    if math.prod(window.size) * layer.image[3] < 4 and layer.filters % 4:
        return "loses NaN in so small a product"
    if math.prod(layer.result[:3]) == 1 and any(map(math.isfinite, layer.bounds)):
        return "loses NaN in the activation of a single row"
    return None


def objection(layer: Layer, target: cc.Target) -> str | None:
    """Why the target's library rejects a layer, or None if it does not."""
    installation = Installation.of(target.options)
    if installation.is_old and (fault := _fault_of_old_versions(layer)):
        return f"version {installation.version} {fault}"
    build = target.options.model_dump(include={"mtriple", "version", "library", "sysroot", "ndk"})
    plain = cc.Target.parse({"kind": "acl", "num_cores": 1, **build})
    oracle = _oracle(plain, installation, len(layer.words()))
    answer = _answer(oracle, layer)
    return f"the library's validate() says: {answer}" if answer else None
