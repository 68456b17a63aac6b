"""Whether a result is right: as a whole, and element by element."""

import numpy as np

from core_compiler import Array, DType

_TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-4, "float64": 1e-9}


def relative_error(found: Array, expected: Array) -> float:
    """‖found - expected‖ / ‖expected‖. It is infinite unless shapes, NaNs and infinities agree."""
    if np.shape(found) != np.shape(expected):
        return np.inf
    with np.errstate(all="ignore"):
        found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
        finite = np.isfinite(found) & np.isfinite(expected)
        if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
            return np.inf
        unit = np.abs(expected[finite]).max(initial=0) or 1  # keeps the squares in range
        found, expected = found[finite] / unit, expected[finite] / unit
        gap = np.linalg.norm(found - expected)
        return float(gap and gap / np.linalg.norm(expected))


def tolerance(dtypes: set[DType]) -> float:
    """The relative error allowed in one element, where these types take part."""
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def wrong_elements(found: Array, expected: Array, dtype: DType, allowed: float) -> Array:
    """Floats may be off by `allowed` of their own size plus a typical element's. NaN is exact."""
    if not dtype.is_float:
        bits = f"u{dtype.size}"
        return np.asarray(found.view(bits) != expected.astype(dtype.numpy).view(bits))
    with np.errstate(all="ignore"):
        right = expected.astype(dtype.numpy).astype(np.float64)
        sizes = np.abs(right[np.isfinite(right) & (right != 0)])
        typical = float(np.median(sizes[:: sizes.size // 50_000 | 1])) if sizes.size else 0.0
        return ~np.isclose(found.astype(np.float64), right, allowed, allowed * typical, True)


def mismatch(found: Array, expected: Array, dtype: DType, allowed: float) -> str | None:
    """How `found` differs from what it should be, if it does."""
    if (found.shape, found.dtype) != (expected.shape, dtype.numpy):
        return f"the result is {found.dtype}{list(found.shape)}, not {dtype}{list(expected.shape)}"
    wrong = wrong_elements(found, expected, dtype, allowed)
    if not wrong.any():
        return None
    first, last = (tuple(map(int, index)) for index in np.argwhere(wrong)[[0, -1]])
    return (
        f"{wrong.sum()} of {wrong.size} elements are wrong, from {list(first)} to {list(last)}; "
        f"the first is {found[first]} and should be {expected[first]}"
    )
