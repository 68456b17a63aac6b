"""One life of a runner: its files go up, it starts, and it answers. runner.c states the protocol."""

from __future__ import annotations

import hashlib
import shlex
import struct
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NoReturn

import core_compiler as cc

from . import faults
from .channel import Channel, ChannelError
from .transport import Transport

VERSION = 1
_HEADER = struct.Struct("<QQ")

# The host sends nothing past a file until it is asked again, so `head` cannot read too far.
_SCRIPT = (
    "echo @core connected; umask 077; mkdir -p {folder} && cd {folder} || exit 1; "
    '[ -O . ] || {{ echo "$PWD belongs to another user" >&2; exit 1; }}; '
    'take() {{ if [ -f $1 ] && [ $(wc -c <$1) -eq $2 ]; then touch $1; else echo "@core send $1"; '
    "head -c $2 >$1.$$ && [ $(wc -c <$1.$$) -eq $2 ] && chmod 700 $1.$$ && mv -f $1.$$ $1 "
    "|| {{ rm -f $1.$$; exit 1; }}; fi; }}; "
    "{takes}; find . -type f -mtime +7 -delete 2>/dev/null; "
    "{libraries} echo @core start; exec {launcher} ./{runner} {weights}"
)


class Kind(IntEnum):
    HELLO = 1
    OPEN = 2
    RUN = 3
    TIME = 4
    PROFILE = 5
    DONE = 6
    FAILED = 7
    SIGNALLED = 8
    FETCH = 9


class Upload:
    """A file that is named by its content, so that it travels once."""

    def __init__(self, pieces: Iterable[memoryview]) -> None:
        self.pieces = list(pieces)
        self.size = sum(piece.nbytes for piece in self.pieces)
        digest = hashlib.sha256()
        for piece in self.pieces:
            digest.update(piece)
        self.name = digest.hexdigest()[:40]


def words(*numbers: int) -> memoryview:
    return memoryview(struct.pack(f"<{len(numbers)}Q", *numbers))


def ask_system(transport: Transport) -> list[str]:
    """The device's operating system and architecture."""
    channel = Channel(transport, "echo @core $(uname -s || echo unknown) $(uname -m || echo unknown)")
    try:
        return channel.line()
    except ChannelError:
        raise faults.unreachable(transport.name, channel.last_words()[1]) from None
    finally:
        channel.close()


class Session:
    """A runner that has greeted us. After any error it is closed, and another must be made."""

    def __init__(self, transport: Transport, program: cc.Program, runner: Upload, weights: Upload) -> None:
        self._transport, self._program = transport, program
        settings, files = transport.settings, {x.name: x for x in (runner, weights)}
        home = shlex.quote(settings.dir) if settings.dir else transport.home
        libraries = shlex.quote(settings.libs or "")
        script = _SCRIPT.format(
            folder=f"{home}/core-runner-{VERSION}",
            takes="; ".join(f"take {x.name} {x.size}" for x in files.values()),
            libraries=f"export LD_LIBRARY_PATH={libraries};" if settings.libs else "",
            launcher=f"{settings.launcher} {shlex.join(transport.start)}",
            runner=runner.name,
            weights=weights.name,
        )
        self.channel = channel = Channel(transport, script)
        self._started = False
        try:
            channel.line()
        except ChannelError:
            raise faults.unreachable(transport.name, channel.last_words()[1]) from None
        try:
            while (request := channel.line()) != ["start"]:
                if len(request) != 2 or request[1] not in files:
                    self._garbled()
                channel.write(files[request[1]].pieces)
            kind, size = _HEADER.unpack(channel.read(_HEADER.size))
            if kind != Kind.HELLO or size % 8 or not 8 <= size <= 1024:
                self._garbled()
            version, *self.features = struct.unpack(f"<{size // 8}Q", channel.read(size))
        except ChannelError as error:
            self._lost(error)
        if version != VERSION:
            self._garbled()
        self._started = True

    def call(
        self, kind: Kind, request: Sequence[memoryview], reply: Sequence[memoryview], runs: int = 1
    ) -> None:
        """Sends a message, and fills the pieces of `reply` with the answer."""
        channel = self.channel
        try:
            channel.write([words(kind, sum(piece.nbytes for piece in request)), *request])
            header = channel.read(_HEADER.size, runs * self._transport.settings.timeout)
            answer, size = _HEADER.unpack(header)
            if answer != Kind.DONE or size != sum(piece.nbytes for piece in reply):
                self._failed(answer, size)
            for piece in reply:
                channel.read_into(piece)
        except ChannelError as error:
            self._lost(error)

    def _failed(self, answer: int, size: int) -> NoReturn:
        name = self._transport.name
        if answer == Kind.SIGNALLED and size == 16:
            number, step = struct.unpack("<QQ", self.channel.read(size))
            where, (_, log) = faults.whereabouts(self._program, step), self.channel.last_words()
            raise faults.signalled(name, number, where, log, self._transport.settings.timeout)
        if answer == Kind.FAILED and size < 1 << 16:
            problem = self.channel.read(size).decode(errors="replace")
            raise cc.DeviceError(f"the model cannot run on {name}: {problem}")
        self._garbled()

    def _garbled(self) -> NoReturn:
        self.channel.close()
        raise cc.DeviceError(
            f"{self._transport.name} does not speak version {VERSION} of the runner's protocol; "
            "check that neither the launcher nor the transport writes to standard output"
        )

    def _lost(self, error: ChannelError) -> NoReturn:
        status, log = self.channel.last_words()
        if error.silent:
            raise faults.silent(self._transport.name, error.silent) from None
        raise faults.ended(self._transport.name, status, log, started=self._started) from None
