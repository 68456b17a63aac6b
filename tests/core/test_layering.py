"""Imports run one way, and our plugins use only what a stranger's can."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = sorted([*ROOT.glob("*/src/core_*"), *ROOT.glob("plugins/*/src/core_*")])
BELOW = {"core_compiler": set(), "core_sdk": {"core_compiler"}}


def imports(package):
    """The dotted name of everything that it imports from our other packages."""
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if "templates" not in path.parts else ():
            if isinstance(node, ast.Import):
                names = [x.name for x in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names = [f"{node.module}.{x.name}" for x in node.names]
            else:
                continue
            yield from (name.split(".") for name in names if name.startswith("core_"))


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_a_package_imports_only_public_names_from_those_below_it(package):
    allowed = BELOW.get(package.name, {"core_compiler", "core_sdk", "core_plugin_llvm"})
    assert [x for x in imports(package) if x[0] not in allowed or any(part[0] == "_" for part in x)] == []


def test_the_core_names_no_back_end():
    text = "".join(path.read_text() for path in (ROOT / "core/src").rglob("*.py"))
    assert "class Graph" in text and not re.findall(r"\b(llvm|opencl|cuda|hexagon|acl)\b", text, re.I)


CORE = ROOT / "core/src/core_compiler"
FOLDERS = ["plugins", "runtime", "ir", "graph", "lowering"]
"""Each may import the core's loose modules but for `ABOVE`, and the folders before it."""
ABOVE = {"compiler", "overriding"}


def own_imports(path):
    """The core's modules that one of them imports when it runs, wherever the statement stands."""
    tree = ast.parse(path.read_text())
    typing = {
        x
        for n in ast.walk(tree)
        if isinstance(n, ast.If) and "TYPE_CHECKING" in ast.dump(n.test)
        for s in n.body
        for x in ast.walk(s)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level and node not in typing:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                named = (
                    base / f"{alias.name}.py",
                    base / alias.name / "__init__.py",
                    base.with_suffix(".py"),
                )
                yield next(x for x in (*named, base / "__init__.py") if x.is_file())


def test_the_cores_imports_go_one_way():
    def level(path):
        first = path.relative_to(CORE).parts[0]
        return FOLDERS.index(first) if first in FOLDERS else len(FOLDERS) if path.stem in ABOVE else -1

    needs = {path: set(own_imports(path)) for path in CORE.rglob("*.py")}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(needs) > 60
    assert [(path, x) for path, imported in needs.items() for x in imported if level(x) > level(path)] == []


def test_opening_a_module_imports_none_of_the_compiler():
    script = "import sys, core_compiler as cc; cc.load, cc.Session; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "core_compiler.runtime.storage" in loaded
    assert not re.findall(r"core_compiler\.(ir|graph|lowering|compiler)\b", loaded)
