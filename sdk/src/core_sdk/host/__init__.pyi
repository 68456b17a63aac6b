from .codegen import CCodegen as CCodegen
from .device import HostDevice as HostDevice, HostExecutable as HostExecutable
from .executable import NativeExecutable as NativeExecutable, Runtime as Runtime
from .runtime import (
    Slot as Slot,
    is_brief as is_brief,
    native_source as native_source,
    serial_kernels as serial_kernels,
    step_table as step_table,
)
from .toolchain import HostOptions as HostOptions, describe_host as describe_host
