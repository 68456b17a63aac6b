"""Targets: a kind, its options, and the keys that dispatch follows."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import pydantic

from ..errors import TargetError, suggest
from ..machine import Machine
from ..memo import cached_property
from .kinds import Options, TargetKind
from .registry import Registry

if TYPE_CHECKING:
    from ..ir import Intrinsic

TargetLike: TypeAlias = "Target | str | Mapping[str, Any]"


@dataclass(frozen=True)
class Target:
    """What to compile for. Make one with `Target.parse`."""

    kind: TargetKind = field(hash=False)
    options: Options
    registry: Registry = field(compare=False)
    unit: Machine | None = None
    """Stands for the whole machine, in a target that `on` gave."""

    @classmethod
    def parse(cls, spec: TargetLike, registry: Registry | None = None) -> Target:
        """From "kind -key=value -key value -flag", a tag, a dict, or a dict as JSON."""
        if isinstance(spec, Target):
            return spec if registry in (None, spec.registry) else cls.parse(spec.to_dict(), registry)
        registry = registry or Registry.installed()
        fields = _fields(spec)
        name = fields.pop("kind", None) or fields.pop("tag", None)
        if not isinstance(name, str):
            raise TargetError(f"the target {spec!r} names no kind. {suggest('', registry.kinds)}")
        if name in registry.tags:
            fields = _fields(registry.tags[name]) | fields
            name = fields.pop("kind")
        kind = registry.kind(name)
        try:
            return cls(kind, kind.options.model_validate(fields), registry)
        except pydantic.ValidationError as error:
            problems = " ".join(_explain(kind, problem) for problem in error.errors())
            raise TargetError(f"target {kind.name}: {problems}") from None

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """From the most specific to the least. The kind's name is always among them."""
        return self._keys(*self.kind.device_keys(self.options))

    @cached_property
    def stated_keys(self) -> tuple[str, ...]:
        """Those that are known without the device, and so choose it and the code generator."""
        return self._keys()

    def _keys(self, *added: str) -> tuple[str, ...]:
        rest = self.kind.keys if self.options.keys is None else self.options.keys
        return tuple(dict.fromkeys(filter(None, (self.options.device, self.kind.name, *added, *rest))))

    @cached_property
    def machine(self) -> Machine:
        return self.unit or self.kind.describe(self.options)

    def on(self, unit: Machine) -> Target:
        """This target as one unit of its device sees it, such as a coprocessor with wider vectors."""
        return replace(self, unit=unit)

    @cached_property
    def intrinsics(self) -> Mapping[str, Intrinsic]:
        """The intrinsics of this target's keys whose features the machine has, by name."""
        offered = [x for _, x in self.registry.collect("intrinsics") if x.key in self.keys]
        usable = (x for x in reversed(offered) if x.features <= self.machine.features)
        return {x.name: x for x in sorted(usable, key=lambda x: -self.keys.index(x.key))}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process parses it again, and so asks its own device."""
        return Target.parse, (self.to_dict(), self.registry), self.unit and {"unit": self.unit}

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind.name, **self.options.model_dump(mode="json", exclude_defaults=True)}

    def __str__(self) -> str:
        options = self.options.model_dump(mode="json", exclude_defaults=True)
        texts = {key: ",".join(map(str, x)) if isinstance(x, list) else str(x) for key, x in options.items()}
        return shlex.join([self.kind.name, *(f"-{_spelt(key)}={text}" for key, text in texts.items())])

    def __repr__(self) -> str:
        return f"Target.parse({str(self)!r})"


def _spelt(option: str) -> str:
    return option.replace("_", "-")


def _fields(spec: object) -> dict[str, Any]:
    """Any spelling of a target, as a dict."""
    if isinstance(spec, str):
        try:
            spec = json.loads(spec) if spec.lstrip().startswith("{") else _words(shlex.split(spec))
        except (ValueError, RecursionError) as error:
            raise TargetError(f"cannot read the target {spec!r}: {error}") from None
    if not isinstance(spec, Mapping):
        raise TargetError(f"a target is a string or a dict, not {type(spec).__name__}")
    return {str(key).replace("-", "_"): value for key, value in spec.items()}


def _words(words: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {"kind": words.pop(0)} if words and not words[0].startswith("-") else {}
    while words:
        word = words.pop(0)
        key, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or not key:
            raise ValueError(f"expected an option such as -key=value, not {word!r}")
        if key in fields:
            raise ValueError(f"-{key} is given twice")
        separate = not equals and words and (not words[0].startswith("-") or words[0][1:].isdigit())
        fields[key] = value if equals else words.pop(0) if separate else True
    return fields


def _explain(kind: TargetKind, problem: Any) -> str:
    option = f"-{_spelt(str(problem['loc'][0]))}" if problem["loc"] else "its options"
    if problem["type"] == "extra_forbidden":
        known = (f"-{_spelt(name)}" for name in kind.options.model_fields)
        return f"there is no option {option}. {suggest(option, known)}"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{option}: {message}{'.' * (not message.endswith(('.', '?')))}"
