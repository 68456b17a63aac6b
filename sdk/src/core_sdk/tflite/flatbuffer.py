"""A TFLite file's tables as plain Python."""

import math
import re
import struct
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tflite  # type: ignore[import-untyped]
from flatbuffers import flexbuffers  # type: ignore[import-untyped]
from onnx import TensorProto, helper

import core_compiler as cc

DAMAGE = (struct.error, ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)
"""What following a damaged file's offsets and numbers can raise."""

_ONNX_NAMES = {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}
_MAX_DENSE = 1 << 28
"""Elements of a sparse tensor, once it is written out."""

_STRUCTS = {
    "Convolution2DTransposeBias": ("padding", "stride_w", "stride_h"),
    **dict.fromkeys(
        ("MaxPoolingWithArgmax2D", "MaxUnpooling2D"),
        ("padding", "stride_w", "stride_h", "filter_width", "filter_height", "fused_activation_function"),
    ),
}
"""MediaPipe's operators keep their options as a C structure, which starts with these integers."""


class Grid(NamedTuple):
    """An integer q stands for (q - zero) * scale. There is one of each, or one for each place on `axis`."""

    scale: tuple[float, ...]
    zero: tuple[int, ...]
    axis: int = 0


@dataclass
class Tensor:
    name: str
    code: int
    """ONNX's number for its type."""
    shape: list[int]
    """A size that is free is -1."""
    grid: Grid | None
    data: cc.Array | None


class Operator(NamedTuple):
    """Tensors are given by their numbers; -1 is one that is left out."""

    kind: str
    inputs: list[int]
    outputs: list[int]
    options: dict[str, Any]


class Subgraph(NamedTuple):
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: list[int]
    outputs: list[int]


class Entry(NamedTuple):
    """A signature: its subgraph, and what it calls that one's inputs and outputs."""

    subgraph: int
    inputs: dict[int, str]
    outputs: dict[int, str]


@cache
def _name(enum: type, number: int) -> str:
    return next((name for name, x in vars(enum).items() if x == number), f"number {number}")


def _member(owner: Any, field: str, union: type) -> Any:
    """The table that a union holds, if it holds one that the schema knows."""
    kind, found = (
        getattr(tflite, _name(union, getattr(owner, f"{field}Type")()), None),
        getattr(owner, field)(),
    )
    if not kind or not found:
        return None
    (table := kind()).Init(found.Bytes, found.Pos)
    return table


def _tables(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(n) for n in range(getattr(table, f"{field}Length")())]


def _vector(table: Any, field: str) -> cc.Array:
    found = getattr(table, f"{field}AsNumpy")()
    return found if isinstance(found, np.ndarray) else np.empty(0, np.uint8)


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


class File:
    def __init__(self, data: bytes) -> None:
        self._data, self._model = data, tflite.Model.GetRootAs(data)
        self._kinds = list(map(_kind, _tables(self._model, "OperatorCodes")))
        self.entries = {_text(x.SignatureKey()): _entry(x) for x in _tables(self._model, "SignatureDefs")}

    def subgraph(self, number: int) -> Subgraph:
        graph = self._model.Subgraphs(range(self._model.SubgraphsLength())[number])
        tensors = list(map(self._tensor, _tables(graph, "Tensors")))
        operators = list(map(self._operator, _tables(graph, "Operators")))
        return Subgraph(tensors, operators, *_ends(graph))

    def _operator(self, table: Any) -> Operator:
        kind, custom = self._kinds[table.OpcodeIndex()], _vector(table, "CustomOptions").tobytes()
        if fields := _STRUCTS.get(kind):
            options = dict(zip(fields, struct.unpack_from(f"<{len(fields)}i", custom), strict=True))
            options["padding"] -= 1  # C's enumeration starts with "unknown"
        elif kind == "TFLite_Detection_PostProcess":
            found = flexbuffers.GetRoot(custom).AsMap
            pairs = zip(found.Keys, found.Values, strict=True)
            options = {key.AsKey: x.Value for key, x in pairs if x.IsNumeric or x.IsBool}
        else:
            options = _options(table, "BuiltinOptions") | _options(table, "BuiltinOptions2")
        return Operator(kind, *_ends(table), options)

    def _tensor(self, table: Any) -> Tensor:
        name, kind = _text(table.Name()), _name(tflite.TensorType, table.Type())
        grid, shape = _grid(table.Quantization(), name), _vector(table, "Shape").tolist()
        onnx_name = "INT8" if kind == "INT4" else _ONNX_NAMES.get(kind, kind)
        if onnx_name not in TensorProto.DataType.keys():  # noqa: SIM118, it is no dict
            raise cc.ModelError(f"the tensor {name!r} has the type {kind.lower()}, which is not supported")
        code = TensorProto.DataType.Value(onnx_name)
        dtype, raw, data = helper.tensor_dtype_to_np_dtype(code), self._buffer(table.Buffer()), None
        if table.IsVariable():  # a recurrent layer's state, which each run starts afresh
            return Tensor(name, TensorProto.FLOAT, [], None, np.zeros((), np.float32))
        if (raw.size or 0 in shape) and kind != "STRING":
            data = raw.view(dtype)
            if kind == "INT4":
                data = (np.stack([data << 4, data], 1) >> 4).ravel()[: math.prod(shape)]
            data = _dense(data, shape, table.Sparsity()) if table.Sparsity() else data.reshape(shape)
        stated = _vector(table, "ShapeSignature").tolist()
        return Tensor(name, code, stated or shape, grid if dtype.kind in "iu" else None, data)

    def _buffer(self, number: int) -> cc.Array:
        if not number:
            return np.empty(0, np.uint8)
        buffer = self._model.Buffers(range(self._model.BuffersLength())[number])
        if buffer.Offset() > 1:  # it follows the tables, which cannot pass 2 GB
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        return _vector(buffer, "Data")


