"""Moves data between CPU ranks through `import ferry`, over each transport."""

import ferry
from ranks import main, need, on_ranks, raises

numpy = need("numpy")
equal = numpy.array_equal


def check_reductions(comm, coll):
    ranks = range(comm.size)
    for dtype in "bBhHiIlLefd":
        inputs = numpy.array([numpy.arange(7) % 3 + rank + 1 for rank in ranks], dtype)
        expected = {
            "sum": inputs.sum(0),
            "product": inputs.prod(0),
            "min": inputs.min(0),
            "max": inputs.max(0),
        }
        for op, result in {**expected, "average": inputs.sum(0) // comm.size}.items():
            out = numpy.zeros(7, dtype)
            coll.allreduce(inputs[comm.rank], out, op=op)
            assert equal(out, result), (dtype, op)
    large = numpy.full((512, 1024), comm.rank + 1, "float32")
    coll.allreduce(large)
    assert (large == 6).all()
    coll.allreduce(numpy.zeros(0))


def check_collectives(comm, coll):
    rank, everyone = comm.rank, numpy.arange(3 * 3 * 5).reshape(3, 3, 5)
    mine, part, whole = everyone[rank], numpy.zeros(5, int), numpy.zeros((3, 5), int)
    mine.flags.writeable = False
    coll.reduce(mine, whole if rank == 1 else None, root=1)
    assert rank != 1 or equal(whole, everyone.sum(0))
    coll.reduce_scatter(mine, part, op="max")
    assert equal(part, everyone[2, rank])
    coll.allgather(mine[0], whole)
    assert equal(whole, everyone[:, 0])
    coll.alltoall(mine, whole)
    assert equal(whole, everyone[:, rank])
    coll.alltoall(whole)
    assert equal(whole, mine)
    coll.gather(mine[1], whole if rank == 2 else None, root=2)
    assert rank != 2 or equal(whole, everyone[:, 1])
    coll.scatter(mine if rank == 0 else None, part)
    assert equal(part, everyone[0, rank])
    for data in (numpy.array([rank == 1]), numpy.array([rank * 1j])):
        coll.broadcast(data, root=1)
        assert data[0] in (True, 1j)
    text = b"read-only" if rank == 0 else bytearray(9)
    coll.broadcast(text)
    assert text == b"read-only"
    coll.barrier()
    coll.synchronize()


def check_transfers(comm, coll):
    after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    mine, theirs = numpy.full(1 << 19, comm.rank), numpy.zeros(1 << 19, int)
    coll.exchange(sends=[(mine, after)], recvs=[(theirs, before)])
    assert (theirs == before).all()
    note = bytearray(1)
    coll.send(bytes([comm.rank]), before)
    coll.recv(note, after)
    assert note[0] == after


def check_registered(comm, coll):
    data = numpy.asarray(comm.alloc(4096, numpy.float32))
    with coll.register(data) as team:
        assert comm.rank in team.ranks
        data[:] = comm.rank
        coll.allreduce(data)
    assert (data == 3).all()


def check_copies(comm):
    after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    out, back = comm.channel(after), comm.channel(before)
    for data in (numpy.zeros((4, 1 << 14), "uint64"), numpy.from_dlpack(comm.alloc((4, 1 << 14), "uint64"))):
        data[0], row = numpy.arange(1 << 14) + comm.rank, data[0].nbytes
        with comm.share(data) as region:
            assert region.tensor is data and region.nbytes == 4 * row
            out.put(region, dst_offset=row, nbytes=row, signal=True)
            back.wait()
            assert equal(data[1], numpy.arange(1 << 14) + before)
            fetched = numpy.zeros(8, "uint64")
            with comm.register(fetched) as local:
                out.get(local, region, src_offset=8)
                out.flush()
                assert equal(fetched, numpy.arange(1, 9) + after)
                out.get(local, region, nbytes=8, strides=(8, 8, 16))
                out.flush()
                assert equal(fetched, numpy.arange(0, 16, 2) + after)
            out.put(region, dst_offset=2 * row, nbytes=8, strides=(3, 16, 8), signal=True)
            back.wait()
            assert list(data[2, :5]) == [before, 0, before + 1, 0, before + 2]

            out.put_inline(region, 3 * row, -1, nbytes=2)
            out.add(region, 3 * row + 8, 5)
            out.signal_set(region, 3 * row + 16, 7)
            out.signal_word(region, 3 * row + 24, 2)
            back.word_wait(region, 3 * row + 24, 2)
            assert list(data[3, :4]) == [0xFFFF, 5, 7, 2]
            out.flush()
            comm.barrier()
    assert back.read() == 4 and not back.poll()
    with raises(TimeoutError, "rank"):
        back.wait(timeout=0.01)
    comm.barrier()
    out.signal()
    back.wait_until(5)
    assert back.poll()

    inbox = comm.register(bytearray(2))
    comm.send_bytes(inbox.export(), before)
    out.put(comm.import_region(comm.recv_bytes(after)), comm.register(bytearray(b"hi")), signal=True)
    back.wait()
    assert inbox.tensor == b"hi"
    out.flush()
    comm.barrier()
    out.close()
    with raises(ferry.ClosedError):
        back.wait()
    return back.transport


def check_teams(comm):
    data = numpy.asarray(comm.alloc(3, "int64"))
    with comm.team(data) as team:
        channel = team.channel()
        channel.put(
            team, comm.register(numpy.array([comm.rank + 1])), dst_offset=8 * team.member, signal=True
        )
        for member in range(team.size):
            channel.member(member).wait()
        assert list(data) == [1, 2, 3]
        channel.flush()
        team.check()
    assert channel.closed
    if comm.rank > 0:
        with comm.team(comm.alloc(64), [2, 1]) as team:
            assert (team.member, team.size, team.ranks) == (2 - comm.rank, 2, (2, 1))


def check_all(comm, transport):
    with comm, comm.coll() as coll:
        for check in (check_reductions, check_collectives, check_transfers, check_registered):
            check(comm, coll)
        assert check_copies(comm) == transport
        check_teams(comm)
        assert comm.allgather_bytes(b"x" * comm.rank) == [b"", b"x", b"xx"]
        comm.send_bytes(b"y" * 100_000, comm.rank - 1 if comm.rank else 2, tag=7)
        assert comm.recv_bytes((comm.rank + 1) % 3, tag=7) == b"y" * 100_000


@on_ranks(3, FERRY_GPU="none")
def test_on_default_settings(comm):
    check_all(comm, "shm")


@on_ranks(3, FERRY_GPU="none", FERRY_TRANSPORT="tcp", FERRY_ISLAND_SIZE="1")
def test_over_tcp(comm):
    check_all(comm, "tcp")


@on_ranks(2, FERRY_GPU="none")
def test_ports_are_arguments_for_cupy_and_for_triton(comm):
    import ctypes

    region = comm.share(comm.alloc(64))
    channel = comm.channel(1 - comm.rank)
    owners = {
        "ferry_port": channel,
        "ferry_memory_port": comm.memory_channel(1 - comm.rank, region),
        "ferry_port_table": comm.port_table([channel]),
        "ferry_team_port": comm.team(comm.alloc(64)),
    }
    ports = [owner.port for owner in owners.values()]
    for name, port in zip(owners, ports, strict=True):
        assert (
            isinstance(port, numpy.ndarray) and port.size == 1 and port.dtype == name and name in repr(port)
        )
        by_value = ctypes.string_at(port.__array_interface__["data"][0], port.itemsize)
        assert any(by_value) and by_value == bytes(port) == ctypes.string_at(port.data_ptr(), port.itemsize)
    assert type(region.ref) is int
    comm.close()
    for port in ports:
        with raises(ferry.ArgumentError, "closed"):
            port.data_ptr()
        with raises(ferry.ArgumentError, "closed"):
            print(port.__array_interface__)


@on_ranks(2, FERRY_GPU="none")
def test_ranks_that_disagree_are_told(comm):
    with raises(ferry.MismatchError), comm.coll() as coll:
        coll.allreduce(numpy.zeros(4 + comm.rank))


main(globals())
