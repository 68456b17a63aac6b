"""A container's CPU quota, in the layouts of the kernel's cgroup-v1 and cgroup-v2 documents."""

import os

import pytest

from core_compiler.runtime import cores

V2 = "30 24 0:26 {} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "37 36 0:33 {} {top} rw,relatime - cgroup cgroup rw,cpu,cpuacct"
OTHER = "38 36 0:34 / {top}/set rw - cgroup cgroup rw,cpuset"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "mount", "root", "files", "expected"),
    [
        ("0::/", V2, "/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", V2, "/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", V2, "/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", V2, "/", {"cpu.max": "125000 50000\n"}, 3),
        ("0::/", V2, "/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/", V2, "/", {"cpu.max": ""}, 16),
        ("0::/pod/a:b", V2, "/", {"pod/cpu.max": "300000 100000", "pod/a:b/cpu.max": "max 100000"}, 3),
        ("0::/pod/a", V2, "/", {"pod/cpu.max": "300000 100000", "pod/a/cpu.max": "100000 100000"}, 1),
        ("0::/mine", V2, "/", {"theirs/cpu.max": "100000 100000"}, 16),
        ("4:cpu,cpuacct:/docker/1f\n3:cpuset:/", V1, "/docker/1f", v1(".", 400000), 4),
        ("4:cpu,cpuacct:/job/step\n0::/", V1, "/", v1("job", 500000) | v1("job/step", -1), 5),
        ("4:cpu,cpuacct:/", V1, "/", v1(".", -1) | v1("set", 100000), 16),
        ("", "", "", {}, 16),
    ],
)
def test_threads_keep_to_the_quota(groups, mount, root, files, expected, tmp_path, monkeypatch):
    mounts = "\n".join(x.format(root, top=tmp_path) for x in (OTHER, mount))
    for name, text in {"cgroup": groups, "mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    monkeypatch.setattr(cores, "_core_of", lambda cpu: cpu // 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    assert cores.usable_cores() == expected
