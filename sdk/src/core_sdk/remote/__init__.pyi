from .device import (
    RemoteDevice as RemoteDevice,
    RemoteExecutable as RemoteExecutable,
    Runner as Runner,
    runner_source as runner_source,
)
from .features import FEATURE_BITS as FEATURE_BITS, lacking as lacking
from .transport import (
    QEMU as QEMU,
    Emulator as Emulator,
    Transport as Transport,
    transport_for as transport_for,
)
