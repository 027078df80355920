"""Bad input raises an error that says so, and leaves the objects usable. One rank is enough for that."""

import copy
import ctypes
import gc
import mmap
import pickle
import weakref

import ferry
from ferry import ArgumentError
from ranks import main, need, raises

numpy = need("numpy")


class ByDLPack:
    """A tensor that has DLPack and nothing else."""

    def __init__(self, array, device=None):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = (lambda: device) if device else array.__dlpack_device__


class ByOldDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = lambda: array.__dlpack__(), array.__dlpack_device__


class OnGpu:
    __cuda_array_interface__ = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (4096, False)}


def start():
    return ferry.Communicator(gpu=None)


def test_tensors_come_in_by_dlpack():
    with start() as comm:
        coll, data, out = comm.coll(), numpy.arange(6.0).reshape(2, 3), numpy.zeros((3, 6))
        coll.allreduce(ByDLPack(data), ByDLPack(out[0]))
        coll.allreduce(ByOldDLPack(data), ByOldDLPack(out[2:]))
        assert out.tolist() == [[0, 1, 2, 3, 4, 5], [0] * 6, [0, 1, 2, 3, 4, 5]]


def test_bad_tensors():
    data, frozen = numpy.zeros((4, 4)), numpy.zeros(4)
    frozen.flags.writeable = False
    refused = [
        (data.T, "not contiguous"),
        (data[0, ::-1], "not contiguous"),
        (ByDLPack(data[:, 0]), "not contiguous"),
        (ByDLPack(data, (2, 0)), "wrong device"),
        (ByDLPack(data, (10, 0)), "device"),
        (OnGpu(), "wrong device"),
        (frozen, "read-only"),
        (b"text", "read-only"),
        (mmap.mmap(-1, 4096, prot=mmap.PROT_READ), "read-only"),
        (numpy.array([None]), "objects"),
        (numpy.zeros(1, [("a", "i8"), ("b", "O")]), "objects"),
        ((ctypes.c_char_p * 2)(), "pointers"),
        (numpy.zeros(1, "datetime64[s]"), "type"),
    ]
    with start() as comm:
        coll = comm.coll()
        for call in (
            coll.allreduce,
            comm.share,
            comm.register,
            comm.team,
            coll.register,
            lambda x: coll.recv(x, 0),
        ):
            for tensor, words in refused:
                with raises(ArgumentError, words):
                    call(tensor)
            with raises(TypeError, "list is not a tensor"):
                call([1, 2])
        for dtype in ("bool", "complex64", ">f4", "U2", "longdouble"):
            with raises(ArgumentError, "unknown"):
                coll.allreduce(numpy.zeros(4, dtype))
        with raises(ArgumentError, "unknown"):
            coll.broadcast(numpy.zeros(4, "U2"))
        with raises(ArgumentError, "must have 16"):
            coll.allgather(data, data[0])
        with raises(ArgumentError, "out has float32"):
            coll.allreduce(data, data.astype("float32"))
        with raises(ArgumentError, "overlap"):
            coll.allreduce(data[:2], data[1:3])
        with raises(ArgumentError, "allowed: sum"):
            coll.allreduce(data, op="xor")
        with raises(ArgumentError, "no stream"):
            coll.allreduce(data, stream=12345678)
        coll.allreduce(data)


def test_hostile_numbers():
    with start() as comm:
        coll, channel, region = comm.coll(), comm.channel(0), comm.share(bytearray(64))
        calls = [
            comm.alloc,
            comm.channel,
            comm.rank_info,
            comm.recv_bytes,
            lambda n: comm.alloc((n, n)),
            lambda n: comm.channel(0, tag=n),
            lambda n: comm.team(bytearray(16), [n]),
            lambda n: comm.shrink([n]),
            lambda n: comm.split(n),
            lambda n: coll.broadcast(bytearray(1), root=n),
            lambda n: coll.send(b"x", n),
            lambda n: channel.put(region, nbytes=n),
            lambda n: channel.put(region, dst_offset=n, nbytes=1),
            lambda n: channel.get(region, src_offset=n, nbytes=1),
            lambda n: channel.put(region, nbytes=1, strides=(n, 1, 1)),
            lambda n: channel.put(region, nbytes=1, strides=(2, n, 1)),
            lambda n: channel.put_inline(region, n, 1),
            lambda n: channel.add(region, n, 1),
            lambda n: channel.word_wait(region, n, 1),
            channel.wait,
            channel.member,
        ]
        for call in calls:
            for value in (-1, 2**63, 2**64, 2**64 + 1, 2**200):
                with raises(ArgumentError):
                    call(value)
            with raises(TypeError, "integer"):
                call(1.5)
        for wrong in ({"dst_offset": 1}, {"nbytes": 65}, {"src_offset": 65}):
            with raises(ArgumentError, "outside the 64 bytes"):
                channel.put(region, **wrong)
        with raises(ArgumentError, "aligned"):
            channel.word_wait(region, 3, 0)
        with raises(ArgumentError, "timeout"):
            channel.wait(timeout=float("nan"))
        with raises(ArgumentError, "unknown"):
            comm.alloc(1, "float7")
        with raises(ArgumentError):
            comm.import_region(b"\xff" * 64)
        with raises(ArgumentError, "must have 64"):
            comm.import_region(b"short")
        with raises(TypeError, "Region"):
            channel.put(bytearray(8))
        with start() as other, raises(ArgumentError, "another communicator"):
            other.channel(0).put(region)
        channel.put(region, dst_offset=8, nbytes=8, signal=True)
        channel.wait()


