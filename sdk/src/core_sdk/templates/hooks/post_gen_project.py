"""Keeps the sources of the chosen shape."""

import shutil
from pathlib import Path

for compiled in list(Path().rglob("__pycache__")):  # pip compiles an installed template
    shutil.rmtree(compiled)
package = Path("src", "core_plugin_{{ cookiecutter.name }}")
for source in list((package / "{{ cookiecutter.shape }}").iterdir()):
    source.rename(package / source.name)
for shape in ("kind", "extends", "library", "accelerator", "gpu"):
    shutil.rmtree(package / shape)
