"""Ctrl-C, closes, forks and exits: none may crash the interpreter, and none may hang."""

import contextlib
import gc
import itertools
import linecache
import os
import random
import re
import signal
import sys
import threading
import time
import warnings
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ferry
from ranks import DEADLINE, main, on_ranks, raises

os.environ["FERRY_GPU"] = "none"

# Each sets something up on both ranks, and returns a call that blocks until the other rank makes its own.
BLOCKING = {
    "barrier": lambda comm: comm.barrier,
    "message": lambda comm: lambda: comm.recv_bytes(1),
    "share": lambda comm: lambda: comm.share(bytearray(8)),
    "wait": lambda comm: comm.channel(1 - comm.rank).wait,
    "collective": lambda comm: comm.coll().barrier,
    "large collective": lambda comm: lambda coll=comm.coll(): coll.allreduce(bytearray(1 << 22)),  # noqa: B008
    "receive": lambda comm: lambda coll=comm.coll(): coll.recv(bytearray(8), 1),  # noqa: B008
}


# The package's lines that block. A thread that stays at some other line may only be waiting for a core.
WAITS = re.compile(r"\.acquire\(timeout=SIGNAL_PERIOD|_native\.post|function\(handle\.root")


def await_blocked(thread):
    while True:
        time.sleep(0.01)
        frame = sys._current_frames()[thread.ident]
        if WAITS.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)):
            return


def interrupt_when_blocked():
    def interrupt():
        await_blocked(threading.main_thread())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()


def each_blocking_call(world, calls=BLOCKING, **settings):
    """Yields a communicator and a call on rank 0, which rank 1 never joins."""
    for prepare in calls.values():
        comm = world.split(0, **settings)
        call = prepare(comm)
        world.barrier()  # or an abort could fail the peer's set-up
        if world.rank == 0:
            yield comm, call
        world.barrier()
        comm.abort()
        comm.close()


@on_ranks(4)
def test_ranks_that_close_their_channels_and_leave_warn_of_nothing(world):
    for _ in range(40):
        with world.split(0) as comm:
            channels = [comm.channel(peer) for peer in range(comm.size) if peer != comm.rank]
            comm.barrier()
            for channel in channels:
                channel.close()
    world.close()
    assert "has exited" not in Path("/proc/self/fd/2").read_text()


@on_ranks(2)
def test_ctrl_c_ends_each_blocking_call(world):
    closes = {
        "close": lambda comm: comm.coll() and comm.close,
        "team": lambda comm: comm.team(comm.alloc(8)).close,
    }
    compared = {"collective": BLOCKING["collective"]}
    for calls, settings in ((BLOCKING | closes, {}), (compared, {"check_calls": True})):
        for comm, call in each_blocking_call(world, calls, **settings):
            with raises(KeyboardInterrupt):
                interrupt_when_blocked()
                call()
            with raises(ferry.Error):
                comm.barrier()


