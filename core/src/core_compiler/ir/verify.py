"""Fits a kernel to a machine's execution model, and refuses what is provably wrong.

These checks are static and cheap enough for every compile. What depends on values, such as races
and guarded accesses, is the interpreter's and the conformance suite's to find.
"""

from collections.abc import Sequence
from typing import NoReturn

from ..dtypes import aligned, ceil_div
from ..errors import ScheduleError, suggest
from ..machine import Machine
from .affine import lane_stride, multiple_of, terms_of
from .instructions import COPY, FILL, MULTIPLY, Issue, View
from .kernel import Kernel
from .nodes import Address, Call, Const, Expr, Lane, Load, Register, Var, walk
from .printer import format_statement
from .statements import Allocate, Barrier, For, If, Let, Stmt, Store
from .tensors import Buffer

_PASSED = ("input", "constant", "global")


def bind(kernel: Kernel, machine: Machine) -> Kernel:
    """On a grid machine, spreads a `parallel` loop over blocks of threads."""
    if machine.execution != "grid" or kernel.thread is not None:
        return kernel
    threads = min(kernel.tasks, machine.default_threads, machine.max_threads)
    blocks = ceil_div(kernel.tasks, threads)
    block, thread = Var.counter("block", blocks), Var.counter("thread", threads)
    position = block * threads + thread
    body: list[Stmt] = [If(position < kernel.tasks, [Let(kernel.task, position), *kernel.body])]
    return Kernel(block, blocks, body, thread, threads, kernel.name, kernel.hints)


def verify(kernel: Kernel, machine: Machine) -> None:
    """Raises `ScheduleError` unless `kernel`, as its schedule wrote it, is legal on `machine`."""
    if kernel.thread is not None and machine.execution != "grid":
        raise ScheduleError("k.grid() needs a grid machine; k.parallel() runs on any")
    for what, used, limit in (
        ("threads in a block", kernel.threads, machine.max_threads),
        ("bytes of shared memory", kernel.allocated_bytes("shared"), machine.shared_bytes),
        ("bytes of local memory", kernel.allocated_bytes("local"), machine.local_bytes),
        *((f"bytes of {name}", peak_bytes(kernel.body, name), n) for name, n in machine.scratchpads.items()),
    ):
        if used > limit:
            raise ScheduleError(f"the kernel needs {used} {what}, and the machine allows {limit}")
    if lacking := {x.dtype for x in kernel.exprs} & machine.refused_dtypes:
        raise ScheduleError(f"the machine has no {' or '.join(sorted(lacking))}")
    _Verifier(kernel, machine).block(kernel.body, certain=True, uniform=kernel.thread is not None)


def peak_bytes(block: Sequence[Stmt], scope: str) -> int:
    """The most of a scratchpad that is allocated at once, with each buffer rounded up to 128 bytes."""
    held = peak = 0
    for stmt in block:
        if isinstance(stmt, Allocate) and stmt.buffer.scope == scope:
            held += aligned(stmt.buffer.nbytes)
        peak = max(peak, held + max((peak_bytes(inner, scope) for inner in stmt.blocks), default=0))
    return peak


class _Verifier:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel = kernel
        self.machine = machine
        launch = [var for var in (kernel.task, kernel.thread) if var is not None]
        self.visible: set[Var | Buffer] = {*launch, *kernel.params}
        self.exhaustive: set[Expr] = set(launch)
        """Counters that take every value in their range."""
        self.varying: set[Expr] = set(launch[1:])
        """Variables that differ between the threads of a block."""

    def block(self, block: list[Stmt], *, certain: bool, uniform: bool) -> None:
        """`certain`: every iteration reaches the block. `uniform`: threads reach it together."""
        declared: list[Var | Buffer] = []
        for stmt in block:
            parts = list(walk(*stmt.exprs))
            for part in parts:
                self.expression(stmt, part, certain)
            varies = not self.varying.isdisjoint(parts)
            match stmt:
                case Let(var):
                    declared.append(var)
                    self.visible.add(var)
                    if varies and not isinstance(var, Register):
                        self.varying.add(var)
                case Allocate(buffer):
                    scopes = ("local", "shared", *self.machine.scratchpads)
                    if buffer.scope not in scopes:
                        problem = f"the machine has no memory {buffer.scope!r} to allocate"
                        _fail(stmt, f"{problem}. {suggest(buffer.scope, scopes)}")
                    if min(buffer.shape, default=0) < 0:
                        _fail(stmt, "a size is negative")
                    if buffer.scope == "shared" and self.kernel.thread is None:
                        _fail(stmt, "shared memory exists only inside k.grid()")
                    declared.append(buffer)
                    self.visible.add(buffer)
                case Store(buffer, index, _, mask):
                    if buffer.readonly:
                        _fail(stmt, f"{buffer.name} is read-only")
                    self.access(stmt, buffer, index, certain and mask is None)
                case Issue(_, views):
                    for view in views:
                        self.access(stmt, view.buffer, view.start.index, certain, view.reach)
                    if unfit := _unfit(stmt, self.machine):
                        _fail(stmt, unfit)
                case Barrier() if not uniform:
                    _fail(stmt, "a barrier must be reached by all the threads of a k.grid() block")
                case If(condition, then, otherwise):
                    for branch, taken in ((then, 1), (otherwise, 0)):
                        always = certain and condition.lo == condition.hi == taken
                        self.block(branch, certain=always, uniform=uniform and not varies)
                case For(var, start, stop, _, body):
                    if isinstance(start, Const) and isinstance(stop, Const):
                        self.exhaustive.add(var)
                    self.visible.add(var)
                    fixed = certain and var in self.exhaustive
                    self.block(body, certain=fixed, uniform=uniform and not varies)
                    self.visible.remove(var)
        self.visible.difference_update(declared)

    def expression(self, stmt: Stmt, x: Expr, certain: bool) -> None:
        if isinstance(x, Var) and x not in self.visible:
            _fail(stmt, f"{x.name} is used outside the loop, branch or kernel that declares it")
        elif isinstance(x, Load):
            self.access(stmt, x.buffer, x.index, certain and x.mask is None)
        elif isinstance(x, Address):
            self.access(stmt, x.buffer, x.index, certain=False)
        elif isinstance(x, Call) and (lacking := x.intrinsic.features - self.machine.features):
            _fail(stmt, f"{x.intrinsic.name} needs the features {', '.join(sorted(lacking))}")

    def access(self, stmt: Stmt, buffer: Buffer, index: Expr, certain: bool, reach: int = 0) -> None:
        if buffer not in self.visible:
            _fail(stmt, f"{buffer.name} is used outside the block that allocates it")
        if certain and (index.lo < 0 or index.hi + reach >= buffer.size):
            atoms = terms_of(index)[0]
            if all(atom in self.exhaustive or isinstance(atom, Lane) for atom in atoms):
                span = f"elements {index.lo} to {index.hi + reach}"
                _fail(stmt, f"it reaches {span} of {buffer.name}, which has {buffer.size}")


