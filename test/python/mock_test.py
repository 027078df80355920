"""The package's GPU paths on the mock CUDA driver, which checks each call and runs none of the kernels."""

import ctypes
import sys
import threading
import time
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

import ferry
from ferry import _native
from ranks import main, on_ranks, raises

mock = ctypes.CDLL("libcuda.so.1")
mock.mock_last_stream.restype = c_uint64


def driver(name, version, *arguments, prototype=ctypes.CFUNCTYPE):
    address = c_void_p()
    mock.cuGetProcAddress_v2(name.encode(), byref(address), version, c_uint64(0), None)
    assert prototype(ctypes.c_int)(address.value)(*arguments) == 0, name


class Stream:
    def __init__(self):
        pointer, id = c_void_p(), c_uint64()
        driver("cuStreamCreate", 2000, byref(pointer), 1)
        driver("cuStreamGetId", 12000, pointer, byref(id))
        self.ptr, self.id = pointer.value, id.value

    def __cuda_stream__(self):
        return 0, self.ptr

    def has_last_kernel(self):
        return mock.mock_last_stream() == self.id


class ByDLPack:
    def __init__(self, buffer):
        self.buffer, self.__dlpack_device__ = buffer, buffer.__dlpack_device__

    def __dlpack__(self, stream):
        self.stream = stream
        return self.buffer.__dlpack__()


class CupyArray:
    def __init__(self, buffer, gpu=0):
        self.buffer, self.nbytes, self.dtype = buffer, buffer.nbytes, buffer.dtype
        self.flags = SimpleNamespace(c_contiguous=True)
        self.data = SimpleNamespace(ptr=buffer.data_ptr(), device_id=gpu)


def pretend(cupys, torchs):
    """Stands in for the two libraries, with these current streams."""
    cuda = SimpleNamespace(get_current_stream=lambda gpu: SimpleNamespace(ptr=cupys))
    sys.modules["cupy"] = SimpleNamespace(ndarray=CupyArray, cuda=cuda)
    native = SimpleNamespace(_cuda_getCurrentRawStream=lambda gpu: torchs)
    sys.modules["torch"] = SimpleNamespace(_C=native, cuda=SimpleNamespace(is_initialized=lambda: True))


@on_ranks(1)
def test_calls_go_on_the_right_stream(comm):
    mock.mock_skip_kernels()
    first, second = Stream(), Stream()  # this thread has been given the communicator's context
    coll, channel, buffer = comm.coll(), comm.channel(0), comm.alloc(64, "float32")
    array, foreign, region = CupyArray(buffer), ByDLPack(buffer), comm.share(buffer)
    for stream, named in (
        (first, first),
        (second, SimpleNamespace(ptr=second.ptr, wait_event=None)),
        (first, SimpleNamespace(cuda_stream=first.ptr)),
        (second, SimpleNamespace(__cuda_stream__=(0, second.ptr))),
    ):
        channel.put(region, dst_offset=8, nbytes=8, signal=True, stream=named)
        assert stream.has_last_kernel()
    out = comm.alloc(64, "float32")
    coll.allreduce(foreign, out)
    assert foreign.stream == 1 and not second.has_last_kernel()
    pretend(first.ptr, 0)
    channel.wait()
    assert first.has_last_kernel()
    pretend(0, second.ptr)
    coll.allreduce(foreign, out)
    assert second.has_last_kernel() and foreign.stream == second.ptr
    pretend(first.ptr, second.ptr)
    coll.allreduce(array, out)
    assert first.has_last_kernel()
    with raises(ferry.ArgumentError, "different current streams"):
        coll.barrier()
    with raises(ferry.ArgumentError, "not the address"):
        coll.barrier(stream=SimpleNamespace(cuda_stream=7))
    for made_up in (-1, 7, 12345678):
        with raises(ferry.ArgumentError, "bare address"):
            channel.signal(stream=made_up)
    with raises(TypeError, "must be a CUDA stream"):
        coll.barrier(stream=array.data)  # which has a `ptr`
    coll.barrier(stream=0)
    with raises(ferry.ArgumentError, "wrong device: GPU 1"):
        coll.allreduce(CupyArray(buffer, gpu=1))
    with raises(ferry.ArgumentError, "wrong device: GPU 0"):
        comm.coll("host").allreduce(buffer)
    with raises(ferry.PortError):
        channel.poll()
    coll.synchronize(first)
    comm.close()


