"""Exports for Cortex-M, and small int8 networks on the boards of qemu's system emulator."""

import re
import subprocess

import numpy as np
import pytest
from exports import lookup, program, quantized, symbols
from servers import SUITE

import core_compiler as cc
from core_sdk import samples, tools
from core_sdk.export import Compiler, export, zig

QEMU = tools.Bundle(f"qemu-system-{SUITE}", "qemu for Arm boards", SUITE, ("qemu-system-arm",), sysroot=True)

BOARDS = {
    "mps2-an386": ("thumbv7em-none-eabi", "cortex-m4"),
    "mps2-an500": ("thumbv7em-none-eabihf", "cortex-m7"),
    "mps3-an547": ("thumbv8.1m.main-none-eabihf", "cortex-m55"),
}
"""Each has 512 KB or more at 0, which stands for flash, and as much RAM at 0x20000000."""

LAYOUT = b"""
MEMORY { FLASH (rx) : ORIGIN = 0, LENGTH = 512K  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 64K }
ENTRY(reset)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  .bss (NOLOAD) : { ram = .; *(.bss*) . = ALIGN(4); ram_end = .; } > RAM
}
"""

# RAM starts as rubbish. The example's output goes to the host through semihosting.
START = """
#include "net.h"
extern unsigned char ram[], ram_end[], input_0[], output_0[];
static const unsigned char image[] = {%s};
int main(void);
static int host(int operation, const void *arguments) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = arguments;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}
static void fault(void) { host(0x18, (void *)0x20023); }
__attribute__((noinline)) static void start(void) {
  for (unsigned char *byte = ram; byte < ram_end; byte++) *byte = 0xA5;
  for (unsigned n = 0; n < sizeof image; n++) input_0[n] = image[n];
  if (main()) fault();
  int file = host(1, (const void *[]){"y.bin", (void *)5, (void *)5});
  host(5, (const void *[]){(void *)file, output_0, (void *)net_tensors[1].bytes});
  host(0x18, (void *)0x20026);
}
void reset(void) {
  *(volatile unsigned *)0xE000ED88 = 0xF << 20; /* switches on the floating-point unit and Helium */
  __asm__ volatile("dsb; isb" ::: "memory");
  start();
}
__attribute__((section(".vectors"), used)) void (*const vectors[])(void) = {
  (void *)0x20010000, reset, fault, fault};
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return quantized(
        samples.mobilenet_v2(32, width=0.25, classes=10), tmp_path_factory.mktemp("int8"), "QInt8"
    )


@pytest.mark.parametrize("triple", ["thumbv6m-none-eabi", "thumbv7em-none-eabihf", "armv7em-none-eabi"])
def test_an_object_needs_no_heap_threads_or_atomics(tmp_path, triple):
    exported = export(lookup(), f"llvm -mtriple={triple}", tmp_path, name="net")
    assert {x.name for x in exported.files} == {"main.c", "net.h", "net.o", "net.weights", "net_weights.c"}
    defined, needed = symbols(tmp_path / "net.o")
    assert defined == {"net_init", "net_run", "net_trace"}
    assert all(name.startswith("__aeabi_") for name in needed)
    assert not re.search(
        r"\.(data|bss|got)", subprocess.check_output(["readelf", "-SW", tmp_path / "net.o"], text=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("board", BOARDS)
def test_a_network_runs_from_flash_in_64_kb(network, board, tmp_path):
    triple, cpu = BOARDS[board]
    export(network, f"llvm -mtriple={triple} -mcpu={cpu}", tmp_path, name="net")
    x = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
    (tmp_path / "start.c").write_text(START % ",".join(map(str, x.tobytes())))
    (tmp_path / "board.ld").write_bytes(LAYOUT)
    machine = ("-target", f"thumb-freestanding-{triple.rpartition('-')[2]}", f"-mcpu={cpu.replace('-', '_')}")
    compiler = Compiler(tuple(zig("cc", *machine, "-O2", f"-T{tmp_path}/board.ld")))
    firmware = program(tmp_path, compiler, "start.c", "main.c", "net_weights.c", "net.h", "net.o")
    root = QEMU.fetch()
    libraries = next(root.glob("usr/lib/*-linux-*"))
    qemu = [next(libraries.glob("ld-linux*")), "--library-path", libraries, root / "usr/bin/qemu-system-arm"]
    flags = ["-M", board, "-display", "none", "-nic", "none", "-semihosting", "-kernel", firmware]
    subprocess.run([*qemu, *flags], cwd=tmp_path, check=True, timeout=120)
    (expected,) = cc.compile(network, "llvm").run({"x": x})
    step = np.diff(np.unique(expected)).min()
    np.testing.assert_allclose(
        np.fromfile(tmp_path / "y.bin", np.float32), expected.ravel(), atol=1.01 * step
    )
