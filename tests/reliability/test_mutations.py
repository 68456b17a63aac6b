"""Seeded damage to each thing that comes from outside: a right result or `cc.Error`, every time."""

import json
import random
import signal
import struct
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from support import random_array

import core_compiler as cc
from core_compiler import records
from core_sdk import remote, samples

WEIGHTS = random_array(np.random.default_rng(0), (40, 24))
X = random_array(np.random.default_rng(1), (8, 40))
PATIENCE = 20
"""Seconds of this process's own work, after which an attempt counts as a hang."""
SOME_THEN_ALL = pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])


def product():
    graph = cc.Graph()
    graph.output("y", graph.input("x", X.shape) @ WEIGHTS)
    return graph


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([rng.randbytes(1), bytes([rng.randrange(10)]), data[source:][:1]])
        if rng.random() < 0.75:
            data[at : at + 1] = new
        else:
            length = rng.choice([0, 1, 8, len(data)])
            data[at : at + length] = rng.choice([b"", new, data[source : source + 8]])
    return bytes(data)


class Hang(BaseException):
    pass


def give_up(*_):
    raise Hang


def survives(attempt, count):
    """Calls `attempt(rng)` for each seed. Some must work, and some be refused."""
    outcomes, faults = Counter(), {}
    signal.signal(signal.SIGVTALRM, give_up)
    for seed in range(count):
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        try:
            with warnings.catch_warnings(action="ignore"):
                attempt(random.Random(seed))
            outcomes["worked"] += 1
        except cc.Error:
            outcomes["refused"] += 1
        except (Exception, Hang) as error:
            faults[seed] = error
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if faults:
        raise BaseExceptionGroup(f"seeds {list(faults)}", list(faults.values()))
    assert min(outcomes["worked"], outcomes["refused"]) > count // 100, outcomes


MODEL = """
<ir_version: 9, opset_import: ["": 18]>
net (float[1, 2, 6, 6] x) => (float[2, 3] y)
<float[2, 1, 2, 2] w = {1, -2, 3, 1, 2, 1, -1, 2}, float[2] b = {1, -1}, int64[2] shape = {2, -1},
 int64[3] picks = {0, 5, -1}, int64[1] zero = {0}, int64[1] two = {2}>
{
    c = Conv<group = 2, pads = [1, 0, 0, 1], strides = [1, 1]>(x, w, b)
    r = Relu(c)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    t = Transpose<perm = [0, 1, 3, 2]>(p)
    f = Reshape(t, shape)
    g = Gather<axis = 1>(f, picks)
    s = Slice(g, zero, two)
    j = Concat<axis = 0>(g, s)
    m = ReduceMean<keepdims = 1>(j, zero)
    a = Sub(g, m)
    y = Softmax<axis = -1>(a)
}
"""
NUMBERS = [*range(-3, 6), 7, 100, 2**31, 2**40, 2**63 - 1, -(2**63)]


def renumbered(model, rng):
    """The model, still well formed, with one of its integers changed."""
    model = onnx.load_from_string(model)
    attrs = [x for node in model.graph.node for x in node.attribute]
    tensors = model.graph.initializer
    lists = [*(x.ints for x in attrs), *(x.int64_data for x in tensors), *(x.dims for x in tensors)]
    fields = [(x, "i") for x in attrs if x.type == x.INT] + [(model.opset_import[0], "version")]
    fields += [(x, "dim_value") for x in model.graph.input[0].type.tensor_type.shape.dim]
    if rng.random() < 0.3:
        setattr(*rng.choice(fields), rng.choice(NUMBERS))
    else:
        numbers = rng.choice([x for x in lists if x])
        at = rng.randrange(len(numbers))
        numbers[at : at + 1] = rng.choices(NUMBERS, k=rng.choice([1, 1, 1, 1, 0, 2]))
    return model.SerializeToString()


@SOME_THEN_ALL
def test_a_model(count, tmp_path):
    """ONNX Runtime says what a changed model means, where it accepts it."""
    whole, path = onnx.parser.parse_model(MODEL).SerializeToString(), tmp_path / "model.onnx"
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1

    def attempt(rng):
        path.write_bytes(rng.choice([damaged, damaged, renumbered])(whole, rng))
        module = cc.compile(path, "llvm")
        plan = module.program.plan
        if plan.arena_bytes + sum(x.nbytes for x in plan.inputs + plan.outputs) > 10**7:
            return
        inputs = samples.seeded_inputs(module.inputs)
        results = module.run(inputs)
        try:
            expected = onnxruntime.InferenceSession(path, options).run(None, inputs)
        except Exception:
            return
        for result, reference in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, reference, rtol=1e-3, atol=1e-4)

    survives(attempt, count)


