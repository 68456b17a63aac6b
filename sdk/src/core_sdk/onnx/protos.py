"""ONNX's messages as plain Python, so that the parsed file can be freed before compiling starts."""

from __future__ import annotations

import math
import mmap
import os
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import core_compiler as cc

from .frontend import contents, external_file
from .narrow import bits_of, holder_of

NARROW: dict[int, np.dtype[Any]] = {
    code: helper.tensor_dtype_to_np_dtype(code)
    for name, code in TensorProto.DataType.items()
    if re.fullmatch(r"U?INT[24]|FLOAT[468]E.*", name)
}
DTYPES: dict[int, cc.DType] = {
    **{helper.np_dtype_to_tensor_dtype(x.numpy): x for x in cc.DType if x is not cc.DType.INDEX},
    **{code: holder_of(kind) for code, kind in NARROW.items()},
}
"""The type in which each of ONNX's is held."""

MAX_DEPTH = 64
"""Graphs and functions within each other."""
TOO_DEEP = f"graphs and functions are nested more than {MAX_DEPTH} deep, or call themselves"

_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1f]|\0\0\0\0")
"""What text does not hold, in any encoding."""


def type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else f"number {code}"


def dtype_of(code: int) -> cc.DType:
    if code not in DTYPES or code in NARROW:
        raise cc.ModelError(f"the type {type_name(code)} is not supported here")
    return DTYPES[code]


class Reference(NamedTuple):
    """An attribute that stands for one of the enclosing function's."""

    name: str


class Port(NamedTuple):
    """An input or output of a graph. A size that is not fixed is its name, or "?"."""

    name: str
    code: int = 0
    shape: tuple[int | str, ...] | None = None
    sequence: bool = False
    optional: bool = False


@dataclass(eq=False)
class Node:
    domain: str
    op: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]
    overload: str = ""

    @property
    def kind(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def bodies(self) -> list[Body]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Body)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from around them."""
        return [*self.inputs, *(name for body in self.bodies for name in body.captures)]


@dataclass(eq=False)
class Body:
    """A graph or a function. Only a function has `opsets`, and `defaults` for attributes."""

    nodes: list[Node]
    inputs: list[Port]
    outputs: list[Port]
    constants: dict[str, cc.Value] = field(default_factory=dict)
    opsets: dict[str, int] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    source: bytes = b""
    """A subgraph's message, where ONNX needs it to write a function's body."""

    @cached_property
    def last_reads(self) -> dict[str, int]:
        """The position of the last node that reads each name."""
        reads = {name: n for n, node in enumerate(self.nodes) for name in node.reads}
        return reads | {port.name: len(self.nodes) for port in self.outputs}

    @cached_property
    def captures(self) -> list[str]:
        """The names that it takes from around it."""
        own = {name for node in self.nodes for name in node.outputs}
        own.update(self.constants, (port.name for port in self.inputs))
        return [name for name in self.last_reads if name not in own]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def _mark(domain: str, op: str, name: str, code: int) -> Node:
    """The node that gives a tensor a type that only stores. It keeps the tensor's name."""
    return Node(domain, op, name, [name], [name], {"to": code})


def _ordered(nodes: list[Node]) -> list[Node]:
    """The nodes, with each one that reads a later one's result moved to just after that."""
    pending = {name for node in nodes for name in node.outputs if name}
    waiting: dict[str, list[tuple[Node, Iterator[str]]]] = {}
    order, stack = [], [(node, iter(node.reads)) for node in reversed(nodes)]
    while stack:
        node, unseen = entry = stack.pop()
        if missing := next((name for name in unseen if name in pending), None):
            waiting.setdefault(missing, []).append(entry)
            continue
        order.append(node)
        pending.difference_update(node.outputs)
        stack += [entry for name in node.outputs for entry in reversed(waiting.pop(name, []))]
    return nodes if waiting else order  # lowering names the place at which a cycle starts


def load(model: object) -> tuple[onnx.ModelProto, Path | None]:
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    data = contents(path) if path else model
    try:
        proto = onnx.ModelProto.FromString(data) if isinstance(data, bytes) else data
    except DecodeError:
        proto = onnx.ModelProto()
    assert isinstance(proto, onnx.ModelProto)
    if not proto.graph.output or not proto.opset_import:
        raise cc.ModelError(f"{path or 'the model'} {_instead(data)}")
    return proto, path


def _instead(data: object) -> str:
    """What is wrong with something that is no model."""
    head = data[:64] if isinstance(data, bytes) else b""
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; fetch the model with `git lfs pull`"
    if len(head) > 8 and not _CONTROL.search(head):
        return (
            "is text, and a model is binary. If it is ONNX's 'textproto', 'onnxtxt' or 'json', convert it "
            "with onnx.save(onnx.load(path, format=that), new_path); if not, fetch it again"
        )
    return "is truncated, or is not an ONNX model; fetch or export it again"


