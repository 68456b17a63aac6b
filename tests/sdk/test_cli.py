import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.numpy

import core_compiler as cc
from core_sdk import host
from core_sdk.checking import agreement, tensorfiles

A, B = np.float32([[1, 2, 3]]), np.float32([[10, 20, 40]])
HOSTILE = "[bold]</title><script>alert(1)</script>\x1b[2J"


def write_model(text, path="m.onnx"):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {text}'), path)


@pytest.fixture
def difference(sdk):
    """m.onnx subtracts b from a, and each format holds them."""
    write_model("g (float[n, 3] a, float[n, 3] b) => (float[n, 3] file) { file = Sub(a, b) }")
    np.savez("in.npz", b=B, a=A)
    safetensors.numpy.save_file({"a": A, "b": B}, "in.safetensors")
    for name, array in (("a", A), ("b", B)):
        np.save(f"{name}.npy", array)
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), f"{name}.pb")


@pytest.mark.parametrize(
    "files", ["in.npz", "in.safetensors", "a.npy b.npy", "b=b.npy a=in.npz", "b.pb a.pb", "b.npy a.pb"]
)
def test_run_reads_each_format(sdk, difference, files):
    result = sdk("run", "m.onnx", *(f"--input={x}" for x in files.split()), "--output", "out.npz")
    assert result.status == 0 and np.array_equal(np.load("out.npz")["file"], A - B)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pb", ".safetensors"])
def test_a_compiled_file_runs_and_writes_each_format(sdk, difference, suffix):
    assert sdk("compile", "m.onnx", "--shape", "a=1,3", "--shape", "b=1,3").status == 0
    assert sdk("run", "m.ccm", "-i", "in.npz", "-o", f"out{suffix}").status == 0
    (found,) = tensorfiles.read(Path(f"out{suffix}")).values()
    assert np.array_equal(found, A - B)


def test_seeded_inputs_repeat(sdk, model):
    first, again, other = (sdk("run", model, "--json", "--seed", n).json for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("run absent.onnx", 1, "no such file"),
        ("run absent.ccm", 1, "cannot read absent.ccm"),
        ("run cut.onnx", 1, "cut.onnx"),
        ("run a.npy", 1, "no front end reads"),
        ("run m.onnx -t lvm", 1, "Did you mean 'llvm'?"),
        ("run m.onnx", 1, "--shape"),
        ("compile m.onnx", 1, "--shape"),
        ("explain m.onnx", 1, "--shape"),
        ("run m.onnx -i a.npy", 1, "no array was given for 'b'"),
        ("run m.onnx -i aa=a.npy", 1, "Did you mean 'a'?"),
        ("run m.onnx -i in.npz -i a.pb", 1, "given twice"),
        ("run m.onnx -i in.npz -i a.npy", 1, "more arrays"),
        ("run m.onnx -i a.npy -i doubles.npy", 1, "must be float32"),
        ("run m.onnx -i a.npy -i pickled.npy", 1, "not a whole .npy file"),
        ("run m.onnx -i cut.npz", 1, "not a whole .npz file"),
        ("run m.onnx -i in.csv", 1, "use one of .npz"),
        ("run m.onnx -i in.npz -o nowhere/out.npz", 1, "no folder"),
        ("run m.onnx -i in.npz -o in.npz", 2, "destroy"),
        ("run m.onnx --shape a=1x3", 2, "--shape"),
        ("run m.onnx --precision fp8", 2, "--precision"),
        ("run m.ccm -t llvm", 2, "compiled already"),
        ("compile m.onnx -o m.onnx", 2, "NAME.ccm"),
        ("test llvm --case matmul.prime", 1, "Did you mean 'matmul.primes'"),
        ("test llvm --case add.float32 --schedule nobody", 1, "can run as nobody"),
        ("test llvm --config {", 2, "JSON"),
        ("new-target My-Target", 1, "lower-case"),
        ("new-target ../up", 1, "lower-case"),
        ("new-target llvm", 1, "taken by core-plugin-llvm"),
        ("new-target cpu", 1, "taken"),
        ("new-target mine", 1, "exists already"),
        ("new-target npu --extends llvm --library", 2, "not both"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(sdk, difference, command, status, words):
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:40])
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:200])
    np.save("doubles.npy", B.astype(np.float64))
    np.save("pickled.npy", np.array([{}]))
    Path("core-plugin-mine").mkdir()

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = contents()
    result = sdk(*command.split())
    assert (result.status, result.out) == (status, "") and contents() == before
    assert words in " ".join(result.err.replace("│", " ").split())