def _unfit(stmt: Issue, machine: Machine) -> str | None:
    """Why the machine cannot run an instruction as it is issued."""
    to = stmt.views[0].buffer
    if not machine.scratchpads:
        return "only a machine with scratchpads has such instructions"
    if to.readonly:
        return f"{to.name} is read-only"
    if stmt.instruction is FILL and to.scope not in machine.scratchpads:
        return "only a scratchpad can be filled"
    if stmt.instruction is COPY:
        return _unfit_copy(machine, *stmt.views)
    return _unfit_product(machine, *stmt.views) if stmt.instruction is MULTIPLY else None


def _unfit_copy(machine: Machine, to: View, source: View) -> str | None:
    if not (dma := machine.dma):
        return "the machine has no DMA"
    if (to.shape, to.buffer.dtype) != (source.shape, source.buffer.dtype):
        return "the two sides of a copy must have one shape and type"
    if not 0 < len(to.shape) <= dma.axes or {to.strides[-1], source.strides[-1]} != {1}:
        return f"DMA copies runs of neighbouring elements, along at most {dma.axes} axes in all"
    for view in (x for x in (to, source) if x.buffer.scope in _PASSED):
        size = view.buffer.dtype.size
        steps = (multiple_of(view.start.index), *view.strides[:-1], view.shape[-1])
        if any(step * size % dma.granule for step in steps):
            return f"DMA needs the start, strides and runs of {view.buffer.name} in {dma.granule} bytes"
        if max(view.strides) * size > dma.max_stride:
            return f"DMA takes strides of at most {dma.max_stride} bytes"
    return None


def _unfit_product(machine: Machine, sums: View, left: View, right: View) -> str | None:
    if not (unit := machine.matrix_unit):
        return "the machine has no matrix unit"
    tiles = (unit.rows, unit.columns), (unit.rows, unit.depth), (unit.columns, unit.depth)
    types = (left.buffer.dtype.accumulator,), unit.left, unit.right
    for view, tile, scope, dtypes in zip((sums, left, right), tiles, unit.scratchpads, types, strict=True):
        buffer = view.buffer
        if (view.shape[-2:], view.strides[-1:], buffer.scope) != (
            tile,
            (1,),
            scope,
        ) or buffer.dtype not in dtypes:
            return (
                f"the matrix unit needs {buffer.name} as {' or '.join(dtypes)}{list(tile)} tiles in {scope}"
            )
    if not len(sums.shape) == len(left.shape) == len(right.shape):
        return "the operands must repeat along the same axes"
    for count, *others in zip(sums.shape[:-2], left.shape, right.shape, strict=False):
        if not {count, *others} <= {1, max(others)}:
            return "the axes along which the operands repeat do not broadcast"
    return None


def alignment(buffer: Buffer, index: Expr) -> int:
    """The bytes to which the first lane of an access is proved aligned, if buffers are to 128."""
    split = lane_stride(index)
    step = (multiple_of(split[0]) if split else 1) * buffer.dtype.size
    return min(step & -step, 128) if step else 128


def _fail(stmt: Stmt, problem: str) -> NoReturn:
    raise ScheduleError(f"{stmt.source}: in `{format_statement(stmt)[:120]}`, {problem}")
