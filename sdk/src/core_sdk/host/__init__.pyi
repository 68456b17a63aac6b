from .codegen import CCodegen as CCodegen
from .device import HostDevice as HostDevice, HostExecutable as HostExecutable
from .toolchain import HostOptions as HostOptions, describe_host as describe_host
