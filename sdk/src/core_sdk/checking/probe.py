"""Runs a model on its device so that every buffer can be inspected afterwards.

Only the plan changes, so this works through any code generator and device. Each buffer gets a place
of its own in the arena, between guard bands. A first step fills the arena from the host, with the
inputs and elsewhere poison, and a last one copies all of it back. On a machine with separate buffers,
each place is filled and copied by itself.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

import core_compiler as cc
from core_compiler import Array, ir

_GUARD = 1024
"""Bytes before and after each buffer."""
_WORDS = 32
"""The words that one task copies."""


@dataclass(frozen=True)
class _Slot:
    start: int
    nbytes: int
    writer: cc.Group | None

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.nbytes)


class Probe(cc.Codegen):
    """`lowering`, built for inspection. After `run`, ask about any value that a group writes."""

    def __init__(self, lowering: cc.Lowering) -> None:
        if lowering.bodies:
            raise cc.ModelError("a program that has loops cannot be inspected kernel by kernel")
        self.lowering = lowering
        self.codegen = lowering.target.registry.codegen(lowering.target)
        self.program = replace(lowering.build(self), plan=self.plan)

    def source(self, kernel: ir.Kernel, target: cc.Target) -> str:
        return self.codegen.source(kernel, target)

    def build(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        self.slots: dict[Hashable, _Slot] = {}
        self.ordinary_plan, self.machine, self.size = plan, target.machine, 0
        self.pieces: list[cc.Ref] = []
        steps = []
        for step, (group, names) in zip(plan.steps, self._launches(), strict=True):
            args = (self._place(*use, group) for use in zip(names, step.args, strict=True))
            steps.append(replace(step, args=tuple(args)))
        if not (self.pieces and self.machine.separate_buffers):
            self.size += _GUARD
            self.pieces = [cc.Ref("arena", 0, self.size)]
        copiers = {nbytes: _copier(nbytes, self.machine) for nbytes in {x.nbytes for x in self.pieces}}
        fills, dumps = [], []
        for number, piece in enumerate(self.pieces):
            copy = copiers[piece.nbytes]
            host_in, host_out = (cc.Ref(space, number, piece.nbytes) for space in ("input", "output"))
            fills.append(cc.Step(copy.name, (host_in, piece), copy.tasks, copy.threads))
            dumps.append(cc.Step(copy.name, (piece, host_out), copy.tasks, copy.threads))
        images = tuple(cc.TensorSpec(f"at {x.at}", (x.nbytes // 4,), cc.DType.UINT32) for x in self.pieces)
        self.plan = cc.Plan(images, images, plan.constants, self.size, (*fills, *steps, *dumps))
        self.kernels = [*copiers.values(), *kernels]
        return self.codegen.build(self.kernels, self.plan, target)

    def _launches(self) -> Iterator[tuple[cc.Group, list[Hashable]]]:
        """For each step, its group and what its arguments hold: a value, or workspace."""
        for group, selection in self.lowering.scheduled:
            content = selection.contents(group)
            yield from ((group, list(map(content, kernel.params))) for kernel in selection.kernels)

    def _place(self, name: Hashable, ref: cc.Ref, group: cc.Group) -> cc.Ref:
        if ref.space == "constant":
            return ref
        if name not in self.slots:
            guard = max(_GUARD, self.machine.alignment)
            room = cc.aligned(ref.nbytes, max(cc.ALIGNMENT, self.machine.alignment)) + 2 * guard
            if self.machine.separate_buffers:  # Few sizes need few kernels to copy them.
                room = max(min(1 << (room - 1).bit_length(), self.machine.max_buffer_bytes), room)
            self.slots[name] = _Slot(self.size + guard, ref.nbytes, None if ref.space == "input" else group)
            self.pieces.append(cc.Ref("arena", self.size, room))
            self.size += room
        return cc.Ref("arena", self.slots[name].start, ref.nbytes)

    def run(self, device: cc.Device, inputs: Mapping[str, Array]) -> None:
        # These halves make a NaN of any float type, and vary so that a copy of them shows too.
        halves = np.random.default_rng(0).integers(0, 1 << 16, 65537, np.uint16) | 0x7FF8
        self.before = np.resize(halves, self.size // 2).view(np.uint8)
        self.given = {value: inputs[name] for name, value in self.lowering.graph.inputs.items()}
        for value, array in self.given.items():
            if value in self.slots:
                self.before[self.slots[value].span] = np.ravel(array).view(np.uint8)
        images = [self.before[at : at + nbytes].view(np.uint32).copy() for _, at, nbytes in self.pieces]
        self.after = np.concatenate(device.load(self.program).run(images)).view(np.uint8)

    def results(self, device: cc.Device, arrays: Sequence[Array]) -> list[Array]:
        """`run`, as `Lowering.run_by` wants it."""
        graph = self.lowering.graph
        self.run(device, dict(zip(graph.inputs, arrays, strict=True)))
        return list(map(self.array, graph.results))

    def array(self, value: cc.Value) -> Array:
        """The value, as the device has it: at its bounds, if it has free sizes."""
        if value in self.given:
            return self.given[value]
        if value in self.slots:
            return _typed(self.after[self.slots[value].span], value)
        return value.array() if value.size else np.empty(value.shape, value.dtype.numpy)

    def untouched(self, value: cc.Value) -> Array:
        """Which elements of a group's result still hold poison."""
        span = self.slots[value].span
        same = self.after[span] == self.before[span]
        return np.asarray(same.reshape(*cc.bounds(value.shape), value.dtype.size).all(axis=-1))

    def overruns(self) -> Iterator[tuple[cc.Group | cc.Value, str]]:
        """Each group beside whose buffers a guard has changed, and each input that was written."""
        word = 4 if self.machine.missing_dtypes & {"uint8", "uint16"} else 1
        for name, slot in self.slots.items():
            guards = np.r_[-_GUARD:0, cc.aligned(slot.nbytes, word) : slot.nbytes + _GUARD]
            stray = guards[self.after[slot.start + guards] != self.before[slot.start + guards]]
            if slot.writer is None:
                changed = stray.size or not np.array_equal(self.after[slot.span], self.before[slot.span])
                if changed and isinstance(name, cc.Value):
                    yield name, "an input, or the memory beside it, was overwritten"
            elif stray.size:
                what = "result" if isinstance(name, cc.Value) else "workspace"
                reach = f"bytes {stray[0]} to {stray[-1]}"
                yield (slot.writer, f"overrun: it wrote {reach} of its {what}, which has {slot.nbytes}")


def _typed(data: Array, value: cc.Value) -> Array:
    return data.view(value.dtype.numpy).reshape(cc.bounds(value.shape))


def _copier(nbytes: int, machine: cc.Machine) -> ir.Kernel:
    shape = (nbytes // 4 // _WORDS, _WORDS)
    source = ir.Buffer("source", shape, "uint32", "input")
    out = ir.Buffer("out", shape, "uint32", "global")
    k = ir.Builder()
    for (row,) in k.parallel(shape[0]):
        for word in k.range(_WORDS):
            k.store(out, (row, word), source[row, word])
    (kernel,) = k.finish()
    kernel.name = f"k_probe_copy_{nbytes}"
    return ir.bind(kernel, machine)
