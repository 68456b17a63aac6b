"""Free sizes, in exports and on remote devices."""

import subprocess

import numpy as np
import onnx
import pytest
from exports import LIMITS, STRICT, check_sized_example, check_sized_wrapper, sized, sized_inputs, wrapper
from frontend.models import assert_close, model_of, onnx_runtime, real

import core_compiler as cc
from core_sdk.cli import main
from core_sdk.export import Compiler, export
from core_sdk.remote.channel import Channel


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized")
    onnx.save(sized(), folder / "model.onnx")
    limits = [f"--limit={name}={n}" for name, n in LIMITS.items()]
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(folder / "model.onnx"), "-o", str(folder), "--cc", STRICT, *limits])
    return folder


def test_the_example_takes_sizes_and_prints_shapes(folder):
    assert check_sized_example([folder / "model_example"], folder).stdout.splitlines()[0] == "y: 2 3 8"


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ("2 41", "the size 'length' is past its limit of 40"),
        (f"{2**32 + 1} 3", "the size 'batch' is past its limit of 4"),
        ("-1 3", "the size 'batch' is past its limit of 4"),
        ("1 x", "must be a whole number"),
    ],
)
def test_a_size_that_cannot_be_is_an_error(folder, sizes, message):
    command = [folder / "model_example", "model.weights", *sizes.split(), "x", "y", "z"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr


def test_the_wrapper_reads_sizes_from_its_inputs(folder):
    check_sized_wrapper(wrapper(folder / "model.py").Model())


def test_the_header_serves_cpp(folder):
    source = (
        b'#include "model.h"\nint main() { size_t n[] = {9, 9}; return !model_run_sized(0, n, 0, 0, 0); }'
    )
    parts = {name: (folder / name).read_bytes() for name in ("model.h", "model.o")} | {"main.cpp": source}
    assert Compiler.given("c++ -Wall -Wextra -Werror -pedantic").build(parts, "-pthread")


def test_formulas_and_conditions_agree_with_the_module(tmp_path):
    text = """a = Conv<strides=[2,3]>(x, w) b = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(a)
        y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(b, w)"""
    model = model_of(text, {"x": real(1, 4, 9, 9)}, free={"x": (1, 4, "h", "w")}, w=real(4, 4, 3, 3))
    export(model, "llvm -num-cores=1", tmp_path, limits={"x": (1, 4, 20, 20)}, compiler=STRICT)
    exported, module = wrapper(tmp_path / "model.py").Model(), cc.compile(model, limits={"x": (1, 4, 20, 20)})
    (only,), refused = module.modules.values(), 0
    for shape in np.ndindex(22, 22):
        try:
            expected = only.run(inputs := {"x": real(1, 4, *shape)})
        except cc.Error:
            refused += 1
            with pytest.raises(ValueError, match=r"the size|with this"):
                exported.run(inputs)
        else:
            assert_close(exported.run(inputs), expected)
    assert 22**2 - 21**2 < refused < 300


def test_a_size_with_no_limit_names_the_option(tmp_path):
    with pytest.raises(cc.InputError, match="--limit"):
        export(sized(), "llvm", tmp_path, limits={"batch": 4})
    assert not list(tmp_path.iterdir())


def test_a_remote_call_moves_only_what_is_in_use(monkeypatch):
    module = cc.compile(sized(), "llvm", limits={"batch": 64, "length": 512}, remote="local://")
    module.run(sized_inputs(64, 512))
    moved, write, read_into = [], Channel.write, Channel.read_into

    def counting_write(channel, pieces):
        moved.extend(piece.nbytes for piece in pieces)
        write(channel, pieces)

    def counting_read(channel, space, wait=0):
        moved.append(space.nbytes)
        read_into(channel, space, wait)

    monkeypatch.setattr(Channel, "write", counting_write)
    monkeypatch.setattr(Channel, "read_into", counting_read)
    for shape in ((2, 5), (1, 1), (3, 2)):
        assert_close(module.run(inputs := sized_inputs(*shape)), onnx_runtime(sized())(inputs))
    (only,) = module.modules.values()
    assert only.executable.time(only.arguments(inputs), 2)
    assert 0 < sum(moved) < 20_000