def _ends(table: Any) -> tuple[list[int], list[int]]:
    return _vector(table, "Inputs").tolist(), _vector(table, "Outputs").tolist()


def _kind(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    return _text(code.CustomCode()) or _name(tflite.BuiltinOperator, number)


def _entry(signature: Any) -> Entry:
    sides = (_tables(signature, side) for side in ("Inputs", "Outputs"))
    inputs, outputs = ({x.TensorIndex(): _text(x.Name()) for x in side} for side in sides)
    return Entry(signature.SubgraphIndex(), inputs, outputs)


def _options(operator: Any, union: str) -> dict[str, Any]:
    """The fields of an operator's options that are numbers or lists of them, by the schema's names."""
    if not (table := _member(operator, union, getattr(tflite, union))):
        return {}
    options, prefix = {}, f"{type(table).__name__}Add"  # the writer's functions list the fields
    for field in (
        x.removeprefix(prefix) for x in vars(sys.modules[table.__module__]) if x.startswith(prefix)
    ):
        is_list = hasattr(table, f"{field}Length")
        value = _vector(table, field).tolist() if is_list else getattr(table, field)()
        if isinstance(value, int | float) or (is_list and value):
            options[re.sub(r"\B(?=[A-Z])", "_", field).lower()] = value
    return options


def _grid(table: Any, owner: str) -> Grid | None:
    if table and table.DetailsType():
        raise cc.ModelError(f"the tensor {owner!r} is quantised in blocks, which is not supported")
    if not table or not (scale := _vector(table, "Scale")).any():
        return None
    zero = np.broadcast_to(_vector(table, "ZeroPoint") if table.ZeroPointLength() else 0, scale.shape)
    return Grid(tuple(scale.tolist()), tuple(zero.tolist()), table.QuantizedDimension() * (scale.size > 1))


def _dense(values: cc.Array, shape: list[int], sparsity: Any) -> cc.Array:
    """The axes, and then those within a block, are nested in some order; each is whole or compressed."""
    if not 0 <= math.prod(shape) <= _MAX_DENSE:
        raise ValueError(f"a sparse tensor has shape {shape}")
    order, levels = _vector(sparsity, "TraversalOrder").tolist(), _tables(sparsity, "DimMetadata")
    places, count = dict[int, cc.Array](), 1
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            if not 0 <= count * level.DenseSize() <= math.prod(shape):
                raise ValueError("a sparse tensor has more elements than its shape")
            parents, own = np.divmod(np.arange(count * level.DenseSize()), level.DenseSize())
        else:
            lists = (_member(level, x, tflite.SparseIndexVector) for x in ("ArraySegments", "ArrayIndices"))
            starts, own = (_vector(x, "Values").astype(np.int64) for x in lists)
            parents = np.searchsorted(starts, np.arange(own.size), "right") - 1
        places, count = {a: x[parents] for a, x in places.items()} | {axis: own}, own.size
    for inner, axis in enumerate(_vector(sparsity, "BlockMap").tolist(), len(shape)):
        places[axis] = places[axis] * levels[order.index(inner)].DenseSize() + places[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = values
    return dense
