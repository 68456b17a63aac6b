import contextlib
import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import check_against_definition, random_array

import core_compiler as cc
from core_compiler import ir, ops
from core_compiler.lowering.records import Record, append_records, read_records
from core_sdk import samples
from core_sdk.tuning import tune
from core_sdk.tuning.guided import Guided
from core_sdk.tuning.search import Task, random_search


def convolution(channels=32, groups=1, size=3, side=12):
    rng, graph = np.random.default_rng(0), cc.Graph()
    weights = random_array(rng, (size, size, channels // groups, channels))
    x = graph.input("x", (1, side, side, channels))
    window = ops.Window.square(size, 1, size // 2)
    graph.output("y", ops.relu(ops.conv(x, weights, window=window, groups=groups)))
    return graph


def product():
    graph = cc.Graph()
    graph.output("y", graph.input("x", (64, 256)) @ random_array(np.random.default_rng(0), (256, 64)))
    return graph


def planted(*modes, priority=-1, key="cpu"):
    """A target with a scalar matmul, whose modes misbehave."""

    @cc.schedule("matmul.planted", lambda _: [{"mode": mode} for mode in modes])
    def matmul(k, w, *, mode):
        if mode == "crash" and "serve(" in " ".join(sys.orig_argv):
            ctypes.string_at(0)
        if mode == "hang" and "serve(" in " ".join(sys.orig_argv):
            time.sleep(600)
        if mode == "illegal":
            k.local((1 << 30,), "float32")
        a, b = w.inputs
        for i, j in k.parallel(1 if mode == "lazy" else w.shape[0], w.shape[1]):
            total = k.register(0.0)
            for r in k.range(1 if str(mode).startswith("short") else a.shape[1]):
                k.set(total, ir.fma(a[i, r], b[r, j], total))
            w.store(k, (i, j), total)

    class Plugin:
        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("matmul", key, matmul, priority)]

    return cc.Target.parse("llvm", cc.Registry(Plugin()))


def test_a_slow_default_is_replaced_and_the_records_apply(tmp_path):
    target, path = planted("plain", priority=9), tmp_path / "r.jsonl"
    result = tune(product(), target, path, trials=4)
    assert (result.trials, result.failures) == (4, 0)
    assert result.measured_gain > 1
    module = check_against_definition(product(), target, records=path)
    assert "the record for matmul.cpu applies" in module.explain()


def test_fast_but_wrong_crashing_and_hanging_schedules_never_win(tmp_path):
    target, path = (planted("short", "lazy", "illegal", "crash", "hang", key="llvm"), tmp_path / "r.jsonl")
    tune(product(), target, path, trials=6, search="exhaustive", timeout=6)
    statuses = {x.config["mode"]: x.status for x in read_records(path) if x.schedule == "matmul.planted"}
    assert statuses == {"short": "wrong", "lazy": "wrong", "crash": "crash", "hang": "timeout"}
    check_against_definition(product(), target, records=path)


def test_it_stops_and_says_why_when_the_first_trials_all_fail(tmp_path):
    target = planted(*(f"short{n}" for n in range(20)), key="llvm")
    with pytest.raises(cc.Error, match=r"first 8 trials failed.*differ from the definition"):
        tune(product(), target, tmp_path / "r.jsonl", trials=100, search="exhaustive")


def test_a_second_run_resumes_after_a_torn_line(tmp_path):
    path = tmp_path / "r.jsonl"
    tune(convolution(), "llvm", path, trials=3, search="exhaustive")
    with path.open("a") as file:
        file.write(path.read_text()[:50])
    result = tune(convolution(), "llvm", path, trials=3, search="exhaustive")
    assert result.tasks[0].trials == 6
    assert len({repr(record.choice) for record in read_records(path)}) == 6


def test_records_of_another_device_or_a_changed_schedule_are_reported(tmp_path):
    path = tmp_path / "r.jsonl"
    tune(product(), planted("plain", priority=9), path, trials=1)
    with pytest.warns(UserWarning, match="none applies"):
        assert "for another device" in cc.compile(product(), "llvm -num-cores=7", records=path).explain()
    lines = [json.loads(line) | {"code": "0" * 16} for line in path.read_text().splitlines()]
    path.write_text("\n".join(map(json.dumps, lines)))
    with pytest.warns(UserWarning, match="has changed"):
        assert "has changed" in cc.compile(product(), planted("plain"), records=path).explain()


def test_files_that_are_not_records_are_refused_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    for text, problem in [
        ("dear diary\n", "notes.txt:1 is not a tuning record"),
        ('{"version": 9}', "upgrade"),
    ]:
        path.write_text(text)
        with pytest.raises(cc.FileError, match=problem):
            tune(product(), "llvm", path, trials=1)
        assert path.read_text() == text


def test_records_survive_a_tool_that_writes_every_number_as_a_float(tmp_path):
    path, lowering = tmp_path / "r.jsonl", cc.lower(product(), "llvm")
    (chosen,) = lowering.selections
    fields = dict(workload=chosen.workload.key, schedule=chosen.candidate.name, config=chosen.config)
    fields |= dict(device=cc.records.device_key(lowering.target), code=cc.records.code_digest(chosen.kernels))
    text = Record(status="ok", time=1, rank=0, sizes=(3,), **fields).model_dump_json()
    path.write_text(json.dumps(json.loads(text, parse_int=float), sort_keys=True))
    module = check_against_definition(product(), "llvm", records=path)
    assert "the record for matmul.cpu applies" in module.explain()
    path.write_text(path.read_text().replace('"version": 1.0', '"version": 2.0'))
    with pytest.raises(cc.FileError, match="upgrade"):
        read_records(path)


def test_records_survive_a_windows_editor(tmp_path):
    record = Record(status="ok", workload="w", device="d", schedule="s", config={"n": 1}, code="c", time=1)
    append_records(tmp_path / "r", [record, record])
    (tmp_path / "r").write_bytes(b"\xef\xbb\xbf" + (tmp_path / "r").read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert read_records(tmp_path / "r") == [record, record]


@pytest.mark.parametrize(
    ("graph", "schedule"),
    [
        (convolution(size=1), "conv."),
        (convolution(64, side=28), "winograd"),
        (convolution(groups=32), "depthwise"),
    ],
)
def test_tuning_for_an_intel_gpu_draws_only_its_own_templates(tmp_path, graph, schedule):
    result = tune(graph, "opencl -device=intel_graphics", tmp_path / "r.jsonl", trials=4, timeout=200)
    assert result.failures == 0
    assert any(schedule in record.schedule for record in read_records(tmp_path / "r.jsonl"))


def test_guided_search_needs_a_third_of_the_trials_of_random_search():
    """On a simulated kernel: a bowl in three tile sizes, with a flag and some roughness."""
    grid = [
        (m, n, u, f)
        for m in (1, 2, 4, 8, 16, 32)
        for n in (1, 2, 4, 8, 16, 32)
        for u in (1, 2, 4, 8)
        for f in (0, 1)
    ]

    def trials_needed(make_search, seed):
        rng = np.random.default_rng(seed)
        centre = rng.integers(1, 5, 3) * [1, 1, 0.6]
        order = [grid[n] for n in rng.permutation(len(grid))]
        times = [
            math.exp(0.1 * np.abs(np.log2(x[:3]) - centre).sum() + 0.1 * x[3] + rng.normal(0, 0.01))
            for x in order
        ]
        task = Task("", (64,) * 12, 1, [cc.Choice("s", dict(zip("mnuf", x, strict=True))) for x in order])
        history = []
        search = make_search(history, seed)
        while min(task.times.values(), default=math.inf) > 1.05 * min(times):
            n = search(task)
            fields = {"workload": "w", "device": "d", "code": "", "sizes": task.sizes, "time": times[n]}
            history.append(Record(status="ok", schedule="s", config=task.choices[n].config, **fields))
            task.tried[n] = history[-1]
        return len(history)

    guided = np.mean([trials_needed(Guided, seed) for seed in range(8)])
    random = np.mean([trials_needed(lambda _, seed: random_search(seed), seed) for seed in range(8)])
    assert guided <= random / 3


def test_a_killed_command_keeps_its_finished_trials(tmp_path):
    import onnx

    onnx.save(samples.encoder(), tmp_path / "m.onnx")
    path = tmp_path / "r.jsonl"
    command = [
        sys.executable,
        "-c",
        "from core_sdk.cli import main; main()",
        "tune",
        tmp_path / "m.onnx",
        "--records",
        path,
    ]
    with subprocess.Popen([*command, "--trials", "1000"]) as process:
        while process.poll() is None and not (path.exists() and path.read_text().count("\n") >= 2):
            time.sleep(0.05)
        process.kill()
    kept = len(read_records(path))
    report = json.loads(
        subprocess.run([*command, "--trials", "1", "--json"], capture_output=True, check=True).stdout
    )
    assert sum(task["trials"] for task in report["tasks"]) == kept + 1 >= 3


def test_a_cluster_survives_the_loss_of_a_worker(tmp_path):
    from distributed import LocalCluster

    path = tmp_path / "r.jsonl"
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        contextlib.ExitStack() as stack,
    ):
        address = cluster.scheduler_address
        with pytest.raises(cc.DeviceError, match=r"--resources core\.llvm=1"):
            tune(convolution(), "llvm", path, trials=1, cluster=address)
        options = ["--resources", "core.llvm=1", "--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
        command = [sys.executable, "-m", "dask", "worker", address, *options, "--local-directory", tmp_path]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.wait)
            stack.callback(worker.kill)
        cluster.wait_for_workers(2, timeout=120)

        def kill_one(progress):
            if progress.trials == 2:
                os.kill(workers[0].pid, signal.SIGKILL)

        result = tune(convolution(), "llvm", path, trials=10, cluster=address, report=kill_one)
    assert (result.trials, result.failures, workers[0].returncode) == (10, 0, -signal.SIGKILL)
    assert len({repr(record.choice) for record in read_records(path)}) == 10


def test_a_line_torn_anywhere_is_passed_over_but_other_damage_is_reported(tmp_path):
    path = tmp_path / "r.jsonl"
    tune(convolution(), "llvm", path, trials=1)
    record = read_records(path)[0].model_copy(update={"message": 'naïve "name"'})
    path.unlink()
    append_records(path, [record])
    line = path.read_bytes().strip()
    for cut in range(len(line)):
        path.write_bytes(line[:cut])
        append_records(path, [record])
        assert read_records(path) == [record]
    path.write_bytes(line[:-1] + b",}\n")
    with pytest.raises(cc.FileError, match="jsonl:1 is not a tuning record"):
        read_records(path)
