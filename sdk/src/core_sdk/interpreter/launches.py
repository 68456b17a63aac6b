"""Interprets kernels in order: a few of them, one workload's, or a whole model's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

import core_compiler as cc
from core_compiler import Array, ir
from core_compiler.graph.ops.counting import compact
from core_compiler.sizes import resolve

from .lockstep import Lockstep
from .memory import Fault, Launch, Memory

_POISONS = (0xFF, 0x7B)
"""Bytes for unwritten memory. The first makes NaN or -1, and the second a large number."""

_WORKERS = 1 << 15
_PRIVATE_BYTES = 1 << 24
"""Bounds on the workers that run in step, and on their local and shared memory."""


def run(lowering: cc.Lowering, inputs: Mapping[str, Array]) -> list[Array]:
    """The model's outputs, as its kernels compute them."""
    return lowering.run_by(partial(_results, lowering), inputs)


def _results(lowering: cc.Lowering, inputs: Sequence[Array]) -> list[Array]:
    """A region that a delegate compiles has no loop IR, so its definitions stand in."""
    graph = lowering.graph
    if not isinstance(lowering, cc.Placement):
        arrays = dict(zip(graph.inputs.values(), inputs, strict=True))
        run_groups(lowering.scheduled, arrays)
        return [_array(value, arrays) for value in graph.results]
    if any(cc.is_free(*value.shape) for value in graph.values()):
        raise cc.InputError("a target with a host is interpreted only at fixed shapes; give shapes=")
    tensors = dict(enumerate(inputs))
    for part in lowering.parts:
        given = [tensors[n] for n in part.reads]
        named = dict(zip(part.graph.inputs, given, strict=True))
        results = _results(part.lowering, given) if part.lowering else part.graph.evaluate(named)
        tensors.update(zip(part.writes, results, strict=True))
    return [tensors[len(inputs) + n] for n in range(len(graph.results))]


def run_groups(scheduled: Iterable[tuple[cc.Group, cc.Selection]], arrays: dict[cc.Value, Array]) -> None:
    """Adds each group's result to `arrays`, which must hold the model's inputs."""
    for group, selection in scheduled:
        arrays[group.root] = run_selection(selection, [_array(x, arrays) for x in group.inputs])


def _array(value: cc.Value, arrays: Mapping[cc.Value, Array]) -> Array:
    if value in arrays:
        return arrays[value]
    return value.array() if value.size else np.empty(value.shape, value.dtype.numpy)


def run_selection(selection: cc.Selection, inputs: Sequence[Array]) -> Array:
    """The result of one workload, given an array for each of its group's inputs."""
    workload = selection.workload
    contents = {buffer: inputs[n] for buffer, n in workload.buffers.items()}
    group, live = workload.group, {}
    if group.sizes:
        held = dict(zip(group.inputs, inputs, strict=True))
        sizes = {x.name: int(held[holder].flat[place]) for x, (holder, place) in group.sizes.items()}
        shape = (group.root.inputs[0].size,) if group.root.op is compact else group.root.shape
        live[workload.output] = cc.bounds(resolve(shape, sizes))
    return run_kernels(selection.kernels, contents, [workload.output], live)[0]


def run_kernels(
    kernels: Sequence[ir.Kernel],
    contents: Mapping[ir.Buffer, Array],
    results: Sequence[ir.Buffer],
    live: Mapping[ir.Buffer, cc.Shape] | None = None,
) -> list[Array]:
    """What `results` hold after the kernels have run. `contents` is left as it is.

    Packed weights and tables are worked out. Any other buffer without contents starts unwritten.
    Reading unwritten memory is a fault if it changes a result: padding may be loaded and dropped.
    Past its `live` shape, if it has one, a result may hold anything.
    """
    known = dict(contents)
    evaluator = cc.Evaluator(contents)
    for kernel in kernels:
        known |= {
            b: _seen_as(b, evaluator.read(b.base)) for b in kernel.params if b.readonly and b not in known
        }
    views = {b.base: b for kernel in kernels for b in kernel.params}
    results = [views.get(b, b) for b in results]
    first = _Run(kernels, known, results, _POISONS[0])
    if first.suspects or not all(memory.written.all() for memory in first.results):
        second = _Run(kernels, known, results, _POISONS[1])
        for one, other in zip(first.results, second.results, strict=True):
            dead = _dead(one.buffer, (live or {}).get(one.buffer.base))
            if not (written := one.written | other.written | dead).all():
                problem = f"{one.element(int(np.argmin(written)))} is never written"
                count = f"{np.count_nonzero(~written)} of {written.size} elements are not"
                raise Fault("unwritten", _last_write(kernels, one.buffer), f"{problem} ({count})")
            if not ((one.bits == other.bits) | dead).all():
                raise _blame(first.suspects or second.suspects, _last_write(kernels, one.buffer))
    return [_seen_as(memory.buffer.base, memory.data) for memory in first.results]