def test_bad_settings():
    with raises(ArgumentError, "FERRY_TIMEOUT_MS"):
        ferry.Communicator(timeout=5)
    with raises(ArgumentError, "FERRY_FIFO_SIZE"):
        ferry.Communicator(fifo_size=3)
    with raises(ArgumentError, "must have 128"):
        ferry.Communicator.from_id(b"", 0, 1)
    with raises(ArgumentError, "damaged"):
        ferry.Communicator.from_id(bytes(128), 0, 1)
    with raises(ArgumentError, "torch.distributed"):
        ferry.Communicator.from_torch()
    with ferry.Communicator(gpu=None, timeout_ms=None, counters=True, transport="shm") as comm:
        assert (comm.rank, comm.size, comm.gpu, comm.rank_info().local_size) == (0, 1, None, 1)


def test_closed_objects_say_so_and_none_can_be_copied():
    comm = start()
    buffer, coll, channel = comm.alloc(64), comm.coll(), comm.channel(0)
    region, team, table = comm.share(buffer), comm.team(comm.alloc(64)), comm.port_table([channel])
    for each in (comm, buffer, coll, channel, region, team, table, channel.port):
        with raises(TypeError):
            pickle.dumps(each)
    for each in (comm, buffer, coll, channel, region, team, table):
        for duplicate in (copy.copy, copy.deepcopy):
            with raises(TypeError, "copied"):
                duplicate(each)
    for kind in (ferry.Buffer, ferry.Coll, ferry.Channel, ferry.Region, ferry.Team):
        with raises(TypeError, "comes from"):
            kind()
    region.close()
    with raises(ArgumentError, "the region is closed"):
        channel.put(region)
    buffer.close()
    with raises(ArgumentError, "the buffer is closed"):
        coll.allreduce(buffer)
    comm.close()
    calls = [
        comm.barrier,
        comm.coll,
        comm.hang_report,
        comm.suspend,
        comm.shrink,
        comm.__enter__,
        coll.barrier,
    ]
    calls += [coll.check, channel.signal, channel.poll, region.export, team.channel, lambda: table.port]
    for call in calls:
        with raises(ArgumentError, "is closed"):
            call()


def test_a_region_keeps_its_tensor_until_it_is_closed():
    with start() as comm:
        data, growing = numpy.zeros(8), bytearray(8)
        region, alive = comm.share(data), weakref.ref(data)
        del data
        comm.register(growing)
        gc.collect()
        assert alive() is not None
        with raises(BufferError):
            growing.extend(b"more")
        region.close()
        assert alive() is None
    growing.extend(b"more")


def test_exported_memory_outlives_every_close():
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count("ferry")

    exports = [numpy.asarray, numpy.from_dlpack, memoryview, numpy.frombuffer]
    exports += [lambda buffer: numpy.from_dlpack(ByOldDLPack(buffer))]
    with start() as comm:
        half = comm.alloc((2, 3), "float16")
        assert (numpy.asarray(half).shape, numpy.asarray(half).dtype) == ((2, 3), "float16")
        buffers = [comm.alloc(1 << 16, "float64") for _ in exports]
        for buffer in buffers:
            comm.coll().allreduce(numpy.full(1 << 16, 2.5), buffer)
        views = [export(buffer) for export, buffer in zip(exports, buffers, strict=True)]
        unused = buffers[0].__dlpack__()
    for buffer in buffers:
        buffer.close()
    assert all(view[-1] == 2.5 for view in views)
    del buffers, buffer
    assert all(view[-1] == 2.5 for view in views)
    before = mappings()
    del views, unused
    assert mappings() == before - len(exports)


main(globals())
