"""What a stranger does, in clean environments outside the checkout."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = ROOT / ".tools/bin/uv"
PACKAGES = ("core", "sdk", "plugins/llvm")
RUN = """
import core_compiler as cc
from core_sdk import samples
from core_sdk.checking import verify
verdict = verify.verify(samples.mobilenet_v2(32, width=0.25), "llvm")
assert verdict.ok and "site-packages" in cc.__file__, verdict
"""


class Environment:
    """A new virtual environment and an empty folder to work in. Its `pip` is uv's, for speed."""

    def __init__(self, folder, real_pip=False):
        self.folder, venv = folder / "work", folder / "venv"
        self.folder.mkdir()
        seed = ["--seed"] * real_pip
        subprocess.run([UV, "venv", "-q", "--python", sys.executable, *seed, venv], check=True)
        if not real_pip:
            (venv / "bin/pip").write_text(f'#!/bin/sh\nexec "{UV}" pip "$@"\n')
            (venv / "bin/pip").chmod(0o755)
        self.env = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST")}
        self.env |= {"VIRTUAL_ENV": str(venv), "PATH": f"{venv}/bin:{os.environ['PATH']}"}
        self.env |= {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}

    def sh(self, script, *args, status=0):
        done = subprocess.run(
            ["sh", "-ec", script, "sh", *args],
            cwd=self.folder,
            env=self.env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert done.returncode == status, f"{script}\n{done.stdout}"
        return done.stdout

    def follow(self, page):
        """Runs a tutorial's commands, and writes the files that it shows."""
        shown = ""
        for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            if language == "sh":
                shown += self.sh(block)
            else:
                (self.folder / block.splitlines()[0].removeprefix("# ")).write_text(block)
        return shown

    def installed(self):
        return set(re.findall(r"^([\w.-]+)(?:==| @)", self.sh("pip freeze"), re.MULTILINE))

    def targets(self):
        return [kind["name"] for kind in json.loads(self.sh("sdk targets --json"))["targets"]]


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """Each package's sdist, and the wheel that is built from that."""
    folder = tmp_path_factory.mktemp("dist")
    for package in PACKAGES:
        subprocess.run([UV, "build", "-q", "-o", folder, ROOT / package], check=True)
    return folder


@pytest.mark.parametrize("real_pip", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_plugin_installs_alone_from_wheels_and_uninstalls(tmp_path, dist, real_pip):
    user = Environment(tmp_path, real_pip)
    user.sh('pip install --find-links "$1" core-plugin-llvm', dist)
    assert user.targets() == ["llvm"]
    assert not [x for x in user.installed() if re.search("opencl|pocl|cuda|nvidia|hexagon|acl", x)]
    user.sh('python -c "$1"', RUN)
    assert "install core-plugin-cuda" in user.sh("sdk test cuda", status=1)

    shown = user.sh('pip install "$1"; python -m spectra', ROOT / "examples/own_project")
    assert "runs energy.spectra() of plugin spectra" in shown and "frame is 42" in shown

    user.sh(f"pip uninstall {'-y' * real_pip} core-plugin-llvm")
    assert user.targets() == []
    assert "install core-plugin-llvm" in user.sh("sdk demo -t llvm", status=1)


def test_a_plugin_installs_from_a_git_url(tmp_path):
    user = Environment(tmp_path)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, user.folder / "clone" / package)
    user.sh("cd clone; git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a")
    urls = [f"git+file://{user.folder}/clone#subdirectory={package}" for package in PACKAGES]
    user.sh('pip install "$@"', *urls)
    user.sh('python -c "$1"', RUN)


@pytest.mark.slow
def test_a_strategy_for_mytarget_is_never_silently_ignored(tmp_path, dist):
    """The whole tutorial, from an SDK that was installed from its sdist."""
    user = Environment(tmp_path)
    user.sh('pip install "$1"/core_compiler-*.tar.gz "$1"/core_sdk-*.tar.gz', dist)
    assert "llvmlite" not in user.installed()
    page = (ROOT / "docs/tutorial.md").read_text()
    shown = user.follow(page)
    assert "runs matmul.mytarget() of plugin mytarget" in shown
    assert "matmul.cpu (sdk) lost: the key mytarget comes before cpu" in shown
    assert shown.count(" passed, 0 failed") == 3

    schedule = user.folder / "core-plugin-mytarget/src/core_plugin_mytarget/matmul.py"
    vectorised = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    schedule.write_text(vectorised.replace("cc.ceil_div(width, lanes)", "max(width // lanes, 1)"))
    failure = user.sh("sdk test mytarget --case matmul.primes", status=1)
    assert "matmul.py:" in failure and "is never written" in failure


@pytest.mark.parametrize(
    ("flags", "needs"),
    [
        pytest.param("--extends llvm", "plugin-llvm", marks=pytest.mark.slow),
        pytest.param("--library", "sdk", marks=pytest.mark.slow),
        ("--accelerator", "plugin-llvm"),
        pytest.param("--gpu", "sdk", marks=pytest.mark.slow),
    ],
)
def test_a_generated_project_passes_its_own_tests(tmp_path, dist, flags, needs):
    user = Environment(tmp_path)
    user.sh(f'pip install --find-links "$1" core-{needs} pytest', dist)
    user.sh(f"sdk new-target my_npu {flags}; pip install ./core-plugin-my_npu")
    assert "2 passed" in user.sh("pytest core-plugin-my_npu")


@pytest.mark.parametrize("shape", ["kind", "extends", "library", "accelerator", "gpu"])
def test_plain_cookiecutter_writes_a_short_project(tmp_path, shape):
    import yaml
    from cookiecutter.main import cookiecutter

    context, config = {"shape": shape}, {"replay_dir": str(tmp_path)}
    written = cookiecutter(
        str(ROOT / "templates"), None, True, context, output_dir=tmp_path, default_config=config
    )
    sources = [
        path for path in Path(written, "src").rglob("*") if path.is_file() and path.stem != "simulator"
    ]
    assert 50 < sum(len(path.read_text().splitlines()) for path in sources) < 150
    workflow = yaml.safe_load(Path(written, ".github/workflows/test.yml").read_text())
    assert workflow["jobs"]["conformance"]["steps"][-1] == {"run": "pytest"}
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F", written]
    subprocess.run(lint, check=True)


@pytest.mark.slow
def test_the_accelerator_tutorial(tmp_path, dist):
    user = Environment(tmp_path)
    user.sh('pip install --find-links "$1" core-plugin-llvm onnxruntime', dist)
    shown = user.follow((ROOT / "docs/tutorial-accelerator.md").read_text())
    assert "100.0% of the multiply-accumulates" in shown
    assert shown.count(" passed, 0 failed") == shown.count("OK: within") == 2

    package = user.folder / "core-plugin-mynpu/src/core_plugin_mynpu"
    assert "granule=32" in (package / "plugin.py").read_text()
    (package / "plugin.py.old").replace(package / "plugin.py")
    simulator = package / "simulator.py"
    simulator.write_text(simulator.read_text().replace("to[...] = value", "to[...] = 0"))
    assert "the interpreter gets it right" in user.sh("sdk test mynpu --case 'drawn.conv*.0'", status=1)


def test_a_generated_gpu_target_runs_its_barriers_on_the_simulator(tmp_path, monkeypatch):
    import core_compiler as cc
    from core_sdk import conformance
    from core_sdk.cli.scaffold import scaffold

    monkeypatch.syspath_prepend(scaffold("my_gpu", "gpu", tmp_path) / "src")
    target = cc.Target.parse("my_gpu", cc.Registry(importlib.import_module("core_plugin_my_gpu.plugin")))
    outcome = conformance.check(target, only=["matmul.primes", "device.save_and_load", "device.timing"])
    assert "matmul.gpu" in outcome.schedules and outcome.passed["device"] == 2
