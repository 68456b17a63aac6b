"""LLVM, set up for one CPU: what that CPU can do, and IR text turned into an object file."""

from __future__ import annotations

import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import llvmlite.binding as llvm

import core_compiler as cc

from . import host
from .architectures import ARCHITECTURES, Architecture
from .options import LlvmOptions
from .triples import normalized

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

LOCK = threading.RLock()
"""Held around each use of LLVM, whose objects are not to be shared between threads."""
cc.hold_during_fork(llvm.ffi.lib._lock)  # llvmlite's own, which a fork then takes after ours
cc.hold_during_fork(LOCK)

_PHONE_CPUS = re.compile(r"cortex-[ax]\d.*|c1-.*")
"""Those of them that have SVE are often sold with it switched off, as in Qualcomm's chips."""

_TRY_OUT = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(*sys.argv[2:4], abiname=sys.argv[4])
if sys.argv[2] != "help":
    machine.emit_object(llvm.parse_assembly("define void @f() { ret void }"))
"""


@dataclass(frozen=True)
class Toolchain:
    """`attributes` are LLVM's: "+feature" or "-feature"."""

    triple: str
    cpu: str = ""
    attributes: tuple[str, ...] = ()
    is_host: bool = False
    """Whether it is for this very CPU, whose cache sizes are then known."""

    @staticmethod
    @cache
    def host() -> Toolchain:
        """This machine's."""
        this = Toolchain(llvm.get_process_triple(), llvm.get_host_cpu_name(), is_host=True)
        listed = dict(llvm.get_host_cpu_features())
        if this.arch == "aarch64":
            listed = host.arm_features(this.implied) | listed
        return replace(this, attributes=tuple("-+"[on] + name for name, on in sorted(listed.items())))

    @staticmethod
    def of(options: cc.Options) -> Toolchain:
        """The one that a target's `LlvmOptions` name. Raises `TargetError` if LLVM cannot use them."""
        if not isinstance(options, LlvmOptions):
            raise cc.TargetError("a target with the key llvm must have LlvmOptions, or a subclass")
        return _resolve(options.mtriple, options.mcpu, options.mattr)

    @cached_property
    def arch(self) -> str:
        """LLVM's name for the architecture, such as "x86_64"."""
        return str(llvm.get_triple_parts(self.triple).Arch)

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES.get(self.arch, Architecture())

    @property
    def is_microcontroller(self) -> bool:
        return "mclass" in self.features

    @property
    def has_threads(self) -> bool:
        return not (self.is_microcontroller or self.arch == "wasm32")

    @cached_property
    def target_machine(self) -> Any:
        """llvmlite's `TargetMachine`."""
        try:
            target = llvm.Target.from_triple(self.triple)
        except RuntimeError:
            examples = "x86_64-linux-gnu, aarch64-linux-gnu or aarch64-linux-android"
            raise cc.TargetError(f"LLVM has no triple {self.triple!r}; try {examples}") from None
        # What has no loader has nothing to fill in the tables of position-independent code.
        reloc = "static" if re.match(r"wasm|thumb[^-]*-[^-]+-none", self.triple) else "pic"
        return target.create_target_machine(
            self.cpu,
            ",".join(self.attributes),
            reloc=reloc,
            codemodel="default",
            abiname=self.architecture.abi,
        )

    @cached_property
    def word_bits(self) -> int:
        """The width of a pointer."""
        return 32 if re.search(r"-p:32\b", str(self.target_machine.target_data)) else 64

    @cached_property
    def features(self) -> frozenset[str]:
        """Every feature that is on, whether by the CPU's name, an attribute or implication."""
        if self == Toolchain.host():
            return frozenset(name[1:] for name in self.attributes if name.startswith("+"))
        row = self.architecture
        named = {*row.needs, row.halves, *(unit.feature for unit in row.units)}
        known = _known_names(self.triple)[1]
        return self.implied(x for x in known if x in named or re.fullmatch(row.asked, x))

    def implied(self, features: Iterable[str]) -> frozenset[str]:
        """Those that are on. LLVM will not say, but it inlines a function only if the caller has them."""
        names = sorted(features)
        base = f'"target-cpu"="{self.cpu or "generic"}" "target-features"="' + "".join(
            f"{a}," for a in self.attributes
        )
        text = "".join(
            f'define void @f{n}(ptr %p) {base}+{name}" {{\n store volatile i32 {n}, ptr %p\n ret void\n}}\n'
            for n, name in enumerate(names)
        )
        calls = "".join(f" call void @f{n}(ptr %p)\n" for n in range(len(names)))
        with (
            LOCK,
            self._parse(
                text + f'define void @all(ptr %p) {base.rstrip(",")}" {{\n{calls} ret void\n}}'
            ) as module,
        ):
            builder = llvm.create_pass_builder(self.target_machine, llvm.PipelineTuningOptions(2))
            builder.getModulePassManager().run(module, builder)
            inlined = re.findall(r"store volatile i32 (\d+)", str(module.get_function("all")))
        return frozenset(names[int(n)] for n in inlined)

    def machine(self, cores: int | None) -> cc.Machine:
        """What a kind's `describe` returns. Without `cores`, it takes the default for the target."""
        row = self.architecture
        _, width, registers = next(
            (unit for unit in row.units if unit.feature in self.features), ("", 4, row.scalar_registers)
        )
        if not self.has_threads and (cores or 1) > 1:
            raise cc.TargetError(f"a model for {self.triple} runs on one thread; leave out -num-cores")
        # A microcontroller's scratch memory is cut to its caches' size, and comes out of its little RAM.
        caches = {1: 8 << 10, 2: 16 << 10} if self.is_microcontroller else {}
        caches = host.cache_sizes() if self.is_host else caches
        native = self.arch == Toolchain.host().arch
        return cc.Machine(
            name=f"{self.cpu or 'generic'} {self.triple}, LLVM {llvm.llvm_version_info[0]}",
            cores=cores or (cc.usable_cores() if native else 4 if self.has_threads else 1),
            features=self.features | {"hoists_masks", *row.traits},
            vector_bytes=width,
            registers=registers,
            l1_bytes=caches.get(1, 32 << 10),
            l2_bytes=caches.get(2, 1 << 20 if width == 64 else 512 << 10),
            local_bytes=16 << 20,
            max_buffer_bytes=1 << (self.word_bits - 1),
            max_total_bytes=1 << (self.word_bits - 1),
        )

    def _parse(self, text: str) -> Any:
        layout = self.target_machine.target_data
        header = f'target triple = "{self.triple}"\ntarget datalayout = "{layout}"\n'
        try:
            module = llvm.parse_assembly(header + text, llvm.create_context())
            module.verify()
        except RuntimeError as error:
            raise cc.PluginError(f"LLVM cannot read the generated code: {error}") from None
        return module

    def compile(self, text: str, *, assembly: bool = False) -> bytes:
        """An object file. Schedules have done the optimising, so little of the middle end runs."""
        with LOCK, self._parse(text) as module:
            builder = llvm.create_pass_builder(self.target_machine, llvm.PipelineTuningOptions(0))
            with builder, llvm.create_new_module_pass_manager() as passes:
                passes.add_always_inliner_pass()
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.run(module, builder)
            if assembly:
                return str(self.target_machine.emit_assembly(module)).encode()
            return bytes(self.target_machine.emit_object(module))


