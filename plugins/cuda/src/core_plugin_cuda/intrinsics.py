"""CUDA's instructions for moving data and keeping threads in order.

The meanings are synchronous: a copy has arrived when it is issued, so waiting means nothing.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from core_compiler import Array, DType
from core_compiler.ir import Intrinsic

CHUNK = 16
"""The bytes that one thread moves at a time."""


def shared(pointer: str) -> str:
    """The operand for a pointer into shared memory."""
    return f'"r"((unsigned)__cvta_generic_to_shared({pointer}))'


def ordered(text: str, *operands: str) -> str:
    """Assembly that no access to memory may be moved across."""
    return f'asm volatile("{text}" :: {", ".join(operands)} : "memory");'


def intrinsic(
    name: str,
    params: Iterable[str],
    result: str | None,
    template: str,
    meaning: Callable[..., Any] = lambda *_: None,
    *,
    needs: str | None = None,
    collective: int = 1,
    declare: str = "",
) -> Intrinsic:
    features = frozenset([needs] if needs else [])
    emit, declared = {"cuda": template}, {"cuda": declare}
    return Intrinsic(name, "cuda", tuple(params), result, emit, meaning, declared, features, collective)


by_warp = partial(intrinsic, collective=32)
"""Also for what whole warps merely happen to do together, which the interpreter then runs faster."""

shuffle_xor = by_warp(
    "shuffle_xor",
    ("float32", "int32"),
    "float32",
    "__shfl_xor_sync(0xffffffffu, $0, $1)",
    lambda values, masks: values[np.arange(32) ^ masks],
)

any_lane = by_warp(
    "any_lane",
    ("bool",),
    "bool",
    "__any_sync(0xffffffffu, $0)",
    lambda x: np.full(32, x.any()),
)

uniform = by_warp("uniform", ("int32",), "int32", "__shfl_sync(0xffffffffu, $0, 0)", lambda x: x)
"""A value that all of a warp's lanes agree on, where the compiler can see that they do."""

exp2 = by_warp(
    "exp2", ("float32",), "float32", 'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"($out) : "f"($0));', np.exp2
)
"""Right to two units in the last place."""

reciprocal = by_warp(
    "reciprocal",
    ("float32",),
    "float32",
    'asm("rcp.approx.ftz.f32 %0, %1;" : "=f"($out) : "f"($0));',
    np.reciprocal,
)
"""Right to one."""

greatest = by_warp("greatest", ("float32", "float32"), "float32", "fmaxf($0, $1)", np.fmax)
"""One instruction, which passes over a NaN."""

# Programmatic dependent launch

await_inputs = intrinsic("await_inputs", (), None, "await_inputs()")
"""Until a kernel calls this, the one before may be running, so it may touch only constants.

The code generator puts it first in any kernel that does not place it.
"""

# Asynchronous copies, by each thread


@cache
def copy_async(dtype: DType, lanes: int) -> Intrinsic:
    """Starts to copy 4, 8 or 16 bytes to shared memory, or zeros unless the condition holds."""

    def meaning(destination: Array, source: Array, present: bool) -> None:
        destination[np.arange(lanes)] = source[np.arange(lanes)] if present else 0

    nbytes = lanes * dtype.size
    text = f"cp.async.{'cg' if nbytes == CHUNK else 'ca'}.shared.global [%0], [%1], {nbytes}, %2;"
    template = ordered(text, shared("$0"), '"l"($1)', f'"r"($2 ? {nbytes} : 0)')
    params = (f"{dtype}*", f"{dtype}*", "bool")
    return intrinsic(f"copy_async_{dtype}x{lanes}", params, None, template, meaning)


commit_copies = intrinsic("commit_copies", (), None, ordered("cp.async.commit_group;"))


@cache
def await_copies(pending: int) -> Intrinsic:
    """Waits until at most `pending` of this thread's committed groups are unfinished."""
    return intrinsic(f"await_copies_{pending}", (), None, ordered(f"cp.async.wait_group {pending};"))


# Signals: barriers in shared memory that count the bytes which have arrived

