"""A VTA in NumPy, for the instructions that the assembler writes.

Its three units run in any order that their tokens allow, so that a missing token gives a wrong result.
"""

from __future__ import annotations

import bisect
import random
from collections import Counter, deque

import numpy as np

import core_compiler as cc
from core_compiler import Array

from .assembler import VtaDriver
from .isa import DEPTHS, ENTRY_BYTES, SHIFT_RIGHT, UOP_SHIFTS, Memory, Opcode, Unit, decode, unit_of

_PAGE = 4096


class Simulator(VtaDriver):
    description, emulated = "a simulated VTA", True

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._dram: dict[int, Array] = {}
        self._sram = [np.full(shape, 0x55, np.uint8) for shape in zip(DEPTHS, ENTRY_BYTES, strict=True)]
        self._order = random.Random(0)

    def allocate(self, nbytes: int) -> int:
        address = _PAGE
        for start in self._starts:
            if address + nbytes <= start:
                break
            address = cc.aligned(start + self._dram[start].size, _PAGE)
        bisect.insort(self._starts, address)
        self._dram[address] = np.full(nbytes, 0x55, np.uint8)
        return address

    def free(self, address: int) -> None:
        self._starts.remove(address)
        del self._dram[address]

    def write(self, address: int, data: bytes) -> None:
        self._rows(address, 1, len(data), 0)[0] = np.frombuffer(data, np.uint8)

    def read(self, address: int, nbytes: int) -> bytes:
        return self._rows(address, 1, nbytes, 0).tobytes()

    def _rows(self, address: int, rows: int, length: int, stride: int) -> Array:
        """NumPy refuses rows that leave their allocation."""
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        return np.ndarray((rows, length), np.uint8, self._dram[start].data, address - start, (stride, 1))

    def run(self, address: int, count: int) -> None:
        queues: list[deque[dict[str, int]]] = [deque() for _ in Unit]
        for x in decode(self.read(address, count * 16)):
            queues[unit_of(x)].append(x)
        tokens: Counter[tuple[int, int]] = Counter()

        def neighbours(unit: int, verb: str) -> list[int]:
            return [
                unit + side for side, name in ((-1, "prev"), (1, "next")) if queues[unit][0][f"{verb}_{name}"]
            ]

        def ready(unit: int) -> bool:
            return bool(queues[unit]) and all(tokens[other, unit] for other in neighbours(unit, "pop"))

        while willing := list(filter(ready, Unit)):
            unit = self._order.choice(willing)
            while ready(unit):
                tokens.subtract((other, unit) for other in neighbours(unit, "pop"))
                tokens.update((unit, other) for other in neighbours(unit, "push"))
                if (x := queues[unit].popleft())["opcode"] != Opcode.FINISH:
                    self._execute(x)
                elif any(queues) or any(tokens.values()):
                    raise cc.DeviceError("VTA finished with instructions or tokens left over")
                else:
                    return
        raise cc.DeviceError("VTA waits for a token that never comes")

    def _execute(self, x: dict[str, int]) -> None:
        if x["opcode"] in (Opcode.LOAD, Opcode.STORE):
            self._move(x)
            return
        sums = self._sram[Memory.ACCUMULATORS].view(np.int32)
        uops = self._sram[Memory.UOPS].view(np.uint32)[x["begin"] : x["end"]].astype(np.int64)
        outer, inner = np.indices((x["outer"], x["inner"])).reshape(2, -1)
        dst, src, wgt = (
            (uops >> shift & 2047) + outer * x.get(f"{name}_outer", 0) + inner * x.get(f"{name}_inner", 0)
            for name, shift in zip(("dst", "src", "wgt"), UOP_SHIFTS, strict=True)
        )
        if x["opcode"] == Opcode.ALU:
            if (x["operation"], x["immediate"]) != (SHIFT_RIGHT, 1):
                raise cc.DeviceError("of the ALU's operations, the simulator has only a shift by a constant")
            sums[dst] >>= x["operand"]
        elif x["reset"]:
            sums[dst] = 0
        else:
            order = dst.T.ravel()
            if any((order[gap:] == order[:-gap]).any() for gap in (1, 2)):
                raise cc.DeviceError("VTA's pipeline cannot add to one accumulator twice in three cycles")
            inputs = self._sram[Memory.INPUTS].view(np.int8).astype(np.float32)
            weights = self._sram[Memory.WEIGHTS].view(np.int8).reshape(-1, 16, 16)
            for tile in np.unique(wgt):  # float32 holds one tile's sums exactly
                turns = wgt == tile
                products = (inputs[src[turns]] @ weights[tile].T.astype(np.float32)).astype(np.int32)
                np.add.at(
                    sums.reshape(-1), (dst[turns][:, None] * 16 + np.arange(16)).ravel(), products.ravel()
                )

    def _move(self, x: dict[str, int]) -> None:
        size, span = ENTRY_BYTES[x["memory"]], slice(x["sram"], x["sram"] + x["rows"] * x["length"])
        dram = self._rows(x["dram"] * size, x["rows"], x["length"] * size, x["stride"] * size)
        if x["opcode"] == Opcode.STORE:
            dram[...] = (
                self._sram[Memory.ACCUMULATORS][span].view(np.int32).astype(np.uint8).reshape(dram.shape)
            )
        else:
            self._sram[x["memory"]][span] = dram.reshape(-1, size)
