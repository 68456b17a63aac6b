"""What the llvm target must be told about each architecture, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class VectorUnit(NamedTuple):
    """A feature, by LLVM's name, and the vector registers that it brings."""

    feature: str
    bytes: int
    registers: int


@dataclass(frozen=True)
class Architecture:
    """A little-endian one that LLVM has. A plugin adds its own to `ARCHITECTURES` when imported."""

    units: tuple[VectorUnit, ...] = ()
    """The first that the CPU has counts."""
    scalar_registers: int = 16
    """For a CPU with none of them."""
    defaults: tuple[str, ...] = ()
    """Attributes that hold unless a CPU is named."""
    needs: tuple[str, ...] = ()
    """Features without which its code cannot be called."""
    abi: str = ""
    asked: str = ""
    """A pattern for the features to ask LLVM about, beside those above. It aborts at some."""
    baseline: str = ""
    """A CPU whose code, with `defaults`, runs on every other."""
    halves: str = ""
    """The feature that converts between float16 and float32."""
    rounds: bool = True
    """Whether LLVM has an instruction for `rint`. A call for each element would be slow."""
    traits: tuple[str, ...] = ()
    """More features for its machine, which schedules read."""
    pause: str = ""
    """An LLVM instruction for a thread that spins."""
    emulated_cpu: str = "max"
    """qemu's `-cpu`, in which {bits} stands for the length of a vector."""


ARCHITECTURES = {
    "x86_64": Architecture(
        (VectorUnit("avx512f", 64, 32), VectorUnit("avx", 32, 16), VectorUnit("sse2", 16, 16)),
        needs=("sse2",),
        asked=".*",
        baseline="x86-64",
        halves="f16c",
        pause="call void @llvm.x86.sse2.pause()",
    ),
    "aarch64": Architecture(
        (VectorUnit("neon", 16, 32),),
        asked=".*",
        baseline="generic",
        halves="fp-armv8",
        pause="call void @llvm.aarch64.hint(i32 1)",
    ),
    "arm": Architecture((VectorUnit("neon", 16, 16),), asked="vfp[34]|hwdiv-arm", rounds=False),
    "thumb": Architecture(
        (VectorUnit("neon", 16, 16), VectorUnit("mve", 16, 8)),
        scalar_registers=10,
        asked="mclass|mve.fp|vfp[34]|hwdiv-arm",
        rounds=False,
    ),
    "riscv64": Architecture(
        (*(VectorUnit(f"zvl{8 * n}b", n, 32) for n in (64, 32)), VectorUnit("v", 16, 32)),
        scalar_registers=24,
        defaults=("+m", "+a", "+f", "+d", "+c"),
        needs=("a", "d"),
        abi="lp64d",
        asked=r"zb[abs]|zvl(1024|2048|4096)b",
        baseline="generic-rv64",
        emulated_cpu="max,vlen={bits}",
    ),
    # An engine on x86-64 has 16 registers. It keeps one, and a product needs one before it is added.
    # It may load all of a tile's operands before it uses any.
    "wasm32": Architecture(
        (VectorUnit("simd128", 16, 14),),
        defaults=("+simd128",),
        asked="relaxed-simd",
        traits=("loads_ahead",),
    ),
}
"""By LLVM's name for each."""