@on_ranks(1)
def test_ctrl_c_ends_a_start(comm):
    comm.close()
    with raises(KeyboardInterrupt):
        interrupt_when_blocked()
        ferry.Communicator.from_id(ferry.create_id(), 0, 2)
    os.environ.update(RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID=str(os.getpid()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(os.getpid() % 60000 + 1))
    with raises(KeyboardInterrupt):
        interrupt_when_blocked()
        ferry.Communicator()


@on_ranks(2)
def test_a_handler_that_returns_runs_during_the_call_and_keeps_the_communicator(world):
    def handle(*_):
        assert "rank 0" in comm.hang_report()
        if is_in_collective:
            with raises(ferry.ArgumentError, "signal handler"):
                coll.barrier()
        world.send_bytes(b"go on", 1)

    signal.signal(signal.SIGINT, handle)
    comm = world.split(0)
    coll, channel = comm.coll(), comm.channel(1 - comm.rank)
    for call, answer in (
        (comm.barrier, comm.barrier),
        (coll.barrier, coll.barrier),
        (channel.wait, channel.signal),
    ):
        is_in_collective = call == coll.barrier
        if comm.rank == 0:
            interrupt_when_blocked()
            call()
        else:
            world.recv_bytes(0)
            answer()
    comm.barrier()


@on_ranks(2)
def test_a_handler_may_close_what_it_has_interrupted(world):
    for comm, call in each_blocking_call(world, {"collective": BLOCKING["collective"]}):
        signal.signal(signal.SIGINT, lambda *_, comm=comm: comm.close() or sys.exit())
        with raises(SystemExit):
            interrupt_when_blocked()
            call()
        assert comm.closed


@on_ranks(2)
def test_a_handler_may_close_a_team_that_the_interrupted_call_could_be_using(world):
    comm = world.split(0)
    coll, team = comm.coll(), comm.team(comm.alloc(8))
    if comm.rank == 0:
        signal.signal(signal.SIGINT, lambda *_: team.close() or world.send_bytes(b"go on", 1))
        interrupt_when_blocked()
    else:
        world.recv_bytes(0)
    coll.barrier()
    team.close()
    comm.close()


@on_ranks(2)
def test_a_handlers_forked_child_leaves_the_interrupted_call(world):
    def fork(*_):
        if child := os.fork():
            statuses.append(os.waitpid(child, 0)[1])
            world.send_bytes(b"go on", 1)

    signal.signal(signal.SIGINT, fork)
    comm, statuses, id = world.split(0), [], world.allgather_bytes(ferry.create_id())[0]
    coll, channel = comm.coll(), comm.channel(1 - comm.rank)

    def start():
        ferry.Communicator.from_id(id, comm.rank, 2).close()

    for call in (comm.barrier, coll.barrier, channel.signal if comm.rank else channel.wait, start):
        if comm.rank == 0:
            interrupt_when_blocked()
        else:
            world.recv_bytes(0)
        try:
            call()
        except ferry.ArgumentError as error:
            os._exit("after a fork" not in str(error))
    assert statuses == ([] if comm.rank else [0] * 4)
    comm.close()


@on_ranks(2)
def test_a_close_ends_other_threads_calls(world):
    comms = [world.split(0) for _ in BLOCKING]
    calls = [prepare(comm) for prepare, comm in zip(BLOCKING.values(), comms, strict=True)]
    world.barrier()
    if world.rank == 0:
        ends = []

        def keep_end(call):
            with raises((ferry.AbortedError, ferry.ArgumentError)):
                call()
            ends.append(call)

        threads = [threading.Thread(target=keep_end, args=[call]) for call in calls]
        for thread in threads:
            thread.start()
        for thread in threads[-3:]:  # the close of a coll that is in no call would wait for the peer's
            await_blocked(thread)
        with ThreadPoolExecutor(len(comms)) as pool:
            list(pool.map(ferry.Communicator.close, comms))
        for thread in threads:
            thread.join()
        assert len(ends) == len(calls)
    world.barrier()


def make_everything():
    comm = ferry.Communicator()
    buffer, coll, channel = comm.alloc(4096), comm.coll(), comm.channel(0)
    region, team = comm.share(buffer), comm.team(comm.alloc(4096))
    to_all = team.channel()
    member = to_all.member(0)
    objects = [comm, buffer, coll, channel, region, team, to_all, member, coll.register(buffer)]
    objects += [comm.memory_channel(0, region), comm.port_table([channel])]
    calls = [
        lambda: coll.allreduce(buffer),
        lambda: channel.put(region, dst_offset=8, nbytes=8, signal=True),
        lambda: channel.word_wait(region, 0, 0),
        lambda: to_all.put(team, region, signal=True),
        lambda: comm.register(buffer).close(),
        member.poll,
        comm.barrier,
        comm.hang_report,
    ]
    return objects, calls


@on_ranks(1)
def test_closes_in_any_order_while_threads_make_calls(_):
    def keep_calling(calls):
        while calls:
            for call in calls.copy():
                try:
                    call()
                except ferry.Error:
                    calls.remove(call)
            time.sleep(0.0002)

    with ThreadPoolExecutor(6) as pool:
        for seed in range(20):
            objects, calls = make_everything()
            random.Random(seed).shuffle(objects)
            callers = [pool.submit(keep_calling, calls[start::2]) for start in (0, 1)]
            list(pool.map(lambda each: each.close(), objects * 2))
            assert all(each.closed for each in objects) and not any(caller.result() for caller in callers)


@on_ranks(2)
def test_a_communicators_close_suits_any_order_of_the_peers_closes(world):
    for order in itertools.permutations(range(3)):
        comm = world.split(0)
        region = comm.share(comm.alloc(8))
        comm.memory_channel(1 - comm.rank, region)
        objects = [region, comm.coll(), comm.team(comm.alloc(8))]
        for index in order if comm.rank == 1 else ():
            objects[index].close()
        comm.close()


@on_ranks(1)
def test_a_dropped_communicator_is_closed_even_in_a_cycle(_):
    class Owner:
        def __del__(self):
            self.objects[3].close()

    owner = Owner()
    owner.objects, owner.itself, data = make_everything()[0], owner, array("b", [0])
    owner.objects[0].register(data)
    alive = weakref.ref(data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del owner, data
        gc.collect()
    assert "not closed" in str(caught[0].message)
    while alive() is not None:
        time.sleep(0.01)


@on_ranks(2)
def test_a_forked_child_is_refused_and_leaves_the_parent_alone(comm):
    buffer, coll, channel = comm.alloc(8), comm.coll(), comm.channel(1 - comm.rank)
    region = comm.share(buffer)
    child = os.fork()
    if child == 0:
        for call in (
            comm.barrier,
            comm.abort,
            coll.barrier,
            channel.signal,
            region.export,
            lambda: channel.port,
        ):
            with raises(ferry.ArgumentError, "fork"):
                call()
        region.close()
        with ferry.Communicator() as own:
            own.coll().allreduce(buffer)
        return
    assert os.waitpid(child, 0)[1] == 0
    coll.barrier()


def leave_while_the_peer_waits(comm, leave):
    """The peer's barrier is no part of the teardown, so it would wait for the whole deadline."""
    coll, team = comm.coll(), comm.team(comm.alloc(8))
    comm.barrier()
    if comm.rank == 0:
        leave(comm, coll, team)
    with raises(ferry.PeerGoneError):
        comm.recv_bytes(0)


@on_ranks(2, statuses=[1, 0])
def test_an_uncaught_exception_does_not_hang(comm):
    leave_while_the_peer_waits(comm, lambda *_: 1 / 0)


@on_ranks(2, statuses=[3, 0], says="its close at exit took over 5 s")
def test_an_exit_status_does_not_hang(comm):
    leave_while_the_peer_waits(comm, lambda *_: sys.exit(3))


@on_ranks(2, statuses=[4, 0])
def test_an_exception_in_with_blocks_does_not_hang(comm):
    def leave(comm, coll, team):
        with contextlib.suppress(KeyError), comm, coll, team:
            raise KeyError
        sys.exit(4)

    leave_while_the_peer_waits(comm, leave)


@on_ranks(2)
def test_a_close_in_a_finally_clause_does_not_hang(comm):
    comm.team(comm.alloc(8))
    comm.barrier()
    with raises(KeyError if comm.rank == 0 else ferry.PeerGoneError):
        try:
            if comm.rank == 0:
                raise KeyError
            comm.recv_bytes(0)
        finally:
            comm.close()


@on_ranks(2)
def test_an_exit_completes_what_was_posted(comm):
    ferry._handle.EXIT_GRACE = DEADLINE  # for a peer that gets no core
    data = bytearray([comm.rank]) * (1 << 22)
    region, channel = comm.share(data), comm.channel(1 - comm.rank, transport="tcp")
    if comm.rank == 1:
        channel.put(region, signal=True)
    else:
        channel.wait()
        assert data.count(1) == len(data)


@on_ranks(2)
def test_an_exit_with_daemon_threads_in_calls_and_memory_exported(world):
    comms = [world.split(0) for _ in BLOCKING]
    calls = [prepare(comm) for prepare, comm in zip(BLOCKING.values(), comms, strict=True)]
    sys.kept = world.alloc(8).__dlpack__(), memoryview(world.alloc(8)), make_everything(), comms
    world.barrier()

    def call_for_ever(call):
        while True:
            with contextlib.suppress(ferry.Error):
                call()
            time.sleep(0.001)

    if world.rank == 0:
        for call in calls + sys.kept[2][1]:
            threading.Thread(target=call_for_ever, args=[call], daemon=True).start()
        time.sleep(0.1)
    else:
        with raises(ferry.PeerGoneError):
            comms[0].recv_bytes(0)


main(globals(), at_once=6)
