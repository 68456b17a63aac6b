"""The tools that these tests fetch, and the servers that they start."""

from urllib.parse import urlencode

import pytest
from servers import adb_daemon, ssh_server

from core_sdk import tools
from core_sdk.remote import QEMU


@pytest.fixture(scope="session")
def qemu():
    return str(QEMU.fetch() / "usr/bin/qemu-aarch64-static")


@pytest.fixture(scope="session")
def acl(qemu):
    """The sysroot of each version."""
    from core_plugin_acl.installation import SYSROOTS

    tools.provide("acl")
    return {version: bundle.fetch() for version, bundle in SYSROOTS.items()}


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with ssh_server(tmp_path_factory.mktemp("sshd")) as config:
        yield config


@pytest.fixture
def ssh(sshd, tmp_path):
    """Makes the URL of the server, with settings."""
    return lambda **more: f"ssh://board?{urlencode({'config': sshd, 'dir': tmp_path} | more)}"


@pytest.fixture
def adb(tmp_path, monkeypatch):
    with adb_daemon(tmp_path, monkeypatch) as serial:
        yield serial