def respelt(value, rng):
    """JSON with one value, at any depth, replaced by one of another sort or size."""
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice(list(value))
        return value | {key: respelt(value[key], rng)}
    alike = [float(value), value + 1, str(value)] if isinstance(value, int) else []
    return rng.choice([None, True, -1, 0, 1, 1.0, 10**30, 1e999, "", "\ud800", [], [[]], {}, *alike])


@SOME_THEN_ALL
def test_a_records_file(count, tmp_path):
    target, path = cc.Target.parse("llvm"), tmp_path / "records.jsonl"
    (selection,) = cc.lower(product(), target).selections
    workload, schedule = selection.workload, selection.candidate.schedule
    config = list(schedule.space(workload))[-1]
    record = records.Record(
        status="ok",
        workload=workload.key,
        device=records.device_key(target),
        schedule=selection.candidate.name,
        config=dict(config),
        code=records.code_digest(cc.build_kernels(workload, schedule, config)),
        time=1e-6,
    ).model_dump_json()
    path.write_text(record)
    assert cc.lower(product(), target, records=path).selections[0].config == config

    def attempt(rng):
        other = json.dumps(respelt(json.loads(record), rng)).encode()
        path.write_bytes(rng.choice([damaged(record.encode(), rng), other]))
        (result,) = cc.compile(product(), target, records=path).run({"x": X})
        np.testing.assert_allclose(result, X @ WEIGHTS, atol=1e-4)

    survives(attempt, count)


TARGETS = [
    "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -mattr=+neon -num-cores=4",
    "llvm -num-cores 2 -device=arm_cpu -keys=cpu,mine -model='my board'",
    '{"kind": "llvm", "num-cores": 2, "keys": ["cpu"], "mattr": [], "device": "x"}',
    '{"tag": "raspberry-pi/4b-aarch64", "model": "pi"}',
    "raspberry-pi/4b-aarch64 -num-cores=2",
    "opencl -device=intel_graphics",
    "cuda -arch=sm_90",
    "hexagon",
]


def test_a_target_string():
    """What is accepted must print as itself. An llvm target must also be fit to compile for."""

    def attempt(rng):
        text = rng.choice(TARGETS)
        if text.startswith("{") and rng.random() < 0.5:
            text = json.dumps(respelt(json.loads(text), rng))
        else:
            text = damaged(text.encode(), rng).decode(errors="surrogateescape")
        target = cc.Target.parse(text)
        assert cc.Target.parse(str(target)) == target == cc.Target.parse(target.to_dict()), text
        if target.kind.name == "llvm" and target.options.mtriple in (None, "aarch64-linux-gnu"):
            assert target.machine.cores > 0

    survives(attempt, 5000)


@SOME_THEN_ALL
def test_a_runners_replies(count, tmp_path):
    """The device is a shell that plays a file back. Outputs are left whole: they are not checked."""
    program, path = cc.compile(product(), "llvm").program, tmp_path / "replies"
    outputs = (X @ WEIGHTS).tobytes()
    hello, done, failed, signalled = 1, 6, 7, 8

    def message(kind, *words, size=None):
        body = struct.pack(f"<{len(words)}Q", *words)
        return struct.pack("<QQ", kind, size or len(body)) + body

    class Played(remote.RemoteDevice):
        def link(self, program, header):
            return remote.Runner(b"runner", ["sse2"])

    shell = ("sh", "-c", 'exec 3<&0; cat <&3 >/dev/null & exec cat "$0"', str(path))
    settings = remote.transport_for("local", remote.Emulator(None, "x86_64")).settings
    device = Played(remote.Transport("the mock", shell, "", settings, "x86_64"), "x86_64")
    name = remote.session.Upload([memoryview(b"runner")]).name
    opening = f"@core connected\n@core send {name}\n@core start\n".encode()
    opening += message(hello, remote.session.VERSION, *[2**32 - 1] * 8) + message(done)
    endings = [
        (message(done, size=len(outputs)), outputs),
        (message(failed, size=8) + b"no space", b""),
        (message(signalled, 11, 0), b""),
    ]

    def attempt(rng):
        ending, payload = rng.choice(endings)
        replies = damaged(opening + ending, rng)
        path.write_bytes(replies + payload * (len(replies) == len(opening + ending)))
        assert device.load(program).run([X])[0].tobytes() == outputs

    survives(attempt, count)
