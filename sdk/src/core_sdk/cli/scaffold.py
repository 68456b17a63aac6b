"""Writes a new target's plugin from the cookiecutter template."""

import re
import tempfile
from pathlib import Path

from cookiecutter.main import cookiecutter

import core_compiler as cc

TEMPLATE = Path(__file__).parents[1] / "templates"


def scaffold(name: str, shape: str, parent: Path) -> Path:
    """The new folder, `parent/core-plugin-NAME`. It appears whole or not at all.

    `shape` is one of those in the template's cookiecutter.json.
    """
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or len(name) > 40:
        raise cc.TargetError(
            f"{name!r} cannot name a target; use up to 40 lower-case letters and digits, "
            "with a letter first and single underscores between words, as in my_npu2"
        )
    if owner := _taken(cc.Registry.installed()).get(name):
        raise cc.TargetError(f"the name {name!r} is taken by {owner}; choose another")
    folder = parent / f"core-plugin-{name}"
    if folder.exists() or folder.is_symlink():
        raise cc.FileError(f"{folder} exists already; move it away, or choose another name")
    try:
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            written = cookiecutter(
                str(TEMPLATE),
                no_input=True,
                extra_context={"name": name, "shape": shape},
                output_dir=scratch,
                default_config={"replay_dir": scratch},
            )
            Path(written).rename(folder)
    except OSError as error:
        raise cc.FileError(f"cannot write {folder}: {error.strerror}") from None
    return folder


def _taken(registry: cc.Registry) -> dict[str, str]:
    """Each name that is a plugin, a kind, a key or a tag, with its owner."""
    taken = {"core": "core-compiler", "cpu": "core-sdk", "gpu": "core-sdk"}
    taken |= {name: plugin.distribution or name for name, plugin in registry.plugins.items()}
    for plugin, x in registry.collect("targets"):
        if isinstance(x, cc.KnownTarget):
            taken[x.name] = x.distribution
        else:
            names = (x.name, *x.keys, *x.devices, *x.tags)
            taken = dict.fromkeys(names, plugin.distribution or plugin.name) | taken
    return taken
