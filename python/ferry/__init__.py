"""Ferry, a GPU communication runtime. Start with `Communicator`, which makes all other objects."""

import os

from ._buffer import Buffer
from ._channel import Channel, MemoryChannel, PortTable
from ._coll import Coll
from ._communicator import Communicator, RankInfo, create_id
from ._errors import (
    AbortedError,
    ArgumentError,
    ClosedError,
    CudaError,
    DeniedError,
    Error,
    LimitError,
    MismatchError,
    OutOfMemoryError,
    PeerGoneError,
    PortError,
    RemoteError,
    StuckError,
    SystemCallError,
    TimeoutError,
    TriggerError,
    UnsupportedError,
)
from ._library import lib as _lib
from ._region import Region
from ._stream import Stream
from ._team import Team
from ._tensor import Tensor

__all__ = [
    "AbortedError",
    "ArgumentError",
    "Buffer",
    "Channel",
    "ClosedError",
    "Coll",
    "Communicator",
    "CudaError",
    "DeniedError",
    "Error",
    "LimitError",
    "MemoryChannel",
    "MismatchError",
    "OutOfMemoryError",
    "PeerGoneError",
    "PortError",
    "PortTable",
    "RankInfo",
    "Region",
    "RemoteError",
    "Stream",
    "StuckError",
    "SystemCallError",
    "Team",
    "Tensor",
    "TimeoutError",
    "TriggerError",
    "UnsupportedError",
    "create_id",
    "get_include",
]
__version__: str = _lib.ferry_version().decode()


def get_include() -> str:
    """Returns the folder that has <ferry/device.h>, for a compiler's `-I`."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")


for _name in __all__:  # so that tracebacks and help() show the public names
    if getattr(globals()[_name], "__module__", "").startswith("ferry."):
        globals()[_name].__module__ = __name__
