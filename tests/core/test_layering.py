"""Imports run one way, and our plugins use only what a stranger's can."""

import ast
import re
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
