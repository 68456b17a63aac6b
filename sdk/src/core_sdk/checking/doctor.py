"""Finds what is wrong with the installed plugins, and says how to mend it."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import core_compiler as cc

_HOOKS = ("targets", "strategies", "schedules", "intrinsics", "passes", "offloads", "frontends")


@dataclass(frozen=True)
class Finding:
    """A `fatal` one is a defect of the plugin. The others depend on what else this machine has."""

    plugin: str
    cause: str
    fix: str = ""
    fatal: bool = True

    def __str__(self) -> str:
        return f"{self.plugin}: {self.cause.rstrip('.')}. {self.fix}".rstrip()


@dataclass(frozen=True)
class Health:
    """A kind with its default options: the device that it runs on, or else why there is none."""

    kind: str
    plugin: str
    device: str | None = None
    emulated: bool = False
    problem: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    api: int
    plugins: list[cc.Plugin]
    targets: list[Health]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not any(finding.fatal for finding in self.findings)


def diagnose(registry: cc.Registry | None = None) -> Diagnosis:
    registry = registry or cc.Registry.installed()
    findings, targets = registrations(registry), []
    for name in sorted(registry.kinds):
        owner, *rivals = registry.owners(name)
        if rivals:
            continue
        try:
            device = probe(cc.Target.parse(name, registry))
            targets.append(Health(name, owner.name, device.description, device.emulated))
        except Exception as error:
            absent = isinstance(error, cc.DeviceError | cc.TargetError)
            problem = str(error) if isinstance(error, cc.Error) else repr(error)
            targets.append(Health(name, owner.name, problem=problem))
            findings.append(Finding(owner.name, f"{name} cannot run here: {problem}", "", not absent))
    return Diagnosis(cc.API, list(registry.plugins.values()), targets, findings)


def probe(target: cc.Target) -> cc.Device:
    """The target's device, once its toolchain has built a program and the device has run it."""
    graph = cc.Graph()
    graph.output("y", graph.input("x", (3,)) + 1.0)
    device = target.registry.device(target)
    module = cc.compile(graph, target)
    if (found := module.run({"x": [1, 2, 3]})[0].tolist()) != [2, 3, 4]:
        raise cc.PluginError(f"[1, 2, 3] + 1 gave {found}; run `sdk test {target}`")
    return device


def registrations(registry: cc.Registry) -> list[Finding]:
    """The faults that show without a toolchain or a device."""
    with warnings.catch_warnings(action="ignore"):
        for hook in _HOOKS:
            registry.collect(hook)
    findings = [
        Finding(p.name, p.problem, f"Mend, reinstall or uninstall {p.distribution or p.name}.")
        for p in registry.plugins.values()
        if p.problem
    ]
    for name in registry.kinds:
        if len(owners := registry.owners(name)) > 1:
            rivals = " and ".join(p.distribution or p.name for p in owners)
            cause = f"{rivals} both define the target {name!r}"
            findings += [Finding(p.name, cause, "Uninstall or rename one.") for p in owners]
    return [*findings, *_unmatched(registry)]


def _unmatched(registry: cc.Registry) -> Iterator[Finding]:
    """Registrations that can never match."""
    kinds = registry.kinds.values()
    keys = {key for kind in kinds for key in (kind.name, *kind.keys, *kind.devices)}
    strategies = registry.collect("strategies")
    keyed = [
        *((p, f"the strategy {x.name}", x.key) for p, x in strategies),
        *((p, f"the schedule {x.name}", key) for p, (key, x) in registry.collect("schedules")),
        *((p, f"the intrinsic {x.name}", x.key) for p, x in registry.collect("intrinsics")),
        *((p, f"the pass {x.name}", x.key) for p, x in registry.collect("passes") if x.key),
        *((p, "an offload", x.key) for p, x in registry.collect("offloads")),
    ]
    for plugin, what, key in keyed:
        # The SDK's portable schedules wait for a target that has their key.
        if key not in keys and plugin.module != "core_sdk.plugin":
            cause = f"{what} is for the key {key!r}, which no installed target has"
            fix = f"{cc.suggest(key, keys)} Or add it to a TargetKind's keys or devices."
            yield Finding(plugin.name, cause, fix, fatal=False)

    known = _op_names(registry)
    for plugin, strategy in strategies:
        if strategy.op != cc.ANY_OP and strategy.op not in known:
            cause = f"the strategy {strategy.name} is for the op {strategy.op!r}, which is unknown"
            yield Finding(plugin.name, cause, cc.suggest(strategy.op, known), fatal=False)
    names = {strategy.name for _, strategy in strategies}
    for plugin, (_, schedule) in registry.collect("schedules"):
        if schedule.name not in names:
            cause = f"the schedule {schedule.name} replaces none that a strategy offers"
            fix = f"{cc.suggest(schedule.name, names)} Or offer it from the strategies hook."
            yield Finding(plugin.name, cause, fix)


def _op_names(registry: cc.Registry) -> set[str]:
    """The primitives, and the ops that plugins define in their own modules."""
    packages = {(p.module or p.name).partition(".")[0] for p in registry.plugins.values()}
    modules = (x for name, x in list(sys.modules.items()) if name.partition(".")[0] in packages)
    defined = (x.name for module in modules for x in vars(module).values() if isinstance(x, cc.Op))
    return {*cc.ops.PRIMITIVES, *defined}