def _off_heap(array: cc.Array) -> cc.Array:
    """A large array in pages of its own, which go back to the system once it has been packed."""
    if array.nbytes < 1 << 19:
        return array
    pages = np.frombuffer(mmap.mmap(-1, array.nbytes, access=mmap.ACCESS_COPY), array.dtype)
    pages[:] = array.reshape(-1)
    return pages.reshape(array.shape)


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@dataclass
class Parser:
    """Converts messages, noting in `unsupported` the names that have each type that we lack.

    An input that has an initialiser is that constant, unless it is one of those `given`.
    """

    path: Path | None = None
    given: Container[str] = ()
    unsupported: dict[str, list[str]] = field(default_factory=dict)
    depth: int = 0

    def graph(self, proto: onnx.GraphProto) -> Body:
        if self.depth > MAX_DEPTH:
            raise cc.ModelError(TOO_DEEP)
        given = {x.name for x in proto.input if x.name in self.given}
        tensors = [x for x in proto.initializer if x.name not in given]
        constants = {x.name: self.tensor(x, x.name) for x in tensors}
        constants |= {x.values.name: self.sparse(x) for x in proto.sparse_initializer}
        inputs = [self.port(x) for x in proto.input if x.name not in constants]
        marks = [_mark("core", "Stored", x.name, x.data_type) for x in tensors if x.data_type in NARROW]
        marks += [_mark("", "Cast", x.name, x.code) for x in inputs if x.code in NARROW and not x.sequence]
        return Body(marks + self.nodes(proto.node), inputs, [self.port(x) for x in proto.output], constants)

    def function(self, proto: onnx.FunctionProto) -> Body:
        return Body(
            self.nodes(proto.node),
            [Port(name) for name in proto.input],
            [Port(name) for name in proto.output],
            opsets=opsets_of(proto),
            defaults={x.name: self.attribute(x, proto.name) for x in proto.attribute_proto},
        )

    def nodes(self, protos: Iterable[onnx.NodeProto]) -> list[Node]:
        codes = {self.node(x): [a.t.data_type for a in x.attribute if a.name == "value"] for x in protos}
        nodes = []
        for node in _ordered(list(codes)):
            marks = (_mark("core", "Stored", y, x) for x in codes[node] if x in NARROW for y in node.outputs)
            nodes += [node, *marks]
        return nodes

    def node(self, proto: onnx.NodeProto) -> Node:
        name = proto.name or next(filter(None, proto.output), proto.op_type)
        attrs = {x.name: self.attribute(x, name) for x in proto.attribute}
        for x in proto.attribute:
            if isinstance(attrs[x.name], Body) and proto.op_type not in ("If", "Loop", "Scan"):
                attrs[x.name].source = x.g.SerializeToString()
            elif x.name in ("to", "dtype", "output_dtype") and x.i:
                self.check(x.i, name)
        inputs, outputs = list(proto.input), list(proto.output)
        return Node(_domain(proto.domain), proto.op_type, name, inputs, outputs, attrs, proto.overload)

    def attribute(self, proto: AttributeProto, owner: str) -> Any:
        if proto.ref_attr_name:
            return Reference(proto.ref_attr_name)
        match proto.type:
            case AttributeProto.GRAPH:
                return replace(self, given=(), depth=self.depth + 1).graph(proto.g)
            case AttributeProto.TENSOR:
                return self.tensor(proto.t, owner)
            case AttributeProto.SPARSE_TENSOR:
                return self.sparse(proto.sparse_tensor)
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in proto.strings]
        return helper.get_attribute_value(proto)

    def port(self, proto: onnx.ValueInfoProto) -> Port:
        kind = proto.type
        if optional := kind.HasField("optional_type"):
            kind = kind.optional_type.elem_type
        if sequence := kind.HasField("sequence_type"):
            kind = kind.sequence_type.elem_type
        if (nested := kind.WhichOneof("value")) not in (None, "tensor_type"):
            self.unsupported.setdefault(nested.removesuffix("_type"), []).append(proto.name)
        tensor, shape = kind.tensor_type, None
        if tensor.elem_type:
            self.check(tensor.elem_type, proto.name)
        if tensor.HasField("shape"):
            shape = tuple(
                x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?"
                for x in tensor.shape.dim
            )
        return Port(proto.name, tensor.elem_type, shape, sequence, optional)

    def check(self, code: int, owner: str) -> bool:
        if code not in DTYPES:
            self.unsupported.setdefault(type_name(code), []).append(owner)
        return code in DTYPES

    def tensor(self, proto: TensorProto, owner: str) -> cc.Value:
        if not self.check(proto.data_type, owner):
            return cc.constant(0)
        try:
            external = proto.data_location == TensorProto.EXTERNAL
            array = self.external(proto) if external else _off_heap(numpy_helper.to_array(proto))
            return cc.constant(array, DTYPES[proto.data_type], copy=False)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise cc.ModelError(f"the tensor {owner!r} is damaged ({error})") from None

    def external(self, proto: TensorProto) -> cc.Array:
        if self.path is None:
            raise cc.ModelError("the model's weights are in other files; give its path instead")
        entries = {entry.key: entry.value for entry in proto.external_data}
        path = external_file(self.path, entries["location"])
        dtype, count = DTYPES[proto.data_type].numpy, math.prod(proto.dims)
        if narrow := proto.data_type in NARROW:
            dtype, count = np.dtype("uint8"), cc.ceil_div(count * bits_of(NARROW[proto.data_type]), 8)
        offset = int(entries.get("offset", 0))
        try:
            if offset + count * dtype.itemsize > path.stat().st_size:
                raise cc.FileError(f"{path} is truncated: it ends before the tensor {proto.name!r}")
            data = np.fromfile(path, dtype, count, offset=offset)
        except OSError as error:
            raise cc.FileError(f"cannot read {path}: {error.strerror}") from None
        if not narrow:
            return data.reshape(proto.dims)
        return numpy_helper.to_array(
            TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=bytes(data))
        )

    def sparse(self, proto: onnx.SparseTensorProto) -> cc.Value:
        name = proto.values.name
        values, places = (self.tensor(x, name).array() for x in (proto.values, proto.indices))
        try:
            dense = np.zeros(proto.dims, values.dtype)
            flat = places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)
            dense.put(flat, values)
        except MemoryError:
            raise cc.ModelError(f"the tensor {name!r} is too large for this machine's memory") from None
        except (ValueError, TypeError, IndexError) as error:
            raise cc.ModelError(f"the tensor {name!r} is damaged ({error})") from None
        return cc.constant(dense, copy=False)
