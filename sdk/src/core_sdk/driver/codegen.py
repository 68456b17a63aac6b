"""A code generator that prints each kernel as a file of its own."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import core_compiler as cc
from core_compiler import ir

from ..cfamily import Dialect, print_kernels
from .loops import turns, watched


class Codegen(cc.Codegen):
    """The artifact has a file under each kernel's name, and says what the kernels need of a device."""

    most_turns: int | None = None
    """If some of the target's drivers cut long loops short: the turns that they allow a thread in all."""

    @abstractmethod
    def dialect(self, target: cc.Target) -> Dialect: ...

    def compile(self, name: str, source: str, target: cc.Target) -> bytes:
        """What to keep of one kernel: by default its source, for the driver to build on loading.

        Several threads call this at once. Raise `KernelRejectedError` to have it scheduled another way.
        """
        return source.encode()

    def source(self, kernel: ir.Kernel, target: cc.Target) -> str:
        return print_kernels([kernel], self.dialect(target))

    def build(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        long = [x for x in kernels if self.most_turns and turns(x.body) > self.most_turns]
        kernels = [*kernels, *(watched(x) for x in long if len(x.params) < target.machine.max_arguments)]
        with ThreadPoolExecutor(cc.usable_cores()) as pool:
            jobs = {
                x.name: pool.submit(self.compile, x.name, self.source(x, target), target) for x in kernels
            }
        calls = (x for kernel in kernels for x in kernel.exprs if isinstance(x, ir.Call))
        features = sorted({feature for call in calls for feature in call.intrinsic.features})
        info = {"features": features, "long": [x.name for x in long]}
        return cc.Artifact({name: job.result() for name, job in jobs.items()}, info)


def shuffle_xor(key: str, emit: Mapping[str, str], threads: int, feature: str) -> ir.Intrinsic:
    """The `gpu` schedules' exchange among `threads` neighbours: `emit` gives $0 of thread `self ^ $1`."""
    return ir.Intrinsic(
        "shuffle_xor",
        key,
        ("float32", "int32"),
        "float32",
        emit,
        meaning=lambda values, masks: [values[n ^ mask] for n, mask in enumerate(masks)],
        features=frozenset({feature}),
        collective=threads,
    )
