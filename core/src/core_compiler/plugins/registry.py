"""Finds plugins, loads each alone, and keeps one's failure from the others."""

from __future__ import annotations

import hashlib
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from ..errors import Error, PluginError, TargetError, suggest
from ..forking import Lock
from ..memo import cached_property
from . import hooks
from .kinds import KnownTarget, TargetKind

if TYPE_CHECKING:
    from .backend import Codegen, Device
    from .target import Target

GROUP = "core_compiler.plugins"

_FIRST_WINS = ("codegen", "device", "frontends", "intrinsics")
"""The hooks in which the order of plugins counts. What the others give is ranked by its own fields."""


@dataclass
class Plugin:
    """One plugin's state. `problem` says why it is disabled, and how to mend it."""

    name: str
    distribution: str | None = None
    version: str | None = None
    module: str | None = None
    api: tuple[int, int] | None = None
    problem: str | None = None


class Registry:
    """A set of plugins.

    `Registry.installed()` is the one that is used by default. `Registry(plugin, ...)` is a private
    one: the installed plugins, unless `discover` is false, and the given modules or objects.
    """

    def __init__(self, *plugins: object, discover: bool = True) -> None:
        self._made_from = (plugins, discover)
        self._manager = pluggy.PluginManager("core_compiler")
        self._manager.add_hookspecs(hooks)
        self._collected: dict[str, list[tuple[Plugin, Any]]] = {}
        self._lock = Lock()
        self.plugins: dict[str, Plugin] = {}
        for entry in sorted(entry_points(group=GROUP) if discover else (), key=lambda e: (e.name, e.value)):
            self._add(_described(entry), entry.load)
        for given in plugins:
            name = getattr(given, "__name__", type(given).__name__)
            self._add(Plugin(name, api=(hooks.API, hooks.API)), lambda given=given: given)  # type: ignore[misc]

    @staticmethod
    @cache
    def installed() -> Registry:
        return Registry()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a registry of the same plugins."""
        plugins, discover = self._made_from
        if discover and not plugins:
            return Registry.installed, ()
        return partial(Registry, discover=discover), plugins

    def _add(self, plugin: Plugin, load: Callable[[], object]) -> None:
        while plugin.name in self.plugins:
            plugin.name += "'"
        self.plugins[plugin.name] = plugin
        try:
            loaded = load()
            plugin.api = getattr(loaded, "CORE_API", plugin.api)
            _check_api(plugin.api)
            self._manager.register(loaded, plugin.name)
            known = [name for name, hook in vars(self._manager.hook).items() if hook.has_spec()]
            for hook in self._manager.get_hookcallers(loaded) or ():
                for x in hook.get_hookimpls():
                    if x.plugin is loaded:
                        _check_hook(hook.name, x, known)
        except (Exception, SystemExit) as error:
            plugin.problem = _cause("loading it", error)

    def _implementations(self, hook: str) -> list[tuple[Plugin, pluggy.HookImpl]]:
        found = [(self.plugins[x.plugin_name], x) for x in getattr(self._manager.hook, hook).get_hookimpls()]
        working = (pair for pair in found if not pair[0].problem)
        return sorted(working, key=lambda pair: (pair[1].trylast - pair[1].tryfirst, pair[0].name))

    def collect(self, hook: str) -> list[tuple[Plugin, Any]]:
        """Everything that working plugins offer through a hook that lists things."""
        with self._lock:
            if hook not in self._collected:
                offers = []
                for plugin, implementation in self._implementations(hook):
                    try:
                        offers += [(plugin, x) for x in _listed(hook, implementation.function())]
                    except (Exception, SystemExit) as error:
                        plugin.problem = _cause(f"its {hook} hook", error)
                        warnings.warn(f"plugin {plugin.name} is disabled: {plugin.problem}", stacklevel=2)
                self._collected[hook] = offers
        return [(plugin, x) for plugin, x in self._collected[hook] if not plugin.problem]

    @property
    def kinds(self) -> dict[str, TargetKind]:
        return {x.name: x for _, x in self.collect("targets") if isinstance(x, TargetKind)}

    @property
    def tags(self) -> dict[str, str]:
        return {tag: spec for kind in self.kinds.values() for tag, spec in kind.tags.items()}

    def owners(self, kind: str) -> list[Plugin]:
        """The working plugins that define a kind. There should be one."""
        return [
            plugin for plugin, x in self.collect("targets") if isinstance(x, TargetKind) and x.name == kind
        ]

    def kind(self, name: str) -> TargetKind:
        owners = self.owners(name)
        if len(owners) > 1:
            rivals = " and ".join(plugin.distribution or plugin.name for plugin in owners)
            raise PluginError(f"{rivals} both define the target {name!r}; uninstall or rename one")
        if owners:
            return self.kinds[name]
        if name in self.plugins and self.plugins[name].problem:
            raise PluginError(f"the {name} plugin is installed but broken: {self.plugins[name].problem}")
        known = {x.name: x for _, x in self.collect("targets") if isinstance(x, KnownTarget)}
        if name in known:
            raise TargetError(f"the target {name!r} is not installed; install {known[name].distribution}")
        hint = suggest(name, {*self.kinds, *self.tags, *known})
        if (usual := self.kinds.get(self.tags.get("default", ""))) and name.lower() in usual.keys:
            hint = f"Did you mean {usual.name!r}?"
        raise TargetError(f"there is no target {name!r}. {hint}{self._broken()}")

    def codegen(self, target: Target) -> Codegen:
        return self._first("codegen", target)  # type: ignore[no-any-return]

    def device(self, target: Target, remote: str | None = None) -> Device:
        return self._first("device", target, remote)  # type: ignore[no-any-return]

    def _first(self, hook: str, target: Target, remote: str | None = None) -> Any:
        for key in target.stated_keys:
            for plugin, implementation in self._implementations(hook):
                if remote and "remote" not in implementation.argnames:
                    continue
                args = {"key": key, "target": target, "remote": remote}
                try:
                    found = implementation.function(*(args[name] for name in implementation.argnames))
                except Error:
                    raise
                except Exception as error:
                    raise PluginError(f"plugin {plugin.name}: {_cause(f'its {hook} hook', error)}") from error
                if found is not None:
                    return found
        if remote:
            raise TargetError(f"the target {target.kind.name} cannot run on a remote device")
        raise PluginError(
            f"no plugin has a {hook} for any of the keys {', '.join(target.stated_keys)}.{self._broken()}"
        )

    def files_of(self, *paths: Path) -> list[Path]:
        """These files and, for any that is a model, those that belong to it. No output may replace one."""
        readers = ((path, x) for path in paths for _, x in self.collect("frontends") if x.accepts(path))
        return [*paths, *(file for path, reader in readers for file in reader.companions(path))]

    def _broken(self) -> str:
        return "".join(f" Plugin {p.name} is broken: {p.problem}" for p in self.plugins.values() if p.problem)

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of the code of the core and of every plugin; None if some of it is unknown."""
        digest = hashlib.sha256()
        for plugin in [Plugin("core", module=__name__), *self.plugins.values()]:
            digest.update(repr(plugin).encode())
            if plugin.module is None:
                return None
            for path in _sources(plugin.module) if not plugin.problem else ():
                digest.update(path.read_bytes())
        return digest.hexdigest()


