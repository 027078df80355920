"""Teams: groups of ranks that have one buffer each."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _channel, _library, _tensor
from ._arguments import Side
from ._channel import Channel
from ._handle import Handle, HasPort
from ._library import create, lib, sized
from ._region import Target

if TYPE_CHECKING:
    from ._communicator import Communicator


class Team(Target, HasPort):
    """One member's handle on a team, from `Communicator.team` or `Coll.register`.

    All members must close it.
    """

    _info: Any
    _ranks: tuple[int, ...]

    @classmethod
    def _wrap(
        cls,
        comm: "Communicator",
        pointer: int,
        ranks: Sequence[int],
        tensor: _tensor.Tensor,
        span: _tensor.Span,
    ) -> "Team":
        self = cls.__new__(cls)
        root = comm._handle
        handle = Handle(
            "team",
            pointer,
            root,
            lambda team: _destroy(root, team),
            (tensor, span),
            lib.ferry_team_port_of(pointer),
        )
        self._set_up(comm, handle, lib.ferry_team_ref(pointer), span)
        self._ranks, self._info = tuple(ranks), _library.TeamInfo()
        lib.ferry_team_query_sized(pointer, *sized(self._info))
        return self

    @property
    def ranks(self) -> tuple[int, ...]:
        """The rank of each member."""
        return self._ranks

    @property
    def member(self) -> int:
        """This rank's number in the team."""
        return int(self._info.member)

    @property
    def size(self) -> int:
        """The number of members."""
        return int(self._info.size)

    @property
    def is_mapped(self) -> bool:
        """Whether every member can load and store every buffer, which the calls on `port` need."""
        return bool(self._info.is_mapped)

    @property
    def has_multicast(self) -> bool:
        """Whether NVLink multicast joins the buffers."""
        return bool(self._info.multicast)

    @property
    def reason(self) -> str:
        """Why the team is not mapped, or has no multicast."""
        return str(self._info.reason.decode(errors="replace"))

    def channel(
        self,
        *,
        poster: Side = "auto",
        waiter: Side = "auto",
        transport: str | None = None,
        connection: int = 0,
        nic: str | None = None,
    ) -> Channel:
        """Opens a channel on which one put, add or signal goes to every member, including this one."""
        options = _channel.options(poster, waiter, transport, connection, nic)

        def open_on(team: int) -> Handle:
            pointer = create(lib.ferry_team_channel_open_sized, team, *sized(options))
            return _channel.handle_of(pointer, self._handle)

        channel = Channel._wrap(self._comm, self._handle.block(open_on), None, options)
        channel._members = self._ranks
        return channel

    def check(self) -> None:
        """Raises an error if a member has exited or aborted."""
        self._handle.call(lib.ferry_team_status)

    def __repr__(self) -> str:
        return f"<ferry.Team of ranks {list(self._ranks)}>"


def _destroy(root: Handle, team: int) -> None:
    """A collective finds a team by its memory, so those that are under way may be using this one."""
    lib.ferry_team_retire(team)
    for coll in root.children.copy():
        if coll.kind == "coll":
            for call in coll.calls.copy():
                while call in coll.calls:
                    time.sleep(0.001)
    if root.context:
        root.context.synchronize()
    lib.ferry_team_destroy(team)
