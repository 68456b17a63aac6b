"""Our plugins, templates and examples use only what docs/hooks.md calls public."""

import ast
import importlib
import re
import runpy
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SECTION = (ROOT / "docs/hooks.md").read_text().partition("## What is public")[2].partition("\n## ")[0]
PUBLIC = set(re.findall(r"`(core_[\w.]+)`", SECTION))
OURS = ("core_compiler", "core_sdk", "core_plugin_")
USERS = [*ROOT.glob("plugins/*/src/core_*"), ROOT / "sdk/src/core_sdk/templates", ROOT / "examples"]


@cache
def public_names(name):
    module = importlib.import_module(name)
    if hasattr(module, "__all__"):
        return set(module.__all__)
    body = ast.parse(Path(module.__file__).read_text()).body
    targets = (x for node in body for x in getattr(node, "targets", [getattr(node, "target", node)]))
    names = (getattr(x, "name", None) or getattr(x, "id", "_") for x in targets)
    return {name for name in names if name[0] != "_"}


def used(source):
    """The dotted name of each thing that it imports from our packages, or reaches through an import."""
    nodes, bound = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            bound |= {x.asname or x.name: x.name for x in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            bound |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
    attributes = (ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute))
    chains = (x.partition(".") for x in attributes if re.fullmatch(r"[\w.]+", x))
    reached = (f"{bound[first]}.{rest}" for first, _, rest in chains if first in bound)
    return {name for name in (*bound.values(), *reached) if name.startswith(OURS)}


def is_public(dotted):
    if any(f"{name}.".startswith(f"{dotted}.") for name in PUBLIC):
        return True
    module = max((name for name in PUBLIC if dotted.startswith(f"{name}.")), key=len, default=None)
    return module is not None and dotted[len(module) + 1 :].split(".")[0] in public_names(module)


@pytest.mark.parametrize("folder", USERS, ids=lambda path: path.name)
def test_only_public_names_are_used(folder):
    sources = [re.sub(r"\{%.*?%\}", "", path.read_text()) for path in folder.rglob("*.py")]
    names = {name for x in sources for name in used(re.sub(r"\{\{ *cookiecutter.*?\}\}", "x", x))}
    own = (folder.name, "core_plugin_x")
    private = sorted(name for name in names if name.split(".")[0] not in own and not is_public(name))
    assert names and not private, "use a public name, or add this to an __all__ or to docs/hooks.md"


@pytest.mark.parametrize(
    "source",
    [
        "from core_compiler.lowering.planning import plan",
        "import core_compiler as cc; cc.runtime.storage",
        "import core_sdk.cli",
        "from core_sdk import cpu; cpu.panels.Panels",
        "from core_sdk.tools import Path",
        "from core_plugin_llvm.toolchain import LOCK",
        "from core_plugin_cuda import tiling",
    ],
)
def test_a_private_name_is_caught(source):
    assert not all(map(is_public, used(source)))


def test_every_public_module_exists():
    assert len(PUBLIC) > 20 and all(map(public_names, PUBLIC))


def test_the_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    if written != (ROOT / "docs/reference.md").read_text(encoding="utf-8"):
        pytest.fail("docs/reference.md is behind the docstrings: run `make docs`")
