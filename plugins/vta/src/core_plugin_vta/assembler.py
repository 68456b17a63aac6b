"""Turns commands into VTA's instructions and micro-ops, with the tokens that keep its units in order."""

from __future__ import annotations

import io
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from core_compiler import Array
from core_sdk import npu

from .isa import DEPTHS, ENTRY_BYTES, SHIFT_RIGHT, UOP_SHIFTS, Memory, Opcode, Unit, decode, encode, unit_of

_UOP_TABLE = -1
"""Stands for the kernel's micro-ops, among the numbers of its arguments."""

_APART = 3
"""The pipeline cannot add to one accumulator twice within so many micro-ops."""


def assemble(commands: list[npu.Command]) -> bytes:
    """The instructions, their micro-ops, and the argument from which each counts its DRAM address."""
    stream = _Stream()
    for name, operands, settings in commands:
        getattr(stream, name)(*operands, **settings)
    stream.finish()
    file = io.BytesIO()
    code = np.frombuffer(b"".join(map(encode, stream.instructions)), np.uint8)
    arguments = np.array([x.get("argument", 0) for x in stream.instructions], "<i4")
    for table in (code, np.frombuffer(stream.uops, "<u4"), arguments):
        np.save(file, table)
    return file.getvalue()


class VtaDriver(npu.Driver):
    @abstractmethod
    def run(self, address: int, count: int) -> None:
        """Runs the instructions that lie there."""

    def link(self, code: bytes, arguments: Sequence[int], upload: Callable[[bytes], int]) -> tuple[int, int]:
        file = io.BytesIO(code)
        words, uops, numbers = (np.load(file) for _ in range(3))
        instructions, bases = decode(words.tobytes()), [*arguments, upload(uops.tobytes())]
        for x, number in zip(instructions, numbers, strict=True):
            if "dram" in x:
                x["dram"] += bases[number] // ENTRY_BYTES[x["memory"]]
        return upload(b"".join(map(encode, instructions))), len(instructions)

    def launch(self, kernel: tuple[int, int]) -> None:
        self.run(*kernel)


def _memory(x: npu.Operand) -> Memory:
    return Memory[str(x.memory).upper()]


