"""Says what went wrong on a device, from how its runner ended and what that printed."""

from __future__ import annotations

import re

import core_compiler as cc

_SIGNALS = {4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV"}
"""By Linux's numbers, whatever the host is."""
_ALARM = 14

_REBUILD = "put the library that the module was compiled for there, and name its folder with ?libs=FOLDER"
_LOADER = {
    r"loading shared libraries: (\S+): cannot open|Error loading shared library (\S+):": (
        "lacks the library {0}; install it there, or name its folder with ?libs=FOLDER"
    ),
    r"(\S+): version [`'](\S+)' not found": f"has the wrong version of {{0}}, without {{1}}; {_REBUILD}",
    r"undefined symbol: ([^\s,]+)|Error relocating \S+ (\S+): symbol not found": (
        f"has libraries that lack the symbol {{0}}; {_REBUILD}"
    ),
}
_EXCEPTION = re.compile(
    r"throwing an instance of '(.+?)'(?:\s+what\(\): +(.*))?"
    r"|uncaught exception of type (\S+?)(?:: (.*))?$",
    re.MULTILINE,
)


def unreachable(name: str, log: str) -> cc.DeviceError:
    return cc.DeviceError(f"cannot connect to {name}: {log or 'it does not answer'}")


def silent(name: str, seconds: float) -> cc.DeviceError:
    return cc.DeviceError(
        f"lost the connection to {name}: nothing came for {seconds:g} s. The next call reconnects"
    )


def ended(name: str, status: int | None, log: str, *, started: bool) -> cc.DeviceError:
    """The pipe closed with no last message, before or after the runner had `started`."""
    for pattern, message in _LOADER.items():
        if found := re.search(pattern, log):
            return cc.DeviceError(f"{name} {message.format(*filter(None, found.groups()))}")
    said = f": {log}" if log else ""
    if status in (-9, 128 + 9) and started:
        return cc.DeviceError(
            f"lost the connection to {name}: it or the runner was killed, perhaps for want of "
            f"memory{said}. The next call reconnects"
        )
    if not started and status not in (None, 255):
        return cc.DeviceError(f"the runner cannot start on {name} (exit status {status}){said}")
    return cc.DeviceError(f"lost the connection to {name}{said}. The next call reconnects")


def signalled(name: str, number: int, where: str, log: str, timeout: int) -> cc.DeviceError:
    if number == _ALARM:
        return cc.DeviceError(
            f"the run timed out on {name} after {timeout} s, {where}; allow more with ?timeout=SECONDS"
        )
    if found := _EXCEPTION.search(log):
        what = ": ".join(filter(None, found.groups()))
        return cc.DeviceError(f"a C++ exception was thrown on {name}, {where}: {what}")
    signal = _SIGNALS.get(number, f"signal {number}")
    hint = "; the CPU may lack an instruction, so check -mcpu and -mattr" * (signal == "SIGILL")
    return cc.DeviceError(f"the model crashed on {name} with {signal}, {where}{hint}\n{log}".strip())


def whereabouts(program: cc.Program, step: int) -> str:
    steps, groups = program.plan.steps, program.report.groups
    if step >= len(steps):
        return "outside any kernel"
    where = f"in kernel {steps[step].kernel}"
    for group in groups:
        if step in group.steps and len(steps) == groups[-1].steps[-1] + 1:
            nodes = f", from {', '.join(map(repr, group.nodes))}" if group.nodes else ""
            return f"{where} ({group.implementation} for {group.workload}{nodes})"
    return where
