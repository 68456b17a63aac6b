"""Sessions in exports, against ONNX Runtime with its outputs fed back."""

import subprocess

import numpy as np
import pytest
from exports import STRICT, program, wrapper
from frontend.models import assert_close, model_of, onnx_runtime, real

import core_compiler as cc
from core_sdk.export import Compiler, export

STATE = {"past": "present", "total": "sum"}
TEXT = """present = Concat<axis=1>(past, x) mean = ReduceMean(present, one) sum = Add(total, mean)
    y = Add(x, sum)"""
INPUTS = {"x": real(2, 1, 4), "past": real(2, 1, 4), "total": real(2, 1, 4)}
FREE = {"x": ("b", "n", 4), "past": ("b", "p", 4), "total": ("b", 1, 4)}
MODEL = model_of(TEXT, INPUTS, "present y sum", free=FREE, one=[1])
STEPS = [real(2, n, 4, seed=seed) for seed, n in enumerate((3, 1, 2, 1))]

STEPPER = b"""
#include <stdio.h>
#include <string.h>
#include "model.h"
static char weights[MODEL_WEIGHTS_BYTES] __attribute__((aligned(128)));
static char memory[MODEL_STATE_BYTES] __attribute__((aligned(128)));
static float x[24], y[24];
int main(void) {
  static const size_t lengths[] = {3, 1, 2, 1};
  model_model *model;
  model_session session;
  if (!fread(weights, sizeof weights, 1, stdin) || model_open(&model, weights, sizeof weights, 1)) return 1;
  memset(memory, 0x7f, sizeof memory);
  for (int round = 0; round < 2; round++) {
    model_reset(&session, memory);
    for (int n = 0; n < 5; n++) {
      const void *inputs[] = {x, NULL, NULL};
      void *outputs[] = {NULL, y, NULL};
      size_t sizes[] = {2, lengths[n % 4], 99}, other[] = {1, 1, 0};
      if (n == 1 && !round)
        fprintf(stderr, "%s\\n", model_step(model, &session, other, inputs, outputs, NULL));
      if (n < 4 && !fread(x, 32 * lengths[n], 1, stdin)) return 1;
      const char *problem = model_step(model, &session, sizes, inputs, outputs, NULL);
      if (problem) fprintf(stderr, "%s\\n", problem);
      else fwrite(y, 32 * lengths[n % 4], 1, stdout);
    }
  }
}
"""


def expected():
    past, total = np.zeros((2, 0, 4), np.float32), np.zeros((2, 1, 4), np.float32)
    for x in STEPS:
        past, y, total = onnx_runtime(MODEL)({"x": x, "past": past, "total": total})
        yield y


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    export(MODEL, "llvm -num-cores=1", folder, limits={"b": 2, "n": 3, "p": 6}, state=STATE, compiler=STRICT)
    return folder


def test_a_session_in_c(folder):
    (folder / "stepper.c").write_bytes(STEPPER)
    stepper = program(folder, Compiler.given(STRICT), "stepper.c", "model.h", "model.o")
    given = (folder / "model.weights").read_bytes() + b"".join(x.tobytes() for x in STEPS * 2)
    done = subprocess.run([stepper], input=given, capture_output=True, check=True)
    assert_close([np.frombuffer(done.stdout, np.float32)], [np.concatenate([*expected()] * 2, axis=None)])
    misfit, *outgrown = done.stderr.decode().splitlines()
    assert "do not fit the session's state" in misfit
    assert outgrown == ["the size 'p' is past its limit of 6; export with a greater --limit"] * 2


def test_a_session_in_python(folder):
    session = wrapper(folder / "model.py").Model().session()
    for _ in range(2):
        assert_close([session.run({"x": x})[0] for x in STEPS], list(expected()))
        with pytest.raises(ValueError, match="past its limit"):
            session.run({"x": STEPS[0]})
        session.reset()


def test_state_of_a_fixed_shape(tmp_path):
    model = model_of("sum = Add(total, x) y = Neg(sum)", {"x": real(3), "total": real(3)}, "y sum")
    export(model, "llvm -num-cores=1", tmp_path, state={"total": "sum"}, compiler=STRICT)
    session = wrapper(tmp_path / "model.py").Model().session()
    assert [session.run({"x": [1, 2, 3]})[0][1] for _ in range(3)] == [-2, -4, -6]
    with pytest.raises(cc.InputError, match="no output 'summ'"):
        export(model, "llvm", tmp_path, state={"total": "summ"})