@on_ranks(1)
def test_memory_outlasts_queued_work(comm):
    mock.mock_skip_kernels()
    stream, coll, out = Stream(), comm.coll(), comm.alloc(64)
    tensor, pooled = ByDLPack(comm.alloc(64)), ByDLPack(comm.alloc(64))
    region, buffer = comm.register(pooled), comm.alloc(64)
    alive = [weakref.ref(tensor), weakref.ref(pooled)]
    mock.mock_hold_streams(True)
    driver("cuMemsetD8Async", 3020, c_void_p(out.data_ptr()), 0, c_size_t(1), c_void_p(stream.ptr))
    coll.allreduce(tensor, out, stream=stream)
    del tensor, pooled
    coll.barrier(stream=stream)
    unmaps = mock.mock_count(b"cuMemUnmap")
    closers = [threading.Thread(target=each.close) for each in (region, buffer)]
    for closer in closers:
        closer.start()
    time.sleep(0.1)
    assert all(each() for each in alive) and mock.mock_count(b"cuMemUnmap") == unmaps
    mock.mock_hold_streams(False)
    for closer in closers:
        closer.join()
    coll.synchronize(stream)
    assert not any(each() for each in alive) and mock.mock_count(b"cuMemUnmap") == unmaps + 3


@on_ranks(2, MOCK_GPUS="2")
def test_ports_and_buffers_are_on_the_ranks_gpu(comm):
    buffer = comm.alloc((2, 4), "int32")
    assert comm.gpu == buffer.gpu == comm.rank and buffer.__dlpack_device__() == (2, comm.rank)
    assert buffer.__cuda_array_interface__["data"] == (buffer.data_ptr(), False)
    with raises(BufferError):
        memoryview(buffer)
    comm.share(SimpleNamespace(__cuda_array_interface__=buffer.__cuda_array_interface__))
    channel, stream = comm.channel(1 - comm.rank), Stream()
    for port in (channel.port, comm.port_table([channel]).port, comm.team(comm.alloc(64)).port):
        copy = ctypes.create_string_buffer(len(bytes(port)))
        driver(
            "cuMemcpyAsync", 4000, copy, c_void_p(port.data_ptr()), c_size_t(len(copy)), c_void_p(stream.ptr)
        )
        driver("cuStreamSynchronize", 2000, c_void_p(stream.ptr))
        assert copy.raw == bytes(port)
    comm.coll()
    comm.suspend()
    comm.resume()
    with comm.split(0) as child:
        assert child.gpu == comm.gpu
    comm.close()


def watch(comm, coll, timeout):
    """As the PyTorch backend does."""
    watchdog = _native.Watchdog(comm.gpu, timeout, 0.2)
    comm._handle.be_watched(watchdog, _native.COMM)
    coll._handle.be_watched(watchdog, _native.COLL)
    return watchdog


def hold_the_gil_in_the_driver(buffer):
    stream = c_void_p(Stream().ptr)
    mock.mock_hold_streams(True)
    driver("cuMemsetD8Async", 3020, c_void_p(buffer.data_ptr()), 0, c_size_t(1), stream)
    driver("cuStreamSynchronize", 2000, stream, prototype=ctypes.PYFUNCTYPE)


@on_ranks(1, statuses=[1], says="has failed, and holds its stream until an abort: cuLaunchKernel")
def test_the_watchdog_needs_no_gil_for_a_failure(comm):
    mock.mock_skip_kernels()
    coll, buffer, out = comm.coll(), comm.alloc(64), comm.alloc(64)
    mock.mock_fail(b"cuLaunchKernel", 0)
    with raises(ferry.Error):
        coll.allreduce(buffer, out)
    watch(comm, coll, 100)
    hold_the_gil_in_the_driver(buffer)


@on_ranks(2, statuses=[1, 0], says="timed out after 0.3 s, says the hang report", MOCK_GPUS="2")
def test_the_watchdog_needs_no_gil_for_a_timeout(comm):
    coll, buffer = comm.coll(), comm.alloc(64)
    if comm.rank == 1:
        with raises(ferry.PeerGoneError):
            comm.recv_bytes(0)
        return comm.abort()
    threading.Thread(target=comm.recv_bytes, args=(1,)).start()
    while "rank 0 has waited" not in comm.hang_report():
        time.sleep(0.01)
    watch(comm, coll, 0.3)
    hold_the_gil_in_the_driver(buffer)


@on_ranks(1)
def test_the_watchdog_spares_a_healthy_program_and_what_has_been_freed(comm):
    watchdog = watch(comm, comm.coll(), 0.1)
    ctypes.PyDLL(None).usleep(500_000)
    assert not watchdog.failure
    watchdog.is_ending = True  # the close may wait for longer than that timeout
    comm.close()
    watchdog.fail("it would abort the communicator now")
    time.sleep(0.2)


main(globals())
