"""What a triple says of its machine."""

import re

_ARCHITECTURES = {
    "arm64|aarch64": "aarch64",
    "amd64|x86_64": "x86_64",
    "i[3-6]86|x86": "x86",
    "(arm|thumb)(v.*[^b])?": "arm",
}
_SYSTEMS = {
    "-android": "android",
    "-linux": "linux",
    "-darwin|-macos": "macos",
    "-apple-": "ios",
    "-windows|-mingw": "windows",
    "-wasi": "wasi",
}


def architecture(name: str) -> str:
    """One spelling for the architecture of a triple, or of what `uname -m` prints."""
    first = name.partition("-")[0].lower()
    return next((x for pattern, x in _ARCHITECTURES.items() if re.fullmatch(pattern, first)), first)


def system(triple: str) -> str:
    """android, linux, macos, ios (with its kin), windows or wasi; for any other, nothing."""
    return next((x for pattern, x in _SYSTEMS.items() if re.search(pattern, triple)), "")
