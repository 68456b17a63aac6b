"""Rewrites a TFLite model as an ONNX one, whose nodes are TFLite's own operators in the domain `tflite`.

TFLite keeps quantisation on tensors, and here it becomes DequantizeLinear and QuantizeLinear around
each operator. So a quantised model is the same graph of integers whichever format it came in, and
free sizes and control flow need no second implementation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import core_compiler as cc

from ..onnx.protos import MAX_DEPTH, TOO_DEEP
from . import Signature, custom, layers, movement, spectra  # noqa: F401
from .flatbuffer import DAMAGE, Entry, File, Grid, Operator, Subgraph, Tensor
from .table import MOVES

_OPSETS = [helper.make_opsetid(*pair) for pair in (("", 23), ("tflite", 1), ("subgraph", 1))]
_BOUNDS = {1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}
"""Of the fused activations RELU, RELU_N1_TO_1 and RELU6."""
_TANH = 4
_PRODUCTS = {
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}
"""Which inputs are the image, the weights and the bias."""


def to_onnx(signature: Signature, shapes: Mapping[str, cc.Shape]) -> onnx.ModelProto:
    source = "the model" if isinstance(signature.model, bytes) else signature.model
    try:
        if (data := signature.contents())[4:8] == b"TFL3":
            return _model(File(data), signature.name, shapes)
        problem = "is not a TFLite model"
    except DAMAGE as error:
        problem = f"is truncated or damaged ({error})"
    raise cc.ModelError(f"{source} {problem}; fetch or convert it again")


def _model(file: File, name: str | None, shapes: Mapping[str, cc.Shape]) -> onnx.ModelProto:
    if name is not None and name not in file.entries:
        raise cc.ModelError(f"the model has no signature {name!r}. {cc.suggest(name, file.entries)}")
    entry = file.entries[name] if name is not None else next(iter(file.entries.values()), Entry(0, {}, {}))
    model = onnx.ModelProto(ir_version=10, opset_import=_OPSETS)
    graph = file.subgraph(entry.subgraph)

    def names(numbers: list[int], stated: dict[int, str]) -> list[str]:
        given = [stated.get(number) or graph.tensors[number].name for number in numbers]
        return [x if x and given.count(x) == 1 else f"{x}#{place}" for place, x in enumerate(given)]

    inputs, outputs = names(graph.inputs, entry.inputs), names(graph.outputs, entry.outputs)
    outputs = [f"{x}#out" if x in inputs else x for x in outputs]
    _Writer(file, model, graph, model.graph.node).write(inputs, outputs)
    for number, called in zip(graph.inputs, inputs, strict=True):
        x = graph.tensors[number]
        sizes: list[int | str | None] = [size if size >= 0 else None for size in x.shape]
        if sizes and shapes.get(called):  # LiteRT lets a batch be resized even where it is fixed
            sizes[0] = shapes[called][0]
        elif sizes[:1] == [None] and called == inputs[0]:
            sizes[0] = "batch"
        model.graph.input.append(helper.make_tensor_value_info(called, x.code, sizes))
    for number, called in zip(graph.outputs, outputs, strict=True):
        x = graph.tensors[number]
        stated = [size if size >= 0 else None for size in x.shape]
        model.graph.output.append(helper.make_tensor_value_info(called, x.code, stated or None))
    return model


class _Writer:
    """Writes one subgraph as `nodes`, and those that it calls as the model's functions."""

    def __init__(
        self, file: File, model: onnx.ModelProto, graph: Subgraph, nodes: Any, depth: int = 0
    ) -> None:
        self.file, self.model, self.graph, self.nodes, self.depth = file, model, graph, nodes, depth
        self.names: dict[int, str] = {-1: ""}
        self.owner = self.prefix = ""

    def write(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.names |= zip(self.graph.inputs, inputs, strict=True)
        self.prefix = "%" * max(map(len, ["%", *(x for x in (*inputs, *outputs) if "%" in x)]))
        for operator in self.graph.operators:
            self.owner = self.graph.tensors[operator.outputs[0]].name if operator.outputs else operator.kind
            self.operator(operator)
        for number, name in zip(self.graph.outputs, outputs, strict=True):
            source = self.raw(number)
            self.nodes.append(helper.make_node("Identity", [source], [name]))

    def several(self, kind: str, inputs: Sequence[str], count: int, /, **attrs: Any) -> list[str]:
        domain, _, op = kind.partition(".") if "." in kind else ("", "", kind)
        outputs = [f"{self.prefix}{len(self.nodes)}.{n}" for n in range(count)]
        node = self.nodes.add(op_type=op, domain=domain, name=self.owner, input=inputs, output=outputs)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attrs.items())
        return outputs

    def node(self, kind: str, *inputs: str, **attrs: Any) -> str:
        return self.several(kind, inputs, 1, **attrs)[0]

    def constant(self, values: Any, code: int) -> str:
        array = np.asarray(values, helper.tensor_dtype_to_np_dtype(code))
        return self.node("Constant", value=numpy_helper.from_array(array))

    def raw(self, number: int) -> str:
        """A tensor as it is stored."""
        if number not in self.names:
            x = self.graph.tensors[number]
            if x.data is None:
                raise cc.ModelError(f"the tensor {x.name!r} has no contents here, and nothing computes it")
            self.names[number] = self.constant(x.data, x.code)
        return self.names[number]

    def convert(self, op: str, name: str, grid: Grid, code: int) -> str:
        parameters = self.constant(grid.scale, TensorProto.FLOAT), self.constant(grid.zero, code)
        return self.node(op, name, *parameters, axis=grid.axis)

    def real(self, number: int) -> str:
        """The numbers that a tensor stands for."""
        x = self.graph.tensors[number]
        if number < 0 or not x.grid:
            return self.raw(number)
        return self.convert("DequantizeLinear", self.raw(number), x.grid, x.code)

    def like(self, number: int, y: Tensor) -> str:
        """A tensor whose elements will move to `y`, in that one's steps."""
        x = self.graph.tensors[number]
        if number < 0 or x.code != y.code or not x.grid or not y.grid or x.grid == y.grid:
            return self.raw(number)
        return self.convert("QuantizeLinear", self.real(number), y.grid, y.code)

    def operator(self, operator: Operator) -> None:
        kind, given, numbers, options = operator
        if kind in ("IF", "WHILE", "STABLEHLO_COMPOSITE"):
            made = self.call(kind, list(map(self.raw, given)), len(numbers), options)
            self.names |= zip(numbers, made, strict=True)
            return
        results = [self.graph.tensors[number] for number in numbers]
        quantized = [self.graph.tensors[x] for x in given if x >= 0 and self.graph.tensors[x].grid]
        if raw := kind == "CAST":
            inputs = list(map(self.raw, given))
        elif raw := kind in MOVES and all(x.code == results[0].code for x in quantized):
            inputs = [self.like(number, results[0]) for number in given]
            options["fill"] = results[0].grid.zero[0] if results[0].grid else 0
        else:
            if kind in _PRODUCTS:
                self.settle(*(given[n] if n < len(given) else -1 for n in _PRODUCTS[kind]))
            inputs = list(map(self.real, given))
        activation = 0 if "LSTM" in kind else options.pop("fused_activation_function", 0)
        made = self.several(f"tflite.{kind}", inputs, len(numbers), **options)
        for number, y, name in zip(numbers, results, made, strict=True):
            name = self.node("Tanh", name) if activation == _TANH else name
            if y.grid and not raw:
                name = self.convert("QuantizeLinear", name, y.grid, y.code)
            if y.code != TensorProto.COMPLEX64:
                name = self.node("Cast", name, to=y.code)
            if activation not in (0, _TANH):
                name = self.clamped(name, y, *_BOUNDS[activation])
            self.names[number], activation = name, 0

    def settle(self, *numbers: int) -> None:
        """Gives a product's constants the meaning that LiteRT does, whatever the file states."""
        x, weights, bias = (self.graph.tensors[number] for number in numbers)
        if x.grid and weights.grid and numbers[2] >= 0 and bias.code != TensorProto.FLOAT:
            bias.grid = Grid(tuple(x.grid.scale[0] * scale for scale in weights.grid.scale), (0,))
        if not x.grid and weights.grid and weights.code == TensorProto.UINT8 and weights.data is not None:
            # Before TFLite had int8, it kept signed weights for float layers under this type.
            weights.code, weights.data = TensorProto.INT8, weights.data.view(np.int8)
            weights.grid = weights.grid._replace(zero=(0,))

    def clamped(self, name: str, y: Tensor, low: float, high: float) -> str:
        """A converter mostly chooses steps that just span the activation, which then costs nothing."""
        if y.grid or y.code in (TensorProto.INT32, TensorProto.INT64):
            (scale, *_), (zero, *_), _ = y.grid or Grid((1,), (0,))
            limits = np.iinfo(helper.tensor_dtype_to_np_dtype(y.code))
            low, high = (
                min(max(np.rint(x / scale).item() + zero, limits.min), limits.max) for x in (low, high)
            )
            if (low, high) == (limits.min, limits.max):
                return name
        if high == np.inf:
            return self.node("Relu", name)
        return self.node("Clip", name, self.constant(low, y.code), self.constant(high, y.code))

    def function(self, number: int) -> str:
        """The kind of node that runs a subgraph."""
        if self.depth > MAX_DEPTH:
            raise cc.ModelError(TOO_DEEP)
        if all(x.name != str(number) for x in self.model.functions):
            graph = self.file.subgraph(number)
            inputs = [f"x{n}" for n in range(len(graph.inputs))]
            outputs = [f"y{n}" for n in range(len(graph.outputs))]
            written = self.model.functions.add(
                name=str(number), domain="subgraph", input=inputs, output=outputs, opset_import=_OPSETS
            )
            _Writer(self.file, self.model, graph, written.node, self.depth + 1).write(inputs, outputs)
        return f"subgraph.{number}"

    def call(self, kind: str, inputs: list[str], count: int, options: Mapping[str, int]) -> list[str]:
        def calling(role: str, given: Sequence[str], results: Sequence[str]) -> onnx.NodeProto:
            domain, _, op = self.function(options[f"{role}_subgraph_index"]).partition(".")
            return helper.make_node(op, given, results, self.owner, domain=domain)

        def body(nodes: Sequence[onnx.NodeProto], *sides: Sequence[str]) -> onnx.GraphProto:
            given, results = ([*map(helper.make_empty_tensor_value_info, side)] for side in sides)
            return helper.make_graph(nodes, kind, given, results)

        before, after = ([f"{self.prefix}{side}{n}" for n in range(count)] for side in ("before", "after"))
        if kind == "IF":
            branches = {
                f"{x}_branch": body([calling(x, inputs[1:], after)], [], after) for x in ("then", "else")
            }
            return self.several("If", inputs[:1], count, **branches)
        if kind == "WHILE":
            turn, go, again = (self.prefix + name for name in ("turn", "go", "again"))
            steps = calling("body", before, after), calling("cond", after, [again])
            first = self.node(self.function(options["cond_subgraph_index"]), *inputs)
            return self.several(
                "Loop", ["", first, *inputs], count, body=body(steps, [turn, go, *before], [again, *after])
            )
        return self.several(self.function(options["decomposition_subgraph_index"]), inputs, count)
