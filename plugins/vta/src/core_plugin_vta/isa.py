"""VTA's instructions, as hw_spec.h lays them out for the default configuration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import IntEnum


class Opcode(IntEnum):
    LOAD = 0
    STORE = 1
    GEMM = 2
    FINISH = 3
    ALU = 4


class Memory(IntEnum):
    UOPS = 0
    WEIGHTS = 1
    INPUTS = 2
    ACCUMULATORS = 3
    OUTPUTS = 4


class Unit(IntEnum):
    """They run at once. Each passes tokens to and from its neighbours."""

    LOAD = 0
    COMPUTE = 1
    STORE = 2


SHIFT_RIGHT = 3
"""An ALU opcode."""

ENTRY_BYTES = (4, 256, 16, 64, 16)
DEPTHS = (8192, 1024, 2048, 2048, 2048)
"""For each `Memory`: the size of an entry, in which all addresses are counted, and how many it has."""

UOP_SHIFTS = (0, 11, 22)
"""Where a micro-op holds its entries of the accumulators, the inputs and the weights."""

_HEAD = dict(opcode=3, pop_prev=1, pop_next=1, push_prev=1, push_next=1)
_MOVE = _HEAD | dict(memory=3, sram=16, dram=32, _=6, rows=16, length=16, stride=16, pads=16)
_LOOP = _HEAD | dict(reset=1, begin=13, end=14, outer=14, inner=14, _=1)
_LOOP |= dict(dst_outer=11, dst_inner=11, src_outer=11, src_inner=11)
_GEMM = _LOOP | dict(wgt_outer=10, wgt_inner=10)
_ALU = _LOOP | dict(operation=3, immediate=1, operand=16)
_WIDTHS = (_MOVE, _MOVE, _GEMM, _HEAD, _ALU)


def _fields(opcode: int) -> Iterator[tuple[str, int, int]]:
    shift = 0
    for name, width in _WIDTHS[opcode].items():
        yield name, shift, (1 << width) - 1
        shift += width


def encode(fields: Mapping[str, int]) -> bytes:
    word = 0
    for name, shift, most in _fields(fields["opcode"]):
        if not 0 <= fields.get(name, 0) <= most:
            raise ValueError(f"{name}={fields[name]} does not fit an instruction")
        word |= int(fields.get(name, 0)) << shift
    return word.to_bytes(16, "little")


def decode(code: bytes) -> list[dict[str, int]]:
    words = (int.from_bytes(code[at : at + 16], "little") for at in range(0, len(code), 16))
    return [{name: word >> shift & most for name, shift, most in _fields(word & 7)} for word in words]


def unit_of(fields: Mapping[str, int]) -> Unit:
    if fields["opcode"] == Opcode.LOAD and fields["memory"] in (Memory.INPUTS, Memory.WEIGHTS):
        return Unit.LOAD
    return Unit.STORE if fields["opcode"] == Opcode.STORE else Unit.COMPUTE