@cache
def _resolve(triple: str | None, cpu: str | None, attributes: tuple[str, ...]) -> Toolchain:
    this = Toolchain.host()
    signed = tuple(name if name[0] in "+-" else f"+{name}" for name in attributes)
    triple = triple and normalized(triple, cpu)
    if cpu == "native" or not (triple or cpu):
        if triple and llvm.get_triple_parts(triple).Arch != this.arch:
            raise cc.TargetError(f"-mcpu=native is this machine's CPU, which is not a {triple}")
        toolchain = Toolchain(triple or this.triple, this.cpu, this.attributes + signed, is_host=True)
    else:
        toolchain = Toolchain(triple or this.triple, cpu or "")
        toolchain = replace(toolchain, attributes=_unspoken(toolchain) + signed)
    if toolchain == this:
        return this
    if toolchain.arch not in ARCHITECTURES:
        hint = cc.suggest(toolchain.triple.partition("-")[0], ARCHITECTURES)
        raise cc.TargetError(f"the llvm target does not support the architecture of {triple}. {hint}")
    cpus, features = _known_names(toolchain.triple)
    _check("CPU", [toolchain.cpu] if toolchain.cpu else [], cpus, toolchain)
    _check("feature", (name[1:] for name in signed), features, toolchain)
    if (cpu or signed) and (
        trial := _apart(toolchain.triple, toolchain.cpu, toolchain.attributes)
    ).returncode:
        reason = trial.stderr.strip().removeprefix("LLVM ERROR: ").partition("\n")[0]
        raise cc.TargetError(f"LLVM cannot use that -mcpu and -mattr with {toolchain.triple}: {reason}")
    if lacking := [name for name in toolchain.architecture.needs if name not in toolchain.features]:
        raise cc.TargetError(f"{toolchain.triple} needs the feature {lacking[0]}")
    if toolchain.arch == "thumb" and "-none" in toolchain.triple and not toolchain.is_microcontroller:
        raise cc.TargetError(f"{triple} names no Cortex-M; write thumbv7em-none-eabi, or add -mcpu")
    return toolchain


def _unspoken(toolchain: Toolchain) -> tuple[str, ...]:
    """The attributes that go without saying, for a triple and a CPU."""
    if toolchain.arch == "aarch64" and _PHONE_CPUS.fullmatch(toolchain.cpu):
        return ("-sve",)
    if toolchain.cpu and not toolchain.cpu.startswith("generic"):
        return ()
    if toolchain.triple.endswith("eabihf"):  # which passes floats in registers that LLVM does not assume
        return ("+vfp4d16sp",) if re.match(r"thumbv[\d.]+e?m", toolchain.triple) else ("+vfp2",)
    return toolchain.architecture.defaults


def _check(what: str, names: Iterable[str], known: frozenset[str], toolchain: Toolchain) -> None:
    for name in names:
        if name not in known:
            raise cc.TargetError(
                f"LLVM knows no {what} {name!r} for {toolchain.triple}. {cc.suggest(name, known)}"
            )


@cache
def _known_names(triple: str) -> tuple[frozenset[str], frozenset[str]]:
    """The CPUs and the features of a triple. LLVM prints them only once, and only to stderr."""
    cpus, _, features = _apart(triple, "help").stderr.partition("Available features")
    names = re.compile(r"^  (\S+) +- ", re.MULTILINE)
    return frozenset(names.findall(cpus)), frozenset(names.findall(features))


def _apart(triple: str, cpu: str, attributes: tuple[str, ...] = ()) -> subprocess.CompletedProcess[str]:
    """Tries a CPU in another process, since LLVM ends the one in which it dislikes something."""
    abi = Toolchain(triple).architecture.abi
    command = [sys.executable, "-c", _TRY_OUT, triple, cpu, ",".join(attributes), abi]
    return subprocess.run(command, capture_output=True, text=True)
