"""Memory for a program's weights."""

from collections.abc import Sequence

from ..dtypes import Array, aligned, aligned_empty
from ..errors import ModelError


def constant_offsets(sizes: Sequence[int]) -> list[int]:
    """Where each constant starts when they lie in one block, and last the size of that block."""
    offsets = [0]
    for nbytes in sizes:
        offsets.append(offsets[-1] + aligned(nbytes))
    return offsets


def allocate_constants(sizes: Sequence[int]) -> tuple[Array, ...]:
    """Memory for constants, in one block and in the order of use, which suits prefetching."""
    *offsets, total = constant_offsets(sizes)
    try:
        block = aligned_empty(total)
    except MemoryError:
        raise ModelError(
            f"the model's constants take {total:,} bytes, for which this machine lacks the memory"
        ) from None
    return tuple(block[start : start + nbytes] for start, nbytes in zip(offsets, sizes, strict=True))


def copied(constants: Sequence[Array]) -> tuple[Array, ...]:
    """The constants, in a block of their own."""
    copies = allocate_constants([constant.size for constant in constants])
    for copy, constant in zip(copies, constants, strict=True):
        copy[...] = constant
    return copies
