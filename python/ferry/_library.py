"""The set-up calls of libferry, through ctypes. A test holds the structs to the headers."""

import ctypes
from ctypes import c_char, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from . import _native
from ._errors import BY_STATUS, FORKED, Error, forked

NONE = -2  # FERRY_NONE


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _pointers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), c_void_p)


Options = c_uint64 * 512  # set only by name, and with room to spare
Id = c_char * 128
RegionBlob = c_char * 64
Allgather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)
Port = _struct("ferry_port", _words=c_uint64 * 23)
MemoryPort = _struct("ferry_memory_port", _words=c_uint64 * 10)
TeamPort = _struct("ferry_team_port", _words=c_uint64 * 14)
PortTable = _struct("ferry_port_table", ports=c_void_p, first=c_void_p, ranks=c_uint32, key=c_uint32)
Transfer = _struct("ferry_transfer", peer=c_int, receives=c_int, data=c_void_p, bytes=c_size_t)
RegionInfo = _struct("ferry_region_info", way=c_int, bytes=c_uint64, memory=c_char * 32, reason=c_char * 400)
Collective = _struct(
    "ferry_collective",
    kind=c_int,
    type=c_int,
    reduction=c_int,
    root=c_int,
    input=c_void_p,
    output=c_void_p,
    count=c_size_t,
    factor=c_void_p,
    factor_on_stream=c_int,
    algorithm=c_int,
    blocks=c_int,
    reproducible=c_int,
)
RankInfo = _struct(
    "ferry_rank_info",
    host=c_char * 64,
    node=c_int,
    local_rank=c_int,
    local_size=c_int,
    gpu=c_int,
    gpu_uuid=c_char * 48,
    gpu_ranks=c_int,
    takes_turns=c_int,
    numa_node=c_int,
    proxy_yields=c_int,
    nic=c_char * 32,
    parent_rank=c_int,
    nvlink_domain=c_uint32,
)
ChannelOptions = _struct(
    "ferry_channel_options",
    tag=c_uint32,
    connection=c_uint32,
    poster=c_int,
    waiter=c_int,
    transport=c_char_p,
    share_semaphore=c_void_p,
    nic=c_char_p,
    path=c_int64,
)
MemoryChannelOptions = _struct("ferry_memory_channel_options", tag=c_uint32, side=c_int, transport=c_char_p)
TeamOptions = _struct("ferry_team_options", ranks=c_void_p, rank_count=c_int, side=c_int, pointer=c_void_p)
TeamInfo = _struct(
    "ferry_team_info",
    member=c_int,
    size=c_int,
    is_mapped=c_int,
    bytes=c_uint64,
    granularity=c_uint64,
    buffer=c_void_p,
    multicast=c_void_p,
    reason=c_char * 400,
    lost_members=c_void_p,
)
CollOptions = _struct(
    "ferry_coll_options", side=c_int, orders_streams=c_int, transport=c_char_p, flags=c_uint64
)
Ticket = _struct("ferry_ticket", position=c_uint64)
EpShape = _struct("ferry_ep_shape", max_tokens=c_int, hidden=c_int, experts=c_int, top_k=c_int)
EpOptions = _struct(
    "ferry_ep_options", side=c_int, masks_failures=c_int, blocks=c_int, timeout_ms=c_int64, transport=c_char_p
)
EpDispatch = _struct(
    "ferry_ep_dispatch_args",
    shape=EpShape,
    tokens=c_int,
    index_type=c_int,
    format=c_int,
    **_pointers("input indices output scales counts source_tokens ranges total_counts wait_ns"),
)
EpCombine = _struct(
    "ferry_ep_combine_args",
    shape=EpShape,
    tokens=c_int,
    index_type=c_int,
    **_pointers("input source_tokens ranges indices weights output wait_ns"),
)

# The extension's handle also finds the symbols of the libferry that it is linked with.
lib = ctypes.CDLL(_native.__file__)


def error(status: int, reason: str | None = None) -> Error:
    """Makes the exception for a call that has just failed on this thread."""
    if status == FORKED:
        return forked()
    return BY_STATUS.get(status, Error)(reason or lib.ferry_last_error().decode(errors="replace"))


def _check(status: int, *_: object) -> int:
    if status < 0:
        raise error(status)
    return status


def _declare(result: Any, **functions: str) -> None:
    types: dict[str, Any] = {"p": c_void_p, "s": c_char_p, "i": c_int, "u": c_uint32, "z": c_size_t}
    types |= {"T": PortTable, "S": EpShape, "K": Ticket}
    for name, letters in functions.items():
        function = getattr(lib, "ferry_" + name)
        function.argtypes, function.restype = [types[letter] for letter in letters], result
        if result is c_int:
            function.errcheck = _check


# These raise an exception in place of returning a status.
_declare(
    c_int,
    allgather="pppz",
    alloc="pizp",
    barrier="p",
    channel_close="p",
    channel_open_sized="pipzp",
    channel_status="p",
    coll_check="p",
    coll_create_sized="ppzp",
    coll_island="pi",
    coll_destroy="p",
    coll_register="ppzp",
    coll_status="p",
    coll_wait="p",
    coll_wait_replays="p",
    comm_abort="p",
    comm_cancel_grow="p",
    comm_create="pp",
    comm_create_address="ssiipp",
    comm_create_allgather="ppiipp",
    comm_create_id="piipp",
    comm_destroy="p",
    comm_grow="ppipp",
    comm_rank="p",
    comm_resume="p",
    comm_shrink="ppzpp",
    comm_size="p",
    comm_split="piipp",
    comm_status="p",
    comm_suspend="p",
    ep_barrier="pp",
    ep_combine_sized="ppzpp",
    ep_create_sized="pzpzp",
    ep_destroy="p",
    ep_dispatch_sized="ppzpp",
    ep_get_masks="ppp",
    ep_receive="pKp",
    ep_reconnect="pp",
    ep_reset="pp",
    ep_scratch_bytes="Sip",
    ep_set_mask="piip",
    ep_status="p",
    free="p",
    hang_report="pp",
    id_abort="p",
    id_create_anywhere="pp",
    memory_channel_open_sized="pippzp",
    options_init_sized="pz",
    options_set="pss",
    port_table_create="ppzip",
    port_table_destroy="pT",
    rank_query_sized="pipz",
    recv="piupzp",
    region_export="pp",
    region_import="ppp",
    region_query_sized="ppppz",
    region_register="ppzp",
    region_release="p",
    region_share="ppzp",
    send="piupz",
    status_on_streams="p",
    team_channel_open_sized="ppzp",
    team_create_sized="pzpzp",
    team_destroy="p",
    team_query_sized="ppz",
    team_status="p",
)
_declare(c_char_p, channel_transport="p", last_error="", status_name="i", version="")
_declare(c_uint32, region_ref="p", team_ref="p")  # a ferry_ref is returned as its one field would be
_declare(c_void_p, team_channel_member="pi")
_declare(Port, channel_port="p")
_declare(MemoryPort, memory_channel_port="p")
_declare(TeamPort, team_port_of="p")
_declare(None, team_retire="p")


def sized(struct: Any) -> tuple[Any, int]:
    """The two arguments by which a `_sized` function takes a struct."""
    return ctypes.byref(struct), ctypes.sizeof(struct)


def create(function: Any, *arguments: object) -> int:
    """Calls a function that gives a pointer in its last argument, and returns the pointer."""
    pointer = c_void_p()
    function(*arguments, ctypes.byref(pointer))
    return pointer.value or 0