def _entries(x: npu.Operand) -> range:
    """Those of its scratchpad, from the first that an operand touches to the last."""
    last = x.at + sum((n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)) * x.dtype.size
    return range(x.at // ENTRY_BYTES[_memory(x)], last // ENTRY_BYTES[_memory(x)] + 1)


def _dense(x: npu.Operand) -> range:
    if len(_entries(x)) * ENTRY_BYTES[_memory(x)] != math.prod(x.shape) * x.dtype.size:
        raise ValueError(f"`{x}` is not a run of whole entries")
    return _entries(x)


class _Stream:
    """A method for each command."""

    def __init__(self) -> None:
        self.instructions: list[dict[str, int]] = []
        self.uops = bytearray()
        self._in_dram: dict[bytes, int] = {}
        self._in_sram: dict[bytes, int] = {}
        self._free_uop = 0
        self._touched = np.full((len(Unit), len(Memory), max(DEPTHS)), -1)
        """Each unit's latest instruction to touch each entry."""
        self._awaited = np.full((len(Unit), len(Unit)), -1)
        """The latest instruction of the second unit for which the first has waited."""

    def copy(self, to: npu.Operand, source: npu.Operand) -> None:
        self._move(Opcode.LOAD, _memory(to), to, source)

    def store(self, to: npu.Operand, sums: npu.Operand) -> None:
        self._move(Opcode.STORE, Memory.OUTPUTS, sums, to)

    def fill(self, to: npu.Operand, value: int) -> None:
        if value or _memory(to) is not Memory.ACCUMULATORS:
            raise ValueError("only the accumulators can be filled, and only with zeros")
        self._each(to, opcode=Opcode.GEMM, reset=1)

    def shift(self, sums: npu.Operand, bits: int) -> None:
        self._each(sums, opcode=Opcode.ALU, operation=SHIFT_RIGHT, immediate=1, operand=bits)

    def multiply(self, *operands: npu.Operand) -> None:
        """The instruction's two loops take the longest axes that they can, and micro-ops the rest."""
        sizes = np.array([x.shape[:-2] for x in operands])
        steps = np.array(
            [np.multiply(x.strides[:-2], x.dtype.size) // ENTRY_BYTES[_memory(x)] for x in operands]
        )
        steps, counts = steps * (sizes > 1), sizes.max(axis=0)
        axes = sorted(range(len(counts)), key=lambda axis: sizes[0, axis] > 1)  # the summed ones first
        pairs = [pair for pair in combinations(axes, 2) if np.delete(sizes[0], pair).prod() >= _APART]
        loops = max(pairs, key=lambda pair: counts[list(pair)].prod(), default=())
        fields = {"outer": 1, "inner": 1}
        for axis, loop in zip(loops, ("outer", "inner"), strict=False):
            names = (loop, f"dst_{loop}", f"src_{loop}", f"wgt_{loop}")
            fields |= zip(names, (counts[axis], *steps[:, axis]), strict=True)
        rest = [axis for axis in axes if axis not in loops]
        entries = steps[:, rest] @ np.indices(counts[rest]).reshape(len(rest), -1)
        uops = np.left_shift(entries.T + [_entries(x).start for x in operands], UOP_SHIFTS).sum(axis=1)
        apart = sizes[0, rest].prod()
        most = DEPTHS[Memory.UOPS] // apart * apart if loops else apart
        for start in range(0, len(uops), most):
            self._emit(operands, opcode=Opcode.GEMM, **self._resident(uops[start : start + most]), **fields)

    def finish(self) -> None:
        self._emit((), opcode=Opcode.FINISH)
        self._wait(Unit.COMPUTE, Unit.STORE, self._touched[Unit.STORE].max())

    def _move(self, opcode: Opcode, memory: Memory, near: npu.Operand, far: npu.Operand) -> None:
        entries, size, rows = _dense(near), ENTRY_BYTES[memory], math.prod(far.shape[:-1])
        length = len(entries) // rows
        stride = far.strides[0] * far.dtype.size // size if rows > 1 else length
        box = dict(sram=entries.start, dram=far.at // size, rows=rows, length=length, stride=stride)
        self._emit([near], opcode=opcode, memory=memory, argument=int(far.memory), **box)

    def _each(self, sums: npu.Operand, **fields: int) -> None:
        entries = _dense(sums)
        uop = self._resident(np.array([entries.start]))
        self._emit([sums], outer=1, inner=len(entries), dst_inner=1, **uop, **fields)

    def _resident(self, uops: Array) -> dict[str, int]:
        """Loads the micro-ops unless they are there. When their buffer is full it starts again."""
        key, count = uops.astype("<u4").tobytes(), len(uops)
        if key not in self._in_dram:
            self._in_dram[key] = len(self.uops) // 4
            self.uops += key
        if key not in self._in_sram:
            if self._free_uop + count > DEPTHS[Memory.UOPS]:
                self._in_sram, self._free_uop = {}, 0
            box = dict(sram=self._free_uop, dram=self._in_dram[key], rows=1, length=count, stride=count)
            self._emit((), opcode=Opcode.LOAD, memory=Memory.UOPS, argument=_UOP_TABLE, **box)
            self._in_sram[key], self._free_uop = self._free_uop, self._free_uop + count
        return {"begin": self._in_sram[key], "end": self._in_sram[key] + count}

    def _emit(self, operands: Sequence[npu.Operand], **fields: int) -> None:
        """Of two units that touch one entry, one writes it. So the later always waits for the earlier."""
        unit, latest = unit_of(fields), np.full(len(Unit), -1)
        for x in operands:
            touched = self._touched[:, _memory(x), _entries(x).start : _entries(x).stop]
            latest = np.maximum(latest, touched.max(axis=1))
            touched[unit] = len(self.instructions)
        self.instructions.append(fields)
        for other in Unit:
            if abs(other - unit) == 1:
                self._wait(unit, other, latest[other])

    def _wait(self, unit: Unit, other: Unit, number: int) -> None:
        """Makes the newest instruction wait for another unit's."""
        if number > self._awaited[unit, other]:
            self._awaited[unit, other] = number
            self.instructions[number]["push_next" if other < unit else "push_prev"] = 1
            self.instructions[-1]["pop_prev" if other < unit else "pop_next"] = 1
