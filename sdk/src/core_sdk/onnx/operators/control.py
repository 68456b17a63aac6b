"""If, Loop and Scan. What is short and known while tracing is unrolled.

The rest stays within the program if the target and the body allow it, and is otherwise asked of each run.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..protos import Body, Port, dtype_of
from ..scope import Call, values_in
from ..table import operator

_UNROLLED = 128
"""The most iterations of a Loop that are unrolled, unless it works on sequences."""

_SHORT = 8
"""The most that are unrolled for a target that runs loops itself."""

_ROOM = 16
"""The iterations that a loop's outputs first have room for. It doubles as needed."""


@operator("If")
def branch(n: Call, condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    def side(body: Body) -> Callable[[Callable[[Value], Value]], list[Value]]:
        def results(within: Callable[[Value], Value]) -> list[Value]:
            captured = zip(body.captures, n.scope.find(body.captures), strict=True)
            names = n.scope.names.new_child({name: within(x) for name, x in captured if isinstance(x, Value)})
            return _tensors(n, n.run(body, [], names=names))

        return results

    condition = t.reshape(condition, ())
    chosen = (
        None
        if condition.is_constant
        else n.scope.trace.choose(condition, side(then_branch), side(else_branch))
    )
    return tuple(n.run(then_branch if n.number(condition) else else_branch, []) if chosen is None else chosen)


def _tensors(n: Call, results: Sequence[Any]) -> list[Value]:
    plain = list(map(n.plain, results))
    t.expect(all(isinstance(x, Value) for x in plain), "it gives a sequence or an optional")
    return plain


def steps_of(
    n: Call,
    steps: int,
    nodes: int,
    state: Sequence[Value],
    step: Callable[..., tuple[list[Value], list[Value]]],
) -> tuple[list[Value], list[Value] | None]:
    """The last state, and the stacked rows if there are any steps.

    `step(take, state, repeats)` gives the next state and its rows, and `take(x, backwards)` its part of x.
    """

    def turn(time: Value, state: list[Value]) -> tuple[None, list[Value], list[Value]]:
        def take(x: Value, backwards: bool) -> Value:
            return ops.gather(x, (steps - 1) - time if backwards else time, axis=0)

        return None, *step(take, state, n.scope.repeats)

    if cc.is_free(steps) or steps > _SHORT:
        if results := n.scope.trace.repeat(n.name, t.numbers([steps], ()), cc.constant(True), state, turn):
            return results[: len(state)], results[len(state) :]
    rows: list[list[Value]] = []
    repeats, state = n.unroll(steps, nodes), list(state)
    for time in range(steps):
        n.held = [state, rows]
        state, row = step(
            lambda x, backwards: t.step(x, steps - 1 - time if backwards else time), state, repeats
        )
        rows.append(row)
    return state, [t.stack(column, 0) for column in zip(*rows, strict=True)] if rows else None


def _stacked(rows: Sequence[Sequence[Value]], ports: Sequence[Port]) -> list[Value]:
    """What the iterations gave, joined. If there were none, the declared types stand in."""
    if rows:
        return [t.stack(column, 0) for column in zip(*rows, strict=True)]
    return list(map(_no_rows, ports))


def _no_rows(port: Port) -> Value:
    sizes = (0 if isinstance(size, str) else size for size in port.shape or ())
    return t.full((0, *sizes), 0, dtype_of(port.code or TensorProto.FLOAT))


@operator("Loop")
def loop(n: Call, count: Value | None = None, go: Value | None = None, *given: Any, body: Body) -> Any:
    conditional, kept = go is not None, len(given)
    count, go = count and t.reshape(count, ()), go or cc.constant(True)
    state, ports = list(given), body.outputs[1 + kept :]
    rows: list[list[Value]] = []
    counter = cc.constant(0, DType.INT64)

    def running() -> Value:
        assert go
        return t.reshape(ops.bit_and(go, ops.less(counter, count)) if count else go, ())

    def iterate() -> list[Value]:
        nonlocal go, state
        again, *results = map(n.plain, n.run(body, [counter, go, *state]))
        go, state = again if conditional else go, results[:kept]
        return results[kept:]

    sequences = any(isinstance(x, list) for x in state)
    long = count and count.is_constant and n.number(count) > _UNROLLED

    def turn(index: Value, state: list[Value]) -> tuple[Value | None, list[Value], list[Value]]:
        again, *results = _tensors(n, n.run(body, [index, t.full(flag, True, DType.BOOL), *state]))
        stops = conditional and not (again.is_constant and again.array().all())
        return t.reshape(again, ()) if stops else None, results[:kept], results[kept:]

    flag, short = go.shape, count and count.is_constant and n.number(count) <= _SHORT
    if all(isinstance(x, Value) for x in state) and (count or conditional) and not (short and go.is_constant):
        if (results := n.scope.trace.repeat(n.name, count, t.reshape(go, ()), state, turn)) is not None:
            return tuple(results)
    while running().is_constant and (sequences or len(rows) < (0 if long else _UNROLLED)):
        if not n.number(running()):
            return *state, *_stacked(rows, ports)
        t.expect(count or len(rows) < _UNROLLED**2, "the loop does not end")
        n.held = [state, rows]
        rows.append(iterate())
        counter = cc.constant(len(rows), DType.INT64)

    t.expect(count or conditional, "the loop does not end")
    outputs = _stacked(rows, ports) if rows else []
    heads: defaultdict[object, cc.Loop] = defaultdict(cc.Loop)
    while True:
        n.held = []
        form = tuple(len(x) if isinstance(x, list) else x and "tensor" for x in state)
        carried = [counter, go, *values_in(state), *outputs]
        answer, carried = n.scope.trace.iterate(heads[form], running(), carried, n.reason, n.live())
        counter, go, *rest = carried
        values = iter(rest)
        state = [[next(values) for _ in x] if isinstance(x, list) else x and next(values) for x in state]
        outputs = list(values)
        if not answer:
            n.held = [carried]
            return *state, *(
                [t.narrow(x, 0, 0, n.count(counter, x.shape[0])) for x in outputs] or _stacked([], ports)
            )
        n.held = [carried]
        row = iterate()
        n.held += [go, state, row]
        if not outputs:
            outputs = [t.full((_ROOM, *x.shape), 0, x.dtype) for x in row]
        elif n.number(ops.equal(counter, room := outputs[0].shape[0])):
            outputs = [t.pad(x, {0: (0, max(room, _ROOM))}) for x in outputs]
        t.expect([x.shape for x in row] == [x.shape[1:] for x in outputs], "an output changes shape")
        outputs = [
            ops.where(ops.equal(t.iota(whole.shape, 0), counter), x, whole)
            for whole, x in zip(outputs, row, strict=True)
        ]
        counter += 1


@operator("Scan")
def scan(n: Call, *inputs: Any, body: Body, num_scan_inputs: int, **attrs: Any) -> tuple[Any, ...]:
    if n.opset >= 9:
        return _scan(n, inputs, body, num_scan_inputs, **attrs)
    lengths, *batched = inputs
    steps, batch = batched[-1].shape[1], batched[-1].shape[0]
    kept, results = len(batched) - num_scan_inputs, []
    for item, length in enumerate(n.numbers(lengths) if lengths else [steps] * batch):
        own = [t.at(x, 0, item) for x in batched]
        own[kept:] = [t.narrow(x, 0, 0, length) for x in own[kept:]]
        found = _scan(n, own, body, num_scan_inputs, scan_input_directions=attrs.get("directions", ()))
        results.append([*found[:kept], *(t.pad(x, {0: (0, steps - length)}) for x in found[kept:])])
    return tuple(_stacked(results, body.outputs))


def _scan(n: Call, inputs: Sequence[Value], body: Body, scanned: int, **attrs: Any) -> tuple[Any, ...]:
    def setting(name: str, number: int) -> int:
        return int(attrs[f"scan_{name}"][number]) if attrs.get(f"scan_{name}") else 0

    kept = len(inputs) - scanned
    sources = [t.move(x, setting("input_axes", i), 0) for i, x in enumerate(inputs[kept:])]
    steps = sources[0].shape[0]
    for x in sources:
        n.agree(x.shape[0], steps, "its inputs must have one length")

    def step(take: Callable[..., Value], state: list[Value], repeats: int) -> tuple[list[Value], list[Value]]:
        parts = (take(x, setting("input_directions", i)) for i, x in enumerate(sources))
        results = _tensors(n, n.run(body, [*state, *parts], repeats=repeats))
        return results[:kept], results[kept:]

    state, stacks = steps_of(n, steps, len(body.nodes), inputs[:kept], step)
    outputs = (
        t.move(t.flip(x, 0) if setting("output_directions", i) else x, 0, setting("output_axes", i))
        for i, x in enumerate(_stacked([], body.outputs[kept:]) if stacks is None else stacks)
    )
    return *state, *outputs
