"""Real servers on loopback, with keys of their own."""

import os
import platform
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from core_sdk import tools
from core_sdk.export import Compiler

SUITE = platform.freedesktop_os_release().get("VERSION_CODENAME", "bookworm")
SSHD = tools.Bundle(f"sshd-{SUITE}", "an ssh server", SUITE, ("openssh-server", "libwrap0", "libnss-wrapper"))
SSH = tools.Bundle(f"ssh-{SUITE}", "an ssh client", SUITE, ("openssh-client",))
ADB = tools.Bundle("adb", "adb and its daemon", "trixie", ("adb", "adbd"), sysroot=True)

# adbd has no option to listen on loopback alone, and it asks nobody for a key.
LOOPBACK_ONLY = b"""
#include <errno.h>
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>
int bind(int fd, const struct sockaddr *address, socklen_t size) {
  if (address->sa_family == AF_INET)
    ((struct sockaddr_in *)address)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  else if (address->sa_family == AF_INET6)
    ((struct sockaddr_in6 *)address)->sin6_addr =
        (struct in6_addr){{{[10] = 255, [11] = 255, [12] = 127, [15] = 1}}};
  return syscall(SYS_bind, fd, address, size);
}
int socket(int family, int type, int protocol) {
  if (family != AF_INET && family != AF_INET6 && family != AF_UNIX) return errno = EAFNOSUPPORT, -1;
  return syscall(SYS_socket, family, type, protocol);
}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, log, **environment):
    with log.open("w") as file:
        server = subprocess.Popen(command, env=os.environ | environment, stdout=file, stderr=file)
    try:
        for _ in range(300):
            assert server.poll() is None, log.read_text()
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield
    finally:
        server.kill()
        server.wait()


@contextmanager
def ssh_server(folder):
    """Gives the ssh configuration file that reaches it as `board`."""
    root, port = SSHD.fetch(), free_port()
    with pytest.MonkeyPatch.context() as patch:
        if not shutil.which("ssh"):
            patch.setenv("PATH", str(SSH.fetch() / "usr/bin"), prepend=os.pathsep)
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-qN", "", "-ted25519", "-f", folder / key], check=True)
        (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(
            f"HostName 127.0.0.1\nPort {port}\nUser tester\nHostKeyAlias board\n"
            f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known\nKexAlgorithms curve25519-sha256\n"
        )
        settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {folder}/host", "PidFile none"]
        settings += [f"AuthorizedKeysFile {folder}/user.pub", "StrictModes no", "UsePAM no"]
        settings += ["PasswordAuthentication no", "DisableForwarding yes"]
        settings += [f"Sshd{x.name[5:].title()}Path {x}" for x in root.glob("usr/lib/openssh/sshd-*")]
        (folder / "sshd_config").write_text("\n".join(settings))
        command = [root / "usr/sbin/sshd", "-De", "-f", folder / "sshd_config"]
        # The server gets its own list of users. As root, it needs one to drop to, and an empty folder.
        tester = f"tester:*:{os.getuid()}:{os.getgid()}::{folder}:/bin/sh"
        (folder / "passwd").write_text(f"{tester}\nsshd:*:65534:65534::/:/bin/false\n")
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        environment = {
            "LD_LIBRARY_PATH": str(next(root.glob("usr/lib/*-linux-*"))),
            "LD_PRELOAD": "libnss_wrapper.so",
            "NSS_WRAPPER_PASSWD": str(folder / "passwd"),
            "NSS_WRAPPER_GROUP": "/etc/group",
        }
        with serving(command, port, folder / "log", **environment):
            yield folder / "config"


@contextmanager
def adb_daemon(folder, monkeypatch):
    """Gives the serial of a daemon, which a private adb server has connected to."""
    root, port, server_port = ADB.fetch(), free_port(), free_port()
    libraries = next(root.glob("usr/lib/*-linux-*"))
    loader = [str(next(libraries.glob("ld-linux*"))), "--library-path"]
    loader.append(f"{libraries}:{libraries}/android")
    shim = Compiler.given("cc").build({"shim.c": LOOPBACK_ONLY}, "-shared", "-fPIC")
    (folder / "shim.so").write_bytes(shim)
    client, daemon = (next(x for x in root.rglob(n) if x.is_file()) for n in ("adb", "adbd"))
    (folder / "adb").write_text(f'#!/bin/sh\nexec {shlex.join(loader)} {client} "$@"\n')
    (folder / "adb").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(server_port))
    private = {"HOME": str(folder), "ADB_EMU": "0", "ADB_MDNS": "0", "ADB_USB": "0"}
    confined = [*loader, "--preload", folder / "shim.so"]
    with (
        serving([*confined, daemon], port, folder / "daemon.log", ADBD_PORT=str(port)),
        serving(["adb", "nodaemon", "server"], server_port, folder / "server.log", **private),
    ):
        serial = f"127.0.0.1:{port}"
        subprocess.run(["adb", "connect", serial], check=True, timeout=20)
        subprocess.run(["adb", "-s", serial, "wait-for-device"], check=True, timeout=20)
        yield serial