def _described(entry: EntryPoint) -> Plugin:
    metadata = entry.dist.metadata if entry.dist else None
    name, version = (metadata["Name"], metadata["Version"]) if metadata else (None, None)
    return Plugin(entry.name, name, version, entry.module)


def _sources(module: str) -> list[Path]:
    """The source files of the top-level package that holds `module`."""
    top = sys.modules[module.partition(".")[0]]
    if not hasattr(top, "__path__"):
        return [Path(top.__file__)] if top.__file__ else []
    files = (path for folder in top.__path__ for path in Path(folder).rglob("*"))
    return sorted(path for path in files if path.suffix in (".py", ".c", ".cpp", ".h", ".ll"))


def _check_api(api: tuple[int, int] | None) -> None:
    if api is None:
        raise PluginError(
            f"it declares no API range; add `CORE_API = ({hooks.API}, {hooks.API})` to its module"
        )
    if not isinstance(api, tuple | list) or list(map(type, api)) != [int, int] or api[0] > api[1]:
        raise PluginError(f"its CORE_API must be two whole numbers, (oldest, newest), not {api!r}")
    if api[0] > hooks.API or api[1] < hooks.OLDEST_API:
        raise PluginError(
            f"it needs API {api[0]} to {api[1]}, and the core has {hooks.OLDEST_API} to {hooks.API}; "
            f"upgrade {'core-compiler' if api[0] > hooks.API else 'the plugin'}"
        )


def _check_hook(name: str, implementation: pluggy.HookImpl, known: list[str]) -> None:
    """Refuses those of pluggy's options that would have no effect."""
    if name not in known:
        if implementation.optionalhook:
            return
        raise PluginError(f"there is no hook {name!r}. {suggest(name, known)}")
    for option in ("wrapper", "hookwrapper"):
        if getattr(implementation, option):
            raise PluginError(
                f"its {name} hook has {option}=True, but each plugin's hook is called alone, so that its "
                "faults are its own; make it a plain function, for a more specific key"
            )
    for option in ("tryfirst", "trylast"):
        if getattr(implementation, option) and name not in _FIRST_WINS:
            raise PluginError(
                f"its {name} hook has {option}=True, which orders only {', '.join(_FIRST_WINS)}; "
                "drop it, and rank what the hook gives by key or priority"
            )


def _listed(hook: str, offers: Any) -> list[object]:
    expected = {
        "targets": (TargetKind.__name__, KnownTarget.__name__),
        "strategies": ("Strategy",),
        "schedules": ("tuple",),
        "intrinsics": ("Intrinsic",),
        "passes": ("Pass",),
        "frontends": ("Frontend",),
        "offloads": ("Offload",),
    }[hook]
    listed = list(offers or ())
    for offer in listed:
        if not any(base.__name__ in expected for base in type(offer).__mro__):
            raise PluginError(f"its {hook} hook must give {expected[0]} objects, not {type(offer).__name__}")
    return listed


def _cause(doing: str, error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{doing} raised {type(error).__name__}: {error}"


def targets() -> list[TargetKind]:
    """The installed kinds of target. This imports no toolchain and probes no device."""
    return sorted(Registry.installed().kinds.values(), key=lambda kind: kind.name)
