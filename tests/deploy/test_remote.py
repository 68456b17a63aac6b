"""The runner, over every transport, and each way in which it can fail."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk import conformance, samples, tools
from core_sdk.cli import main

AARCH64 = "llvm -mtriple=aarch64-linux-gnu"
X = {"x": np.arange(12, dtype=np.float32).reshape(3, 4)}
WEIGHTS = np.random.default_rng(0).standard_normal((4, 5), np.float32)


def dense(weights=WEIGHTS):
    graph = cc.Graph()
    graph.output("y", graph.input("x", (3, 4)) @ weights)
    return graph


def check(module):
    np.testing.assert_allclose(module.run(X)[0], X["x"] @ WEIGHTS, rtol=1e-5, atol=1e-5)


def mishap(instruction, declaration=""):
    """A model that gives back its input, after running an LLVM instruction if that is not 0."""
    call = ir.Intrinsic(
        "mishap", "llvm", (), None, {"llvm": instruction}, lambda: None, {"llvm": declaration}
    )

    def define(x):
        def build(k, out):
            with k.when(x[0].ne(0)):
                k.call(call)
            k.store(out, 0, x[0])

        return cc.Procedure((1,), "int32", build, lambda x: x)

    graph = cc.Graph()
    y = cc.Op("mishap", define, cc.Role.OPAQUE)(graph.input("x", (1,), "int32") * 2)
    graph.output("y", y.label("the node"))
    return graph


SLEEP = ("call i32 @sleep(i32 100)", "declare i32 @sleep(i32)")


def fails_and_recovers(module, message):
    assert module.run({"x": [0]})[0] == 0
    start = time.monotonic()
    with pytest.raises(cc.DeviceError, match=message):
        module.run({"x": [1]})
    assert time.monotonic() - start < 30
    assert module.run({"x": [0]})[0] == 0


def runners(folder):
    """The processes whose program lies in a folder."""
    found = []
    for link in Path("/proc").glob("[0-9]*/exe"):
        try:
            if link.readlink().is_relative_to(folder):
                found.append(int(link.parent.name))
        except OSError:
            continue
    return found


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_another_architecture_conforms_under_the_emulator(qemu):
    outcome = conformance.check(AARCH64)
    assert outcome.emulated


def test_the_device_contract_holds_over_ssh(ssh):
    outcome = conformance.check("llvm", only=["device.*"], remote=ssh())
    assert not outcome.emulated


def test_a_model_runs_over_adb(adb, tmp_path):
    graph, noise = cc.Graph(), np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8)
    graph.output("y", ops.bit_xor(graph.input("x", noise.shape, "uint8"), noise[::-1].copy()))
    module = cc.compile(graph, "llvm", remote=f"adb://{adb}?dir={tmp_path}")
    np.testing.assert_array_equal(module.run({"x": noise})[0], noise ^ noise[::-1])
    crashing = mishap("store volatile i8 0, ptr inttoptr (i64 8 to ptr)")
    fails_and_recovers(cc.compile(crashing, "llvm", remote=module.remote), "SIGSEGV")
    with pytest.raises(cc.DeviceError, match=r"cannot connect to adb://absent: .*not found"):
        check(cc.compile(dense(), "llvm", remote="adb://absent"))


def test_an_android_module_needs_nothing_of_the_device_but_its_kernel(qemu):
    check(cc.compile(dense(), "llvm -mtriple=aarch64-linux-android"))


def test_files_go_up_once(ssh, tmp_path):
    def uploads():
        return {path.name: path.stat().st_ino for path in tmp_path.glob("core-runner-1/*")}

    cc.compile(dense(), "llvm").save(tmp_path / "dense.ccm")
    check(cc.load(tmp_path / "dense.ccm", remote=ssh()))
    first = uploads()
    check(cc.compile(dense(), "llvm", remote=ssh()))
    assert uploads() == first
    assert len(first) == 2
    cc.compile(dense(-WEIGHTS), "llvm", remote=ssh()).run(X)
    assert len(uploads()) == 3  # only the weights are new
    gc.collect()
    eventually(lambda: not runners(tmp_path))
    for name in first:
        os.truncate(tmp_path / "core-runner-1" / name, 100)
    check(cc.compile(dense(), "llvm", remote=ssh()))


def test_time_is_taken_on_the_device(ssh):
    module = cc.compile(
        mishap("call i32 @usleep(i32 50000)", "declare i32 @usleep(i32)"), "llvm", remote=ssh()
    )
    arguments = module.arguments({"x": [1]})
    assert min(module.executable.time(arguments, 2)) >= 0.05
    quick, slow = module.executable.profile(arguments, 3)
    assert quick < 0.05 <= slow


def test_what_the_model_and_the_login_print_is_harmless(ssh, sshd, tmp_path):
    config = tmp_path / "config"
    config.write_text(f"{sshd.read_text()}PermitLocalCommand yes\nLocalCommand printf 'hello\\nno newline'\n")
    chatty = mishap("call i64 @write(i32 1, ptr @write, i64 8)", "declare i64 @write(i32, ptr, i64)")
    assert cc.compile(chatty, "llvm", remote=ssh(config=config)).run({"x": [4]})[0] == 8


def test_a_crash_names_its_signal_and_kernel(ssh):
    module = cc.compile(mishap("store volatile i8 0, ptr inttoptr (i64 8 to ptr)"), "llvm", remote=ssh())
    fails_and_recovers(module, r"crashed on ssh://board with SIGSEGV, in kernel k_mishap_1 .*'the node'")


def test_a_run_that_never_ends_times_out(ssh, tmp_path):
    module = cc.compile(mishap(*SLEEP), "llvm", remote=ssh(timeout=1))
    fails_and_recovers(module, r"timed out on ssh://board after 1 s, in kernel k_mishap")
    assert len(runners(tmp_path)) == 1


def test_a_cut_connection_is_reported(ssh):
    hang_up = "call i32 @hang_up()"
    body = """declare i32 @getppid()
    declare i32 @kill(i32, i32)
    define internal i32 @hang_up() {
      %server = call i32 @getppid()
      %done = call i32 @kill(i32 %server, i32 9)
      ret i32 %done
    }"""
    module = cc.compile(mishap(hang_up, body), "llvm", remote=ssh())
    fails_and_recovers(module, "lost the connection to ssh://board")


def test_a_device_that_falls_silent_is_given_up_on(tmp_path):
    freeze = mishap(f"call i32 @raise(i32 {signal.SIGSTOP})", "declare i32 @raise(i32)")
    module = cc.compile(freeze, "llvm", remote=f"local://?timeout=1&dir={tmp_path}")
    fails_and_recovers(module, "lost the connection to this machine: nothing came for 4 s")
    assert len(runners(tmp_path)) == 1


def test_an_interrupted_call_leaves_the_module_usable(tmp_path):
    module = cc.compile(mishap(*SLEEP), "llvm", remote=f"local://?dir={tmp_path}")
    module.run({"x": [0]})
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        module.run({"x": [1]})
    assert not runners(tmp_path)
    assert module.run({"x": [0]})[0] == 0


def test_a_server_that_is_absent_or_refuses_the_key(ssh, sshd, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = ssh().replace("board", f"board:{unused.getsockname()[1]}", 1)
        with pytest.raises(cc.DeviceError, match=r"cannot connect to .*Connection refused"):
            check(cc.compile(dense(), "llvm", remote=url))
    (tmp_path / "config").write_text(sshd.read_text().replace("/user\n", "/host\n"))
    with pytest.raises(cc.DeviceError, match=r"cannot connect to .*Permission denied"):
        check(cc.compile(dense(), "llvm", remote=ssh(config=tmp_path / "config")))


def test_the_architecture_is_checked(ssh):
    other = AARCH64 if os.uname().machine == "x86_64" else "llvm -mtriple=x86_64-linux-gnu"
    with pytest.raises(cc.DeviceError, match=f"ssh://board is Linux on {os.uname().machine}"):
        check(cc.compile(dense(), other, remote=ssh()))
    with pytest.raises(cc.DeviceError, match="so its launcher must emulate"):
        check(cc.compile(dense(), other, remote=ssh(launcher="env")))


@pytest.mark.parametrize(
    ("target", "old", "new", "feature"),
    [
        (f"{AARCH64} -mcpu=cortex-a76", "cortex-a53", "cortex-a76", "dotprod"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", "Nehalem", "max", "avx2"),
    ],
)
def test_cpu_features_are_checked(qemu, target, old, new, feature):
    with pytest.raises(cc.DeviceError, match=f"needs CPU features that .* lacks: .*{feature}"):
        check(cc.compile(dense(), target, remote=f"qemu://{old}"))
    check(cc.compile(dense(), target, remote=f"qemu://{new}"))


def test_a_runner_that_cannot_start(tmp_path):
    (tmp_path / "file").touch()
    for query, message in [
        (f"dir={tmp_path}/file", "cannot start on this machine.*Not a directory"),
        ("launcher=no-such-launcher", "cannot start on this machine.*no-such-launcher"),
        ("launcher=echo this is not the protocol", "does not speak version 1"),
    ]:
        with pytest.raises(cc.DeviceError, match=message):
            check(cc.compile(dense(), "llvm", remote=f"local://?{query}"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("board", "is not a remote; write ssh://USER@HOST"),
        ("ssh://", "is not a remote"),
        ("local://?timout=3", "Did you mean 'timeout'"),
        ("local://?timeout=0", "greater than or equal to 1"),
        ("local://?timeout", "cannot read the remote"),
        ("local:///tmp", r"\?dir=FOLDER"),
        ("ssh://me:secret@127.0.0.1:0", "^a remote takes no password; give ssh a key, or use its agent$"),
    ],
)
def test_bad_urls(url, message):
    with pytest.raises(cc.InputError, match=message):
        check(cc.compile(dense(), "llvm", remote=url))


def test_a_missing_emulator_names_the_command_that_fetches_it(monkeypatch, tmp_path):
    monkeypatch.setenv("CORE_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tools.MissingToolError, match=f"run `sdk fetch '{AARCH64}'`"):
        check(cc.compile(dense(), AARCH64, remote="qemu://"))


def test_a_failed_fetch_leaves_nothing_behind(monkeypatch, tmp_path):
    monkeypatch.setenv("CORE_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("CORE_DEBIAN_MIRROR", f"file:{tmp_path}/absent")
    with pytest.raises(SystemExit, match="cannot fetch Arm Compute Library"):
        main(["fetch", "acl -version=24.11"])
    assert not [path for path in tmp_path.glob("tools-1/*") if path.is_dir()]


def test_the_commands_take_a_remote_and_admit_to_emulation(ssh, qemu, tmp_path):
    onnx.save(samples.resnet18(16, width=4, classes=5), tmp_path / "m.onnx")

    def sdk(*words):
        return subprocess.check_output([Path(sys.executable).with_name("sdk"), *words], text=True)

    assert "ssh://board" in sdk("run", tmp_path / "m.onnx", "--remote", ssh())
    sdk("verify", tmp_path / "m.onnx", "--remote", ssh())
    emulating = ssh(launcher=qemu) if os.uname().machine != "aarch64" else "qemu://"
    report = sdk("bench", tmp_path / "m.onnx", "-t", AARCH64, "--repeats=1", "--remote", emulating)
    assert "emulated" in report
