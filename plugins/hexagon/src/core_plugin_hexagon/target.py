"""The options of the hexagon target, and the machine that they describe."""

from __future__ import annotations

from typing import Literal, get_args

import pydantic

import core_compiler as cc

VECTOR_BYTES = 128

_Cpu = Literal["hexagonv66", "hexagonv67", "hexagonv68", "hexagonv69", "hexagonv71", "hexagonv73"]
_FLOAT_UNITS = ("hvx-qfloat", "hvx-ieee-fp")


class HexagonOptions(cc.Options):
    """HVX is on, for integers, in the version of the CPU."""

    mtriple: Literal["hexagon"] = "hexagon"
    mcpu: _Cpu = "hexagonv66"
    mattr: cc.Words = ()
    """-hvx switches HVX off, +hvxv66 names its version, and +hvx-qfloat gives it float32."""

    @pydantic.model_validator(mode="after")
    def _is_possible(self) -> HexagonOptions:
        known = ["+hvx", "-hvx", "+hvx-length128b", "+hvx-qfloat", "-hvx-qfloat", "-hvx-ieee-fp"]
        known += [f"+hvxv{cpu[-2:]}" for cpu in get_args(_Cpu) if cpu <= self.mcpu]
        if strange := [word for word in self.mattr if word not in known]:
            raise ValueError(f"{self.mcpu} takes no -mattr={strange[0]}; use {', '.join(known)}")
        if "-hvx" in self.mattr and any(word.startswith("+") for word in self.mattr):
            raise ValueError("-mattr switches HVX both off and on")
        if "+hvx-qfloat" in self.mattr and self._hvx_version < 68:
            raise ValueError("HVX has floating point from v68 on; add -mcpu=hexagonv68 or later")
        return self

    @property
    def _hvx_version(self) -> int:
        named = (int(word[-2:]) for word in self.mattr if word.startswith("+hvxv"))
        return max(named, default=int(self.mcpu[-2:]))

    @property
    def features(self) -> tuple[str, ...]:
        """By LLVM's names."""
        if "-hvx" in self.mattr:
            return ()
        floats = ["hvx-qfloat"] if "+hvx-qfloat" in self.mattr else []
        return ("hvx", f"hvxv{self._hvx_version}", "hvx-length128b", *floats)

    @property
    def attributes(self) -> tuple[str, ...]:
        """From v68 on, LLVM uses HVX for floats unless it is told not to."""
        absent = (name for name in _FLOAT_UNITS if name not in self.features)
        return (*(f"+{name}" for name in self.features), *(f"-{name}" for name in absent))


def describe(options: HexagonOptions) -> cc.Machine:
    """The scalar core, which can run anything. `schedules` widens it for what HVX can run."""
    unit = f"with HVX v{options.features[1][-2:]}" if options.features else "without HVX"
    if "hvx-qfloat" in options.features:
        unit += " and its floating point (not IEEE; only ever compiled and interpreted)"
    return cc.Machine(
        name=f"{options.mcpu} {unit}",
        features=frozenset(options.features),
        vector_bytes=4,
        registers=20,
        l1_bytes=16 << 10,
        l2_bytes=512 << 10,
        local_bytes=16 << 20,
        max_buffer_bytes=(1 << 31) - 1,
        max_total_bytes=(1 << 31) - 1,
    )
