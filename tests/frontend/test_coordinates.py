"""Operators that round a coordinate pick the same elements as ONNX Runtime, whatever float32 holds."""

import random

import numpy as np
import pytest
from frontend.models import assert_close, model_of, onnx_runtime, real
from frontend.type_sweep import ours

SCALES = [1 / 3, 2 / 3, 0.1, 0.3, 0.6, 0.7, 1.01, 1.1, 1.2, 4 / 3, 1.7, 7 / 3, 3]
MODES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def agree(text, inputs, tolerance=0, target=None, **options):
    model = model_of(text, inputs, **options)
    print(text, [x.shape for x in inputs.values()], options)
    assert_close(ours(target, model, inputs), onnx_runtime(model)(inputs), tolerance)


def image(rng):
    shape = (1, 1, rng.randint(10, 120), rng.randint(10, 120))
    return {"x": np.arange(np.prod(shape), dtype="f").reshape(shape)}


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("mode", [*MODES, "tf_crop_and_resize"])
def test_nearest_resize(mode, rounding):
    rng, attrs = random.Random(mode + rounding), f'coordinate_transformation_mode="{mode}"'
    attrs += f', nearest_mode="{rounding}"'
    for _ in range(4):
        roi = [0, 0, *rng.choices([-0.1, 0, 0.1, 0.3], k=2), 1, 1, *rng.choices([0.7, 0.9, 1, 1.2], k=2)]
        sizes = [1, 1, rng.randint(1, 150), rng.randint(1, 150)]
        agree(f"y = Resize<{attrs}>(x, r, , s)", image(rng), r=np.float32(roi), s=sizes)
        if mode in MODES:
            agree(f"y = Resize<{attrs}>(x, , s)", image(rng), s=np.float32([1, 1, *rng.choices(SCALES, k=2)]))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_kept_aspect_ratio(policy):
    rng = random.Random(policy)
    for _ in range(40):
        text = f'y = Resize<axes=[2,3], keep_aspect_ratio_policy="{policy}">(x, , , s)'
        agree(text, image(rng), s=[rng.randint(12, 99), rng.randint(12, 99)])


@pytest.mark.parametrize("target", ["llvm", "opencl"])
def test_old_opsets_and_compiled_code(target):
    x = image(random.Random(0))
    agree("y = Resize(x, s)", x, target=target, opset=10, s=[1, 1, 1 / 3, 0.7])
    agree("y = Upsample(x, s)", x, target=target, opset=9, s=[1, 1, 1.1, 7 / 3])


@pytest.mark.parametrize("kernel", ['"linear"', '"cubic"', '"linear", antialias=1'])
@pytest.mark.parametrize("mode", MODES)
def test_blending_along_a_long_axis(kernel, mode):
    text = f'y = Resize<mode={kernel}, coordinate_transformation_mode="{mode}">(x, , s)'
    for scale in (1 / 3, 1.1):
        agree(text, {"x": real(1, 1, 2, 3000)}, 1e-3 if "anti" in kernel else 1e-5, s=[1, 1, 1, scale])


def test_a_scale_that_changes_no_size():
    agree("y = Resize(x, , s)", {"x": real(1, 1, 9, 9)}, s=[1, 1, 1.1, 1.1])


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_nearest_grid_sample_between_pixels(padding, corners):
    for side in (5, 6, 7, 12):
        line = np.linspace(-3, 3, 6 * (side - corners) + 1, dtype="f")
        inputs = {"x": real(1, 1, side, side), "g": np.stack(np.meshgrid(line, line), -1)[None]}
        attrs = f'mode="nearest", padding_mode="{padding}", align_corners={corners}'
        agree(f"y = GridSample<{attrs}>(x, g)", inputs)


def test_the_length_of_a_range():
    rng = random.Random(0)
    for _ in range(150):
        start, step = rng.choice([0, 0.1, -1, 1 / 3]), rng.choice(SCALES)
        ends = {"a": np.float32(start), "b": np.float32(start + step * rng.randint(1, 40))}
        agree("r = Range(a, b, c) y = Add(r, x)", {"x": real(1)}, 1e-5, **ends, c=np.float32(step))


def test_the_edges_of_mel_bands():
    rng = random.Random(0)
    for _ in range(60):
        sizes = {"n": rng.choice([8, 40, 80]), "d": rng.choice([399, 400, 511, 799]), "r": 16000}
        hertz = {"lo": rng.choice([0.0, 20.0, 40.0, 80.0, 125.0, 1000.0]), "hi": rng.choice([3800.0, 7600.0])}
        agree("m = MelWeightMatrix(n, d, r, lo, hi) y = Add(m, x)", {"x": real(1)}, 1e-6, **sizes, **hertz)
