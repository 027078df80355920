"""The ways to make a communicator, and to make one from another."""

import os
import socket
import sys
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor, wait

import ferry
from programs import run
from ranks import main, on_ranks, raises
from reports import mpirun

os.environ.update(FERRY_GPU="none", FERRY_SOCKET_IFNAME="lo")


def sum_of_ranks(comm):
    with comm.coll() as coll:
        total = array("i", [comm.rank])
        coll.allreduce(total)
        return total[0]


def test_from_the_launcher():
    program = (
        "import ferry; comm = ferry.Communicator(); assert len(comm.allgather_bytes(b'')) == comm.size == 2"
    )
    run(*mpirun(2), sys.executable, "-B", "-c", program)


@on_ranks(2)
def test_from_an_allgather_and_from_mpi(comm):
    class World:  # the three methods that mpi4py's communicators have
        Get_rank, Get_size = staticmethod(lambda: comm.rank), staticmethod(lambda: comm.size)

        def allgather(self, mine):
            assert threading.current_thread() is threading.main_thread()
            return comm.allgather_bytes(mine)

    with ferry.Communicator.from_mpi(World()) as second:
        assert second.rank == comm.rank and sum_of_ranks(second) == 1
    with raises(ZeroDivisionError):
        ferry.Communicator.from_allgather(lambda mine: 1 / 0, comm.rank, 2)
    with raises(ferry.ArgumentError, "each of 2 ranks"):
        ferry.Communicator.from_allgather(lambda mine: [mine], comm.rank, 2)


def test_ranks_that_are_threads():
    def run_rank(rank):
        with ferry.Communicator.from_id(id, rank, 3) as comm:
            return sum_of_ranks(comm)

    id = ferry.create_id()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_rank, range(3))) == [3, 3, 3]


def test_from_an_address():
    def run_rank(rank):
        with ferry.Communicator.from_address(address, "sesame", rank, 2) as comm:
            return sum_of_ranks(comm)

    with socket.socket() as reserved, ThreadPoolExecutor(2) as pool:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))  # Ferry can listen there, and the port goes to nobody else
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert list(pool.map(run_rank, range(2))) == [1, 1]
        with raises(ferry.ArgumentError, "secret"):
            ferry.Communicator.from_address(address, "", 0, 2)
    with raises(ferry.ArgumentError, "address"):
        ferry.Communicator.from_address(None, "sesame", 0, 2)


def test_a_cancelled_grow_leaves_the_communicator_usable():
    with ferry.Communicator(secret="known to all") as comm, ThreadPoolExecutor(1) as pool:
        grow = pool.submit(comm.grow, 2, ferry.create_id(secret="known to all"))
        while not wait([grow], 0.01).done:
            comm.cancel_grow()
        with raises(ferry.AbortedError):
            grow.result()
        comm.check()
        assert sum_of_ranks(comm) == 0


@on_ranks(3, FERRY_SECRET="known to all")
def test_split_and_grow(comm):
    pair = comm.split(None if comm.rank == 2 else 5, -comm.rank, timeout_ms=100_000)
    id = comm.allgather_bytes(ferry.create_id() if comm.rank == 0 else b"")[0]
    if comm.rank == 2:
        assert pair is None
        grown = ferry.Communicator.from_id(id, 2, 3)
    else:
        assert (pair.rank, pair.size, pair.rank_info().parent_rank) == (1 - comm.rank, 2, comm.rank)
        grown = pair.grow(3, id if comm.rank == 0 else None, spin_us=10)
    assert sum_of_ranks(grown) == 3


@on_ranks(3, statuses=[0, 9, 0])
def test_shrink_after_a_death(comm):
    coll, data = comm.coll(), bytearray(8)
    comm.share(data)
    if comm.rank == 1:
        for peer in (0, 2):
            comm.recv_bytes(peer)
        os._exit(9)
    comm.send_bytes(b"ready", 1)
    with raises(ferry.PeerGoneError):
        coll.barrier()
    comm.abort()
    with raises(ferry.AbortedError):
        comm.check()
    with comm.shrink() as smaller:
        comm.close()
        data.clear()  # which fails unless the region has let it go
        assert smaller.size == 2 and sum_of_ranks(smaller) == 1


@on_ranks(2)
def test_suspend_and_resume(comm):
    coll = comm.coll()
    comm.suspend()
    with raises(ferry.ArgumentError, "suspended"):
        coll.barrier()
    assert not coll.closed
    comm.resume()
    coll.barrier()


main(globals())
