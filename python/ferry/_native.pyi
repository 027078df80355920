"""python/native has the source. Each call that moves data returns a status, or `_errors.FORKED`."""

PUT: int
PUT_SIGNAL: int
GET: int
PUT_STRIDED: int
GET_STRIDED: int
PUT_INLINE: int
PUT_INLINE_SIGNAL: int
ADD: int
SIGNAL_WORD: int
SIGNAL_SET: int
SIGNAL: int
FLUSH: int
WAIT: int
WAIT_UNTIL: int
WORD_WAIT: int
POLL: int
READ: int

STARTER: int
COMM: int
COLL: int
EP: int

class Exporter: ...

class Watchdog:
    """A thread that aborts COMM once a call has failed or is overdue, if `is_ending` or `gpu` is -1.

    Otherwise it logs the failure, and ends the process `grace` seconds later unless `is_ending` by then.
    Without a COMM, it aborts nothing and has no use for `timeout`.
    """

    timeout: float
    is_ending: bool
    def __init__(self, gpu: int, timeout: float, grace: float, /) -> None: ...
    @property
    def failure(self) -> str | None:
        """The first that it has found, or has been given by `fail`."""
    def fail(self, reason: str, /) -> None: ...
    def watch(self, role: int, pointer: int, /) -> None: ...
    def stop(self) -> None: ...

def abort_watched_in(seconds: float, /) -> None: ...
def run(comm: int, coll: int, stream: int, /, *collective: int) -> int: ...
def run_group(comm: int, coll: int, stream: int, calls: int, count: int, /) -> int: ...
def exchange(comm: int, coll: int, stream: int, transfers: int, count: int, /) -> int: ...
def post(comm: int, channel: int, stream: int, operation: int, /, *arguments: int) -> int: ...
def interrupted_comm() -> int: ...
def set_main_thread(ident: int | None, /) -> None: ...
def address_of(view: memoryview, /) -> int: ...
def read_dlpack(
    capsule: object, /
) -> tuple[int, tuple[int, int], tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool]: ...
def make_dlpack(
    owner: object,
    address: int,
    device: tuple[int, int],
    datatype: tuple[int, int],
    shape: tuple[int, ...],
    is_versioned: bool,
    /,
) -> object: ...
