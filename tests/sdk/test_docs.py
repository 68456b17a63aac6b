"""The pages' code runs. The tutorial needs an environment of its own, so it is in test_install."""

import re
from pathlib import Path

import pytest

from core_compiler.plugins import hooks
from core_sdk import cli

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["hooks.md", "dispatch.md", "testing.md", "accelerators.md", "sizes.md"])
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert "assert" in "".join(blocks)
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "page"})


def test_every_hook_and_command_is_described():
    specs = [name for name, x in vars(hooks).items() if hasattr(x, "core_compiler_spec")]
    assert specs and all(f"| `{name}` |" in (DOCS / "hooks.md").read_text() for name in specs)
    for command in cli.app.registered_commands:
        assert f"| `sdk {command.callback.__name__.replace('_', '-')}" in (DOCS / "cli.md").read_text()


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    readme = DOCS.parent / "README.md"
    for page in [readme, *DOCS.glob("*.md")]:
        for link in re.findall(r"\]\(([\w./]+\.\w+)[#)]", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
    assert all(f"(docs/{page.name})" in readme.read_text() for page in DOCS.glob("*.md"))
