"""The LLVM IR of the native runtime: the SDK's, with the parts that only some systems need."""

from core_sdk.host import native_source

from .toolchain import Toolchain

OBJECT = "kernels.o"


def runtime_source(toolchain: Toolchain, *, alone: bool = False) -> str:
    """The LLVM IR of the runtime. Unless it works `alone`, it needs threads, atomics and a heap."""
    threads = "windows" if "-windows" in toolchain.triple else "posix"
    cores = "big_cores" if "-android" in toolchain.triple else "any_cores"
    parts = ["alone"] if alone else ["pool", threads, cores]
    return "\n".join(native(part, toolchain) for part in ("runtime", *parts))


def native(name: str, toolchain: Toolchain) -> str:
    """One of the files of LLVM IR, with the words in capitals filled in."""
    return native_source(name, toolchain.word_bits, toolchain.architecture.pause, __package__)


def c_string(text: str) -> str:
    """The type and the value of a constant that holds a text."""
    return byte_array(text.encode(errors="replace").replace(b"\0", b"?") + b"\0")


def byte_array(data: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'[{len(data)} x i8] c"{escaped}"'
