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
def _names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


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
        tensors, operators = _tables(graph, "Tensors"), _tables(graph, "Operators")
        inputs, outputs = (_vector(graph, side).tolist() for side in ("Inputs", "Outputs"))
        return Subgraph(
            list(map(self._tensor, tensors)), list(map(self._operator, operators)), inputs, outputs
        )

    def _operator(self, table: Any) -> Operator:
        kind, custom = self._kinds[table.OpcodeIndex()], _vector(table, "CustomOptions").tobytes()
        if kind in _STRUCTS:
            options = dict(
                zip(_STRUCTS[kind], struct.unpack_from(f"<{len(_STRUCTS[kind])}i", custom), strict=True)
            )
            options["padding"] -= 1  # C's enumeration starts with "unknown"
        elif kind == "TFLite_Detection_PostProcess":
            options = {
                x.AsKey: y.Value
                for x, y in _pairs(flexbuffers.GetRoot(custom).AsMap)
                if y.IsNumeric or y.IsBool
            }
        else:
            options = _options(table, "BuiltinOptions") | _options(table, "BuiltinOptions2")
        return Operator(kind, _vector(table, "Inputs").tolist(), _vector(table, "Outputs").tolist(), options)

    def _tensor(self, table: Any) -> Tensor:
        name, kind = (
            _text(table.Name()),
            _names(tflite.TensorType).get(table.Type(), f"number {table.Type()}"),
        )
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


def _pairs(flexible: Any) -> Any:
    return zip(flexible.Keys, flexible.Values, strict=True)


def _kind(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    return _text(code.CustomCode()) or _names(tflite.BuiltinOperator).get(number, f"number {number}")


def _entry(signature: Any) -> Entry:
    sides = (_tables(signature, side) for side in ("Inputs", "Outputs"))
    inputs, outputs = ({x.TensorIndex(): _text(x.Name()) for x in side} for side in sides)
    return Entry(signature.SubgraphIndex(), inputs, outputs)


def _options(operator: Any, union: str) -> dict[str, Any]:
    """The fields of an operator's options that are numbers or lists of them, by the schema's names."""
    name, found = (
        _names(getattr(tflite, union)).get(getattr(operator, f"{union}Type")()),
        getattr(operator, union)(),
    )
    if name in (None, "NONE") or not found:
        return {}
    table, options = getattr(tflite, name)(), {}
    table.Init(found.Bytes, found.Pos)
    for function in vars(sys.modules[type(table).__module__]):
        if (field := function.removeprefix(f"{name}Add")) != function:
            value = (
                _vector(table, field).tolist()
                if hasattr(table, f"{field}Length")
                else getattr(table, field)()
            )
            if isinstance(value, int | float) or (value and isinstance(value, list)):
                options[re.sub(r"\B(?=[A-Z])", "_", field).lower()] = value
    return options


def _grid(table: Any, owner: str) -> Grid | None:
    if table and table.DetailsType():
        raise cc.ModelError(
            f"the tensor {owner!r} is quantised in blocks or in a custom way, which is not supported"
        )
    if not table or not table.ScaleLength():
        return None
    scale, zero = _vector(table, "Scale"), _vector(table, "ZeroPoint")
    zero = np.broadcast_to(zero if zero.size else 0, scale.shape)
    return Grid(
        tuple(scale.tolist()), tuple(zero.tolist()), table.QuantizedDimension() if scale.size > 1 else 0
    )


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
            starts, own = (_indices(level, field) for field in ("ArraySegments", "ArrayIndices"))
            parents = np.searchsorted(starts, np.arange(own.size), "right") - 1
        places, count = {a: x[parents] for a, x in places.items()} | {axis: own}, own.size
    for inner, axis in enumerate(_vector(sparsity, "BlockMap").tolist(), len(shape)):
        places[axis] = places[axis] * levels[order.index(inner)].DenseSize() + places[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = values
    return dense


def _indices(level: Any, field: str) -> cc.Array:
    table, found = (
        getattr(tflite, _names(tflite.SparseIndexVector)[getattr(level, f"{field}Type")()])(),
        getattr(level, field)(),
    )
    table.Init(found.Bytes, found.Pos)
    return _vector(table, "Values").astype(np.int64)
