"""The options of the hexagon target, and the machine that they describe."""

from __future__ import annotations

import re
from typing import Literal, get_args

import pydantic

import core_compiler as cc

VECTOR_BYTES = 128

_Cpu = Literal[
    "hexagonv5", "hexagonv55", "hexagonv60", "hexagonv62", "hexagonv65", "hexagonv66", "hexagonv67",
    "hexagonv67t", "hexagonv68", "hexagonv69", "hexagonv71", "hexagonv71t", "hexagonv73", "hexagonv75",
    "hexagonv79", "hexagonv81",
]  # fmt: skip
_HVX_VERSIONS = [int(cpu[-2:]) for cpu in get_args(_Cpu) if re.fullmatch(r"hexagonv[6-9]\d", cpu)]
"""The oldest cores have no HVX, and nor do the tiny ones."""
_FLOAT_UNITS = ("hvx-qfloat", "hvx-ieee-fp")


class HexagonOptions(cc.Options):
    """HVX is on, for integers, in the version of the CPU."""

    mtriple: Literal["hexagon"] = "hexagon"
    mcpu: _Cpu = "hexagonv66"
    mattr: cc.Words = ()
    """-hvx switches HVX off, +hvxv66 names its version, and +hvx-qfloat gives it float32."""

    @pydantic.model_validator(mode="after")
    def _is_possible(self) -> HexagonOptions:
        known = ["-hvx", "-hvx-qfloat", "-hvx-ieee-fp"]
        if self._has_hvx:
            known += ["+hvx", "+hvx-length128b", "+hvx-qfloat"]
            known += [f"+hvxv{n}" for n in _HVX_VERSIONS if n <= self.version]
        if strange := [word for word in self.mattr if word not in known]:
            raise ValueError(f"{self.mcpu} takes no -mattr={strange[0]}; use {', '.join(known)}")
        if "-hvx" in self.mattr and any(word.startswith("+") for word in self.mattr):
            raise ValueError("-mattr switches HVX both off and on")
        if "+hvx-qfloat" in self.mattr and self._hvx_version < 68:
            raise ValueError("HVX has floating point from v68 on; add -mcpu=hexagonv68 or later")
        return self

    @property
    def version(self) -> int:
        return int(self.mcpu.removeprefix("hexagonv").removesuffix("t"))

    @property
    def _has_hvx(self) -> bool:
        return self.version in _HVX_VERSIONS and not self.mcpu.endswith("t")

    @property
    def _hvx_version(self) -> int:
        named = (int(word[-2:]) for word in self.mattr if word.startswith("+hvxv"))
        return max(named, default=self.version)

    @property
    def features(self) -> tuple[str, ...]:
        """By LLVM's names."""
        if "-hvx" in self.mattr or not self._has_hvx:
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
