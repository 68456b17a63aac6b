"""Tuning records: JSON Lines, one trial a line, and the choices that they make for dispatch."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import pydantic
import pydantic_core

from ..errors import FileError, ScheduleError
from ..ir import Kernel
from ..plugins.target import Target
from .dispatcher import Choice, build_kernels, candidates
from .workload import Workload

VERSION = 1

Status: TypeAlias = Literal["ok", "wrong", "crash", "timeout", "error"]


class Record(pydantic.BaseModel):
    """One trial of one configuration."""

    model_config = pydantic.ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    version: int = VERSION
    status: Status
    workload: str
    """`Workload.key`."""
    device: str
    schedule: str
    config: dict[str, Any]
    code: str
    """A digest of the loop IR that was tried, which tells whether the schedule has changed since."""
    time: float | None = pydantic.Field(None, ge=0)
    unit: str = "s"
    final: bool = False
    """Whether this is the choice that a finished run confirmed. The last such record wins."""
    description: str = ""
    sizes: tuple[int, ...] = ()
    """The workload's dimensions, from which a cost model learns across workloads."""
    rank: int | None = None
    """The configuration's place in its schedule's space, from which it learns too."""
    message: str = ""

    @property
    def choice(self) -> Choice:
        return Choice(self.schedule, self.config)


def device_key(target: Target) -> str:
    """Equal for targets on which a kernel is the same code on the same hardware."""
    machine = target.machine
    features = hashlib.sha256(" ".join(sorted(machine.features)).encode()).hexdigest()[:8]
    return f"{'/'.join(target.stated_keys)}: {machine.name}, {machine.cores} cores, features {features}"


def code_digest(kernels: Iterable[Kernel]) -> str:
    text = "\n".join(f"{replace(kernel, name='')} {sorted(kernel.hints.items())}" for kernel in kernels)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_records(path: Path) -> list[Record]:
    """Every whole record. A line that was cut short, as by a kill, is passed over."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise FileError(f"cannot read the records {path}: {error.strerror}") from None
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text, as tuning records are") from None
    records = []
    for number, line in enumerate(map(str.strip, lines), 1):
        try:
            fields = pydantic_core.from_json(line.strip("\0"))
        except ValueError as error:
            if str(error).startswith("EOF"):
                continue
            fields = None
        try:
            if (
                isinstance(fields, dict)
                and isinstance(fields.get("version"), int | float)
                and fields["version"] > VERSION
            ):
                raise FileError(f"{path}:{number} has format {fields['version']}; upgrade core-compiler")
            records.append(Record.model_validate(fields))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            detail = (
                f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else "it is not one JSON object"
            )
            raise FileError(f"{path}:{number} is not a tuning record ({detail})") from None
    return records


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Appends in one write, on a line of its own even after a torn one, and in ASCII, which tears cleanly."""
    lines = (json.dumps(record.model_dump(mode="json"), separators=(",", ":")) for record in records)
    text = "".join(f"{line}\n" for line in lines).encode()
    try:
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            file.write(text if file.read(1) in (b"", b"\n") else b"\n" + text)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise FileError(f"cannot write the records {path}: {error.strerror}") from None


def choice_key(choice: Choice) -> str:
    """Equal for choices that differ only as JSON tools may make them: 3.0 for 3, a list for a tuple."""
    return json.dumps(json.loads(json.dumps(choice, default=_plain), parse_int=float), sort_keys=True)


def _plain(value: object) -> object:
    return (
        dict(value) if isinstance(value, Mapping) else pydantic_core.to_jsonable_python(value, fallback=repr)
    )


def current_choice(record: Record, workload: Workload) -> Choice | None:
    """The record's choice as its schedule spells it, if that still makes the code that was measured."""
    wanted = choice_key(record.choice)
    for candidate in candidates(workload):
        if candidate.name == record.schedule and not candidate.refusal(workload):
            for config in candidate.schedule.space(workload):
                if choice_key(choice := Choice(candidate.name, config)) == wanted:
                    with suppress(ScheduleError):
                        if code_digest(build_kernels(workload, candidate.schedule, config)) == record.code:
                            return choice
                    return None
    return None


class RecordChooser:
    """Prefers each workload's last final record, or else its fastest. `digest` names the choices."""

    def __init__(self, records: Sequence[Record], target: Target) -> None:
        self._device = device_key(target)
        self._records: defaultdict[str, list[Record]] = defaultdict(list)
        for record in records:
            self._records[record.workload].append(record)
        self.digest = hashlib.sha256(repr(records).encode()).hexdigest()

    def __call__(self, workload: Workload) -> Choice | str | None:
        known = self._records.get(workload.key, [])
        ours = [record for record in known if record.device == self._device]
        if known and not ours:
            return f"its records are for another device ({known[-1].device}) and were not applied"
        faulty = {record.code for record in ours if record.status in ("wrong", "crash")}
        timed = [x for x in ours if x.status == "ok" and x.time is not None and x.code not in faulty]
        if not timed:
            return None
        best = next((x for x in reversed(timed) if x.final), None) or min(timed, key=lambda x: x.time or 0)
        if not (choice := current_choice(best, workload)):
            problem = f"{best.schedule} has changed since it was tuned, so its record was not applied"
            warnings.warn(f"{problem}; tune again", stacklevel=1)
            return problem
        return choice


def chooser(path: Path, target: Target) -> RecordChooser:
    records = read_records(path)
    if records and all(record.device != device_key(target) for record in records):
        devices = f"{records[-1].device}, not {device_key(target)}"
        warnings.warn(f"the records in {path} are for {devices}; none applies", stacklevel=3)
    return RecordChooser(records, target)