def test_the_real_command_has_no_traceback(tmp_path):
    command = [Path(sys.executable).with_name("sdk"), "run", tmp_path / "absent.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1


def test_listing_targets_imports_nothing_heavy():
    script = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from core_sdk.cli import main
main(["targets", "--json"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "llvm" in [kind["name"] for kind in json.loads(done.stdout)["targets"]]
    heavy = {"numpy", "onnx", "llvmlite", "pyopencl", "cuda", "rich", "cookiecutter"}
    assert not heavy & set(done.stderr.split())


def test_explain_gives_fates_ir_and_source(sdk, model):
    text = sdk("explain", model, "--ir", "--source", "--kernel", "0").out
    assert "keys llvm, cpu" in text and "runs matmul.cpu" in text and "lost: " in text
    assert "in parallel(" in text and "define " in text and "of kernel 1 " not in text
    sdk("compile", model, "-o", "saved.ccm")
    assert sdk("explain", "saved.ccm", "--json").json == sdk("explain", model, "--json").json


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("run m.onnx -t llvm -mcpu=haswell", '-t "llvm -mcpu=haswell"'),
        ("run m.onnx --input in.npz --remote pi@board", "ssh://USER@HOST"),
        ("verify m.ccm", "the model that it came from"),
        ("explain m.ccm --ir", "the model that it came from"),
        ("tune m.ccm --trials 1 --records r.jsonl", "the model that it came from"),
    ],
)
def test_a_slip_gets_the_way_out(sdk, difference, command, advice):
    result = sdk(*command.split())
    assert result.status and advice in " ".join(result.err.replace("│", "").split())


def test_a_models_names_stay_text(sdk):
    write_model("g (float[3] x) => (float[3] y) { y = Relu(x) }")
    proto = onnx.load("m.onnx")
    proto.graph.node[0].name = proto.graph.node[0].output[0] = proto.graph.output[0].name = HOSTILE
    onnx.save(proto, "m.onnx")
    for command in ("run", "explain", "verify"):
        assert repr(HOSTILE) in sdk(command, "m.onnx").out
    sdk("explain", "m.onnx", "--html", "page.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(Path("page.html").read_text())
    assert "script" not in tags and HOSTILE in "".join(texts)


def test_a_profile_covers_each_kernel_against_measured_peaks(sdk, model, monkeypatch):
    monkeypatch.setattr("core_sdk.checking.timing._LONG_ENOUGH", 0)
    profile = sdk("bench", model, "--profile", "--repeats", 3, "--json").json["profile"]
    groups = sdk("explain", model, "--json").json["groups"]
    for kernel, group in zip(profile["kernels"], groups, strict=True):
        assert kernel["gflops"] * kernel["time"] * 1e9 == pytest.approx(group["flops"])
        assert kernel["compute_share"] == kernel["gflops"] / profile["peak_gflops"]["float32"]
    assert "Measured peaks" in sdk("bench", model, "--profile", "--repeats", 3).out
    sdk("explain", model, "--html", "page.html", "--profile")
    assert Path("page.html").read_text().count("<circle") == 2 * len(groups)


def test_an_emulators_time_is_never_shown_as_speed(sdk, install, model):
    class Emulator(host.HostDevice):
        emulated = True

    class Plugin:
        @cc.hookimpl
        def targets(self):
            return [cc.TargetKind("emu", (), host.HostOptions, host.describe_host)]

        @cc.hookimpl
        def codegen(self, key):
            return host.CCodegen() if key == "emu" else None

        @cc.hookimpl
        def device(self, key, target):
            return Emulator(target) if key == "emu" else None

    install(Plugin())
    text = sdk("bench", model, "-t", "emu", "--profile").out
    assert "The device is emulated" in text and "GFLOP/s" not in text
    assert "(emulated)" in sdk("run", model, "-t", "emu").out


@pytest.mark.parametrize("reference", ["onnxruntime", "onnx", "definitions"])
def test_verify_agrees_with_each_reference(sdk, model, reference):
    verdict = sdk("verify", model, "--reference", reference, "--json").json
    assert verdict["ok"] and 0 < verdict["errors"]["y"] < 1e-5


def test_nan_is_never_close_to_a_number():
    assert agreement.relative_error(np.array([np.nan, 1]), np.array([0, 1])) == np.inf
    assert agreement.relative_error(np.array([np.nan, 1]), np.array([np.nan, 1])) == 0


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_an_error_shows_at_any_magnitude(size):
    assert agreement.relative_error(np.array([3 * size]), np.array([2 * size])) == pytest.approx(0.5)


def test_demo(sdk):
    result = sdk("demo", "-t", "llvm", "--size", 32, "--json")
    (row,) = result.json["results"]
    assert result.status == 0 and 0 < row["error"] < 1e-4 and row["run_seconds"] > 0


def test_each_command_takes_limits(sdk):
    write_model("g (float[n, 24] a, float[24, 40] b) => (float[n, 40] c) { c = MatMul(a, b) }")
    free = "m.onnx", "--limit", "n=50"
    tuned = sdk("tune", *free, "--records", "r.jsonl", "--trials", 2, "--search", "random")
    assert tuned.status == 0, tuned.err
    assert [x.status for x in cc.records.read_records(Path("r.jsonl"))][:2] == ["ok", "ok"]
    for command in (["verify"], ["bench", "--profile"], ["explain", "--ir", "--source"], ["compile"]):
        result = sdk(*command, *free, "--records", "r.jsonl")
        assert result.status == 0, result.err
    a, b = np.float32(np.arange(72).reshape(3, 24)), np.ones((24, 40), np.float32)
    assert np.array_equal(cc.load("m.ccm").run({"a": a, "b": b})[0], a @ b)
