"""ONNX Runtime's `InferenceSession`, so that code written for it needs one other import."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

import core_compiler as cc

from .backend import supports_device
from .protos import Parser, load, type_name

_CPU = "CPUExecutionProvider"
_NVIDIA = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_UNUSED = "disabled_optimizers", "enable_fallback", "read_config_from_model"
"""ONNX Runtime's keywords that have no meaning here."""

Provider = str | tuple[str, Mapping[str, Any]]


@dataclass
class SessionOptions:
    """ONNX Runtime's own class serves as well. Only the number of threads is read; 0 is every core."""

    intra_op_num_threads: int = 0


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free size is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, proto: onnx.ValueInfoProto) -> NodeArg:
        port = Parser().port(proto)
        kind = f"tensor({type_name(port.code)})"
        kind = f"seq({kind})" if port.sequence else kind
        sizes = [None if size == "?" else size for size in port.shape or ()]
        return cls(port.name, f"optional({kind})" if port.optional else kind, sizes)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Compiles a model for `target`, or else for the first of the `providers` that this machine has.

    The keywords of `cc.compile` are passed on to it. `module` is the result.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        target: cc.TargetLike | None = None,
        **options: Any,
    ) -> None:
        self._model, self._target = path_or_bytes, target
        self._session_options = sess_options or SessionOptions()
        self._options = {key: x for key, x in options.items() if key not in _UNUSED}
        self._describe(load(path_or_bytes)[0])
        self.set_providers(providers, provider_options)

    def _describe(self, model: onnx.ModelProto) -> None:
        graph, custom = model.graph, {entry.key: entry.value for entry in model.metadata_props}
        defaults = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
        self._inputs = [NodeArg.of(x) for x in graph.input if x.name not in defaults]
        self._defaults = [NodeArg.of(x) for x in graph.input if x.name in defaults and model.ir_version > 3]
        self._outputs = list(map(NodeArg.of, graph.output))
        about = graph.name, graph.doc_string, model.domain, model.doc_string, model.model_version
        self._metadata = ModelMetadata(model.producer_name, *about, custom)

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compiles the model again. As in ONNX Runtime, the CPU stands behind every other provider."""
        names = [x if isinstance(x, str) else x[0] for x in providers or ()]
        stated = [{} if isinstance(x, str) else x[1] for x in providers or ()]
        self._providers: dict[str, Mapping[str, Any]] = {_CPU: {}}
        threads = self._session_options.intra_op_num_threads
        target = self._target or (f"default -num-cores={threads}" if threads > 0 else "default")
        for name, settings in zip(names, provider_options or stated, strict=True):
            if name == _CPU or self._target:
                break
            if name in _NVIDIA and supports_device("cuda"):
                if int(settings.get("device_id", 0)):
                    raise cc.InputError("device_id must be 0; choose a GPU with CUDA_VISIBLE_DEVICES")
                target, self._providers = "cuda", {name: settings, _CPU: {}}
                break
        self.module = cc.compile(self._model, target, **self._options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs that are named, or all of them."""
        results = dict(zip((x.name for x in self._outputs), self.module.run(input_feed), strict=True))
        for name in output_names or ():
            if name not in results:
                raise cc.InputError(f"the model has no output {name!r}. {cc.suggest(str(name), results)}")
        return [results[name] for name in output_names or results]

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, Mapping[str, Any]]:
        return dict(self._providers)

    def get_session_options(self) -> Any:
        return self._session_options