def _dead(buffer: ir.Buffer, shape: cc.Shape | None) -> Array:
    """Which elements of a buffer, or of the words that it is packed in, reach past a live shape."""
    if shape is None:
        return np.zeros(buffer.size, bool)
    dead = np.ones((*buffer.base.shape, buffer.base.dtype.size), bool)
    dead[tuple(map(slice, shape))] = False
    padded = np.pad(dead.ravel(), (0, buffer.nbytes - dead.size), constant_values=True)
    return np.asarray(padded.reshape(buffer.size, buffer.dtype.size).any(axis=1))


def _seen_as(buffer: ir.Buffer, data: Array) -> Array:
    """The same memory as the elements of `buffer`, where one is the other packed in words."""
    raw = data.reshape(-1).view(np.uint8)[: buffer.nbytes]
    padded = raw if raw.size == buffer.nbytes else np.pad(raw, (0, buffer.nbytes - raw.size))
    return padded.view(buffer.dtype.numpy).reshape(buffer.shape)


class _Run:
    def __init__(
        self,
        kernels: Sequence[ir.Kernel],
        contents: Mapping[ir.Buffer, Array],
        results: Sequence[ir.Buffer],
        poison: int,
    ) -> None:
        buffers = {*results, *(buffer for kernel in kernels for buffer in kernel.params)}
        self.memory = {b: Memory(b, poison, contents=contents.get(b)) for b in buffers}
        self.results = [self.memory[buffer] for buffer in results]
        self.suspects: dict[ir.Stmt, str] = {}
        with np.errstate(all="ignore"):
            for kernel in kernels:
                self._launch(kernel, poison)

    def _launch(self, kernel: ir.Kernel, poison: int) -> None:
        launch = Launch(kernel, list(ir.statements(kernel.body)))
        written = {buffer for stmt in launch.statements for buffer in _written_by(stmt)}
        for buffer in kernel.params:
            self.memory[buffer].watch(buffer in written and kernel.tasks * kernel.threads > 1)
        private = sum(x.nbytes * (1 if x.scope == "shared" else kernel.threads) for x in kernel.allocations)
        batch = max(min(_WORKERS // kernel.threads, _PRIVATE_BYTES // max(private, 1)), 1)
        groups = (x.intrinsic.collective for x in kernel.exprs if isinstance(x, ir.Call))
        batch += -batch % max(max(groups, default=1) // kernel.threads, 1)  # keeps clusters whole
        for start in range(0, kernel.tasks, batch):
            tasks = range(start, min(start + batch, kernel.tasks))
            lockstep = Lockstep(launch, tasks, self.memory, poison)
            lockstep.block(kernel.body, lockstep.everyone)
            self.suspects = lockstep.suspects | self.suspects


def _written_by(stmt: ir.Stmt) -> list[ir.Buffer]:
    if isinstance(stmt, ir.Store):
        return [stmt.buffer]
    if isinstance(stmt, ir.Issue):
        return [stmt.views[0].buffer]
    args = (arg for x in stmt.exprs if isinstance(x, ir.Call) for arg in x.args)
    return [arg.buffer for arg in args if isinstance(arg, ir.Address) and not arg.buffer.readonly]


def _last_write(kernels: Sequence[ir.Kernel], buffer: ir.Buffer) -> ir.Stmt:
    every = [stmt for kernel in kernels for stmt in ir.statements(kernel.body)]
    return next((stmt for stmt in reversed(every) if buffer in _written_by(stmt)), every[-1])


def _blame(suspects: Mapping[ir.Stmt, str], store: ir.Stmt) -> Fault:
    if not suspects:
        return Fault("unwritten", store, "the result depends on memory that nothing has written")
    stmt, read = next(iter(suspects.items()))
    others = sorted({other.source for other in suspects} - {stmt.source})
    also = f" (as do {', '.join(others)})" if others else ""
    return Fault("unwritten", stmt, f"{read}, which nothing has written{also}, and the result depends on it")
