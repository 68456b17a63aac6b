"""What ONNX itself says of an operator: its defaults, and the function that defines it."""

from functools import cache
from typing import Any, TypeAlias

import onnx
from onnx import helper, numpy_helper

import core_compiler as cc

from .protos import Body, Node, Parser
from .table import OPERATORS

Schema: TypeAlias = Any
"""An `onnx.defs.OpSchema`, whose stubs leave out its functions."""

_EARLY = {"LayerNormalization": 17, "ThresholdedRelu": 10, "MeanVarianceNormalization": 9}
"""Operators that ONNX Runtime takes before the opset in which ONNX gained them."""


@cache
def schema_of(domain: str, op: str, version: int) -> Schema | None:
    """An operator that is lowered here, but is not ONNX's, has an empty one."""
    try:
        return onnx.defs.get_schema(op, max(version, _EARLY.get(op, 0)) if not domain else version, domain)
    except TypeError:
        return None
    except onnx.defs.SchemaError:
        foreign = (f"{domain}.{op}" if domain else op) in OPERATORS and not onnx.defs.has(op, domain)
        return onnx.defs.OpSchema(op, domain, 1) if foreign else None


@cache
def defaults_of(schema: Schema) -> dict[str, Any]:
    given = ((name, attr.default_value) for name, attr in schema.attributes.items())
    return {name: Parser().attribute(value, name) for name, value in given if value.type}


def has_function(schema: Schema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def function_of(schema: Schema, version: int, node: Node, attrs: dict[str, Any], inputs: list[Any]) -> Body:
    """The body with which ONNX defines an operator, for these attributes and inputs."""
    fixed = schema.function_opset_versions
    offered = [*fixed, *schema.context_dependent_function_opset_versions]
    version = max((v for v in offered if v <= version), default=min(offered))
    if version in fixed:
        text = schema.get_function_with_opset_version(version)
    else:
        names = [name if x is not None else "" for name, x in zip(node.inputs, inputs, strict=True)]
        proto = helper.make_node(node.op, names, node.outputs, domain=node.domain)
        for name, value in attrs.items():
            kind: Any = int(schema.attributes[name].type)
            proto.attribute.append(helper.make_attribute(name, _message(value), attr_type=kind))
        message, types = proto.SerializeToString(), [_type(x).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, message, types)
    if not text:
        raise cc.ModelError("ONNX does not define it for these attributes and inputs")
    return _parsed_function(text)


@cache
def _parsed_function(text: bytes) -> Body:
    return Parser().function(onnx.FunctionProto.FromString(text))


def _message(attr: Any) -> Any:
    if isinstance(attr, Body):
        return onnx.GraphProto.FromString(attr.source)
    return numpy_helper.from_array(attr.array()) if isinstance(attr, cc.Value) else attr


def _type(x: cc.Value | list[cc.Value] | None) -> onnx.TypeProto:
    if isinstance(x, list):
        return helper.make_sequence_type_proto(_type(x[0] if x else None))
    if x is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype.numpy), x.shape)
