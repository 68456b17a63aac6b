"""Fits ops and kernels to what a machine can launch, so that no schedule has to."""

import math
from collections.abc import Sequence
from dataclasses import replace

from .. import ir
from ..dtypes import ceil_div
from ..errors import ScheduleError
from ..graph import ops
from ..graph.graph import Graph
from ..graph.values import Value
from ..ir.words import in_words
from ..machine import Machine
from ..sizes import bounds
from .live import fit_to_sizes
from .workload import Workload


def most_inputs(machine: Machine) -> int:
    """The buffers that a group may read. Two arguments are left for its result and the live sizes."""
    return max(machine.max_arguments - 2, 2)


def nest_concats(graph: Graph, machine: Machine) -> Graph:
    """Makes a tree of each concatenation that has more parts than a kernel can read."""
    most = most_inputs(machine)

    def nest(value: Value, _: object) -> Value | None:
        if value.op is not ops.concat or len(set(value.inputs)) <= most:
            return None
        runs = (value.inputs[start : start + most] for start in range(0, len(value.inputs), most))
        return value.with_inputs(*(value.with_inputs(*run) if run[1:] else run[0] for run in runs))

    return graph.rewrite(nest) if any(len(x.inputs) > most for x in graph.values()) else graph


def cut_weights(graph: Graph, machine: Machine) -> Graph:
    """Cuts by columns each product's weights, and each table of rows, that no buffer can hold."""

    def too_large(x: Value) -> bool:
        return x.is_constant and x.nbytes > machine.max_buffer_bytes

    def cut(value: Value, _: object) -> Value | None:
        place = {ops.matmul: 1, ops.gather: 0}.get(value.op)
        if place is None or not too_large(weight := value.inputs[place]) or weight.shape[-1] < 2:
            return None
        if value.attrs.get("axis") == weight.rank - 1:
            return None
        total, origin, steps = weight.shape[-1], (0,) * (weight.rank - 1), (1,) * weight.rank
        width = max(total // ceil_div(2 * weight.nbytes, machine.max_buffer_bytes), 1)  # leaves room to pad
        width -= width % 16 * (width > 16)
        parts = []
        for start in range(0, total, width):
            shape = (*weight.shape[:-1], min(width, total - start))
            operands = list(value.inputs)
            operands[place] = ops.strided_slice(weight, starts=(*origin, start), steps=steps, shape=shape)
            parts.append(value.with_inputs(*operands))
        return ops.concat(*parts, axis=value.rank - 1)

    return graph.rewrite(cut) if any(map(too_large, graph.values())) else graph


def fit(kernels: Sequence[ir.Kernel], workload: Workload) -> list[ir.Kernel]:
    """Verified kernels, as the machine can launch them. Raises `ScheduleError` if it cannot."""
    machine = workload.target.machine
    narrowed = _narrowed(kernels, workload) if machine.missing_dtypes else kernels
    for kernel in narrowed:
        if kernel not in kernels:
            ir.verify(kernel, machine)
        if (count := len(kernel.params)) > machine.max_arguments:
            raise ScheduleError(
                f"the kernel needs {count} buffers, and the machine allows {machine.max_arguments}"
            )
    bound = [_in_turns(ir.bind(kernel, machine), machine) for kernel in narrowed]
    # No schedule can shrink the workload's own tensors, so those are left for the plan to report.
    if all(x.nbytes <= machine.max_buffer_bytes for x in (workload.output, *workload.buffers)):
        for kernel in bound:
            _check_sizes(kernel, machine)
    return bound


def _narrowed(kernels: Sequence[ir.Kernel], workload: Workload) -> list[ir.Kernel]:
    shape = workload.group.root.shape
    live = math.prod([*shape[:1], *bounds(shape[1:])])
    narrowed = in_words(kernels, workload.output, workload.target.machine.missing_dtypes, live)
    return [*narrowed[: len(kernels)], *(fit_to_sizes(x, workload) for x in narrowed[len(kernels) :])]


def _check_sizes(kernel: ir.Kernel, machine: Machine) -> None:
    if (used := max((x.nbytes for x in kernel.params), default=0)) > machine.max_buffer_bytes:
        raise ScheduleError(
            f"the kernel needs {used:,} bytes in one buffer, and the machine has room for "
            f"{machine.max_buffer_bytes:,}"
        )
    if "int64" in machine.missing_dtypes and not kernel.fits_int32:
        raise ScheduleError("the kernel's indices need more than 32 bits, and the machine has no int64")


def _in_turns(kernel: ir.Kernel, machine: Machine) -> ir.Kernel:
    """A grid of too many blocks, as one whose blocks each do the work of several."""
    if kernel.thread is None or kernel.tasks <= machine.max_blocks:
        return kernel
    turns = ceil_div(kernel.tasks, machine.max_blocks)
    blocks = ceil_div(kernel.tasks, turns)
    block, turn = ir.Var.counter("block", blocks), ir.Var.counter("turn", turns)
    position = turn * blocks + block
    reused = [ir.Barrier()] * bool(kernel.allocated_bytes("shared"))
    work = ir.If(position < kernel.tasks, [ir.Let(kernel.task, position), *kernel.body, *reused])
    loop = ir.For(turn, ir.as_expr(0), ir.as_expr(turns), body=[work])
    return replace(kernel, task=block, tasks=blocks, body=[loop])