init_signal = intrinsic(
    "init_signal",
    ("uint64*",),
    None,
    ordered("mbarrier.init.shared::cta.b64 [%0], 1;", shared("$0")),
    needs="bulk_copy",
)
publish_signals = intrinsic(
    "publish_signals",
    (),
    None,
    ordered("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;"),
    needs="bulk_copy",
)
fence_engines = intrinsic(
    "fence_engines", (), None, ordered("fence.proxy.async.shared::cta;"), needs="bulk_copy"
)
"""Orders this thread's use of shared memory before that of bulk copies and wgmma.

A barrier alone does not: a read that is still queued can see what a later bulk copy writes.
"""
expect_bytes = intrinsic(
    "expect_bytes",
    ("uint64*", "int32"),
    None,
    ordered("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", shared("$0"), '"r"($1)'),
    needs="bulk_copy",
)


def _await_signal(name: str, scope: str) -> Intrinsic:
    text = (
        "{ .reg .pred done; again: "
        f"mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 done, [%0], %1; "
        "@!done bra again; }"
    )
    template = ordered(text, shared("$0"), '"r"($1)')
    return intrinsic(name, ("uint64*", "int32"), None, template, needs="bulk_copy")


await_signal = _await_signal("await_signal", "cta")
"""Waits for the bytes of a signal's even or odd round."""


@cache
def copy_bulk(dtype: DType) -> Intrinsic:
    """One thread has the copy engine move so many bytes to shared memory, and count them."""

    def meaning(destination: Array, source: Array, nbytes: int, _signal: Array) -> None:
        elements = np.arange(nbytes // dtype.size)
        destination[elements] = source[elements]

    text = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
    template = ordered(text, shared("$0"), '"l"($1)', '"r"($2)', shared("$3"))
    params = (f"{dtype}*", f"{dtype}*", "int32", "uint64*")
    return intrinsic(f"copy_bulk_{dtype}", params, None, template, meaning, needs="bulk_copy")


@cache
def prefetch_bulk(dtype: DType) -> Intrinsic:
    template = ordered("cp.async.bulk.prefetch.L2.global [%0], %1;", '"l"($0)', '"r"($1)')
    params = (f"{dtype}*", "int32")
    return intrinsic(f"prefetch_bulk_{dtype}", params, None, template, needs="bulk_copy")


# Clusters: as many neighbouring blocks as the kernel's hint `cluster` says

join_cluster = intrinsic(
    "join_cluster", (), None, ordered("barrier.cluster.arrive.relaxed.aligned;"), needs="clusters"
)
await_cluster = intrinsic(
    "await_cluster", (), None, ordered("barrier.cluster.wait.aligned;"), needs="clusters"
)
await_sent = _await_signal("await_sent", "cluster")
"""Waits for all that the cluster's blocks `send` to this one."""


@cache
def send(dtype: DType, blocks: int, threads: int) -> Intrinsic:
    """Stores four words, if a condition holds, in the shared memory of one of a cluster's blocks.

    It takes a buffer, an offset, the words, the block's rank, its signal and the condition.
    """

    def meaning(
        memory: list[Array], offsets: Array, words: Array, ranks: Array, _: object, sent: Array
    ) -> None:
        for offset, value, rank in zip(offsets[sent], words[sent], ranks[sent], strict=True):
            memory[rank * threads][offset + np.arange(4)] = value

    text = (
        "{ .reg .b32 place, signal; "
        "mapa.shared::cluster.u32 place, %0, %1; mapa.shared::cluster.u32 signal, %2, %1; "
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[place], {%3, %4, %5, %6}, [signal]; }"
    )
    word = '"r"(__float_as_int({}))' if dtype.is_float else '"r"({})'
    words = (word.format(f"${{2_{n}}}") for n in range(4))
    return intrinsic(
        f"send_{dtype}",
        (f"{dtype}*", "int32", f"{dtype}x4", "int32", "uint64*", "bool"),
        None,
        "if ($5) " + ordered(text, shared("$0 + $1"), '"r"($3)', shared("$4"), *words),
        meaning,
        needs="clusters",
        collective=blocks * threads,
    )
