"""An exception for each status of the C API."""

import builtins


class Error(RuntimeError):
    """The base of Ferry's exceptions. `status` is the C API's code."""

    status = 0


class ArgumentError(Error, ValueError):
    """An argument or a setting is wrong, the object is closed, or the caller is a forked child."""

    status = -2


class TimeoutError(Error, builtins.TimeoutError):
    """The deadline has passed."""

    status = -3


class AbortedError(Error):
    """This rank has aborted the communicator."""

    status = -4


class PeerGoneError(Error):
    """A peer has exited or aborted."""

    status = -5


class ClosedError(Error):
    """The peer has closed its end of the channel."""

    status = -6


class RemoteError(Error):
    """The peer's part of the work has failed."""

    status = -7


class TriggerError(Error):
    """The proxy has refused something that was posted on the channel."""

    status = -8


class PortError(Error):
    """The call is for the other side of the channel: kernels or the host."""

    status = -9


class UnsupportedError(Error):
    """This build, this machine or this kind of memory cannot do it."""

    status = -10


class LimitError(Error):
    """The call would exceed one of Ferry's limits."""

    status = -11


class DeniedError(Error):
    """The peer has another secret, protocol version or job size."""

    status = -12


class OutOfMemoryError(Error):
    """Host or GPU memory has run out."""

    status = -13


class SystemCallError(Error):
    """A system call or a network library has failed."""

    status = -14


class CudaError(Error):
    """A call of the CUDA driver has failed."""

    status = -15


class StuckError(Error):
    """The CUDA driver has held up a copy for FERRY_STUCK_MS."""

    status = -16


class MismatchError(Error):
    """The ranks disagree about a collective call."""

    status = -17


def forked() -> ArgumentError:
    return ArgumentError("the call cannot go on after a fork: it belongs to the parent process")


AGAIN = -1
FORKED = 1  # the extension's own status
BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}
