"""Moves data between CPU ranks through `import ferry`."""

from array import array

from ranks import main, on_ranks


@on_ranks(2, FERRY_GPU="none")
def test_a_put_and_an_allreduce(comm):
    with comm:
        peer, data = 1 - comm.rank, array("i", [comm.rank + 1, 0])
        region, channel = comm.share(data), comm.channel(peer)
        channel.put(region, to_offset=4, nbytes=4, signal=True)
        channel.wait()
        channel.flush()
        assert data[1] == peer + 1 and len(bytes(channel.port)) == 184
        comm.coll().allreduce(data)
        assert list(data) == [3, 3]
        assert memoryview(comm.alloc((2, 3), "float32")).shape == (2, 3)


main(globals())
