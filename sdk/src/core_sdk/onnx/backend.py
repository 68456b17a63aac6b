"""ONNX's standard backend interface.

    from . import backend
    outputs = backend.prepare(model, "CPU").run([image])

A device is "CPU" (the target `llvm`), "CUDA" (`cuda`), or any target.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import core_compiler as cc

from .narrow import holder_of
from .protos import NARROW


def _target(device: str) -> str:
    return {"CPU": "llvm", "CUDA": "cuda", "CUDA:0": "cuda"}.get(device, device)


def _widened(x: Any) -> Any:
    return (
        x.astype(holder_of(x.dtype).numpy) if isinstance(x, np.ndarray) and x.dtype in NARROW.values() else x
    )


class BackendRep(base.BackendRep):
    def __init__(self, module: cc.Module, narrow: Mapping[str, np.dtype[Any]] | None = None) -> None:
        """`narrow` has the outputs whose type only stores, which a module gives in a wider one."""
        self.module, self._narrow = module, narrow or {}
        self._outputs = base.namedtupledict("Outputs", [x.name for x in module.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or one array."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [x.name for x in self.module.inputs]
            if len(arrays) > len(names):
                raise cc.InputError(f"the model takes {len(names)} inputs, not {len(arrays)}")
            inputs = dict(zip(names, arrays, strict=False))
        results = self.module.run({name: _widened(x) for name, x in inputs.items()})
        kinds = (self._narrow.get(x.name) for x in self.module.outputs)
        return self._outputs(*(y if x is None else y.astype(x) for x, y in zip(kinds, results, strict=True)))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Keywords are those of `cc.compile`."""
        codes = {x.name: x.type.tensor_type.elem_type for x in model.graph.output}
        narrow = {name: NARROW[code] for name, code in codes.items() if code in NARROW}
        return BackendRep(cc.compile(model, _target(device), **kwargs), narrow)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        wanted = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, given, wanted)
        version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            target = cc.Target.parse(_target(device))
            target.registry.device(target, None)
        except cc.Error:
            return False
        return True


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
