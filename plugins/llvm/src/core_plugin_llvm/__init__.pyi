from .architectures import (
    ARCHITECTURES as ARCHITECTURES,
    Architecture as Architecture,
    VectorUnit as VectorUnit,
)
from .codegen import LlvmCodegen as LlvmCodegen
from .device import HostDevice as HostDevice
from .emitter import Emitter as Emitter
from .export import ExportingCodegen as ExportingCodegen
from .options import LlvmOptions as LlvmOptions
from .remote import LlvmRemoteDevice as LlvmRemoteDevice
from .runtime import OBJECT as OBJECT
from .toolchain import Toolchain as Toolchain
