"""Broken plugins, installed for real as entry points."""

import textwrap

import pytest

import core_compiler as cc
from core_sdk.checking import doctor

HEAD = """\
import core_compiler as cc
CORE_API = (1, 1)
schedule = cc.Schedule("matmul.patient", lambda k, w: None)
"""


def hook(name, body):
    return f"{HEAD}@cc.hookimpl\ndef {name}():\n    {body}\n"


FAULTS = {
    "import": ("import no_such_toolchain", "No module named 'no_such_toolchain'", 1),
    "api": ("CORE_API = (7, 9)", "needs API 7 to 9, and the core has 1 to 2; upgrade core-compiler", 1),
    "hook": (hook("strategys", "return []"), "Did you mean 'strategies'?", 1),
    "raises": (hook("passes", "1 / 0"), "its passes hook raised ZeroDivisionError", 1),
    "rival": (hook("targets", "return [cc.TargetKind('llvm')]"), "both define the target 'llvm'", 1),
    "codegen": (hook("targets", "return [cc.TargetKind('bare')]"), "no plugin has a device", 1),
    "op": (
        hook("strategies", "return [cc.Strategy('matmull', 'cpu', schedule)]"),
        "the op 'matmull', which is unknown. Did you mean 'matmul'",
        0,
    ),
    "key": (
        hook("strategies", "return [cc.Strategy('matmul', 'lvm', schedule)]"),
        "the key 'lvm', which no installed target has. Did you mean 'llvm'?",
        0,
    ),
    "schedule": (hook("schedules", "return [('cpu', schedule)]"), "replaces none", 1),
}


@pytest.fixture
def patient(tmp_path, monkeypatch, install):
    """Installs a module as the distribution core-plugin-patient. Only llvm's device is tried."""
    probe = doctor.probe

    def local(target):
        if target.kind.name in ("opencl", "cuda", "hexagon", "acl"):
            raise cc.DeviceError("not tried")
        return probe(target)

    monkeypatch.setattr(doctor, "probe", local)

    def admit(name, source):
        info = tmp_path / "site" / "core_plugin_patient-2.5.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: core-plugin-patient\nVersion: 2.5\n")
        (info / "entry_points.txt").write_text(f"[core_compiler.plugins]\npatient = patient_{name}\n")
        (info.parent / f"patient_{name}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(info.parent)
        install()

    return admit


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_has_its_cause_and_fix(sdk, patient, name):
    source, words, status = FAULTS[name]
    patient(name, source)
    result = sdk("doctor")
    assert words in result.out and "core-plugin-patient  2.5" in result.out
    assert result.status == status


def test_a_missing_toolchain_is_not_a_broken_plugin(sdk, patient, monkeypatch):
    patient(
        "toolchain",
        """
        import core_compiler as cc
        from core_sdk import host
        CORE_API = (1, 1)

        @cc.hookimpl
        def targets():
            return [cc.TargetKind("patient", (), host.HostOptions, host.describe_host)]

        @cc.hookimpl
        def device(key, target):
            return host.HostDevice(target) if key == "patient" else None
        """,
    )
    monkeypatch.setenv("CC", "no-such-cc")
    report = sdk("doctor", "--json").json
    health = {x["kind"]: x for x in report["targets"]}
    assert report["ok"] and health["llvm"]["device"]
    assert "install GCC or Clang" in health["patient"]["problem"]


def test_our_own_plugins_register_nothing_that_cannot_match():
    assert doctor.registrations(cc.Registry.installed()) == []
