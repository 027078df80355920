"""ferry.ep against plain PyTorch, on CPU ranks and on a GPU if there is one."""

import copy
import ctypes
import importlib
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import ferry
import ferry.ep
import torch
import torch.distributed as dist
from ferry import _native
from ferry._library import lib
from ferry.ep import Buffer, _context, _streams
from ranks import raises

from .calls_test import same
from .jobs import CPU, DEVICES, GPU, alone, announce, await_announcement, me, start, together

MAX_TOKENS, HIDDEN, EXPERTS, TOP_K = 6, 640, 9, 3
KILLED = -signal.SIGKILL
FORMATS = [{"use_fp8": False}, {}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}]


def make_buffer(device, group=None, **options):
    size = Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, me.size, EXPERTS)
    if not isinstance(group, ferry.Communicator) and device == CPU:
        options["gpu"] = None
    return Buffer(group or me.gloo, 0, size, True, **options)


def on_each_device(**options):
    for device in DEVICES:
        with make_buffer(device, **options) as buffer:
            yield buffer, device


class Step:
    """All ranks' tokens in one step, and what this rank must get. Expert e multiplies by e + 1."""

    def __init__(self, seed, device, tokens=None, experts=EXPERTS, indices=None, masked=()):
        torch.manual_seed(seed)
        self.experts, self.local, self.masked = experts, -(-experts // me.size), masked
        self.all_x = torch.randn(me.size, MAX_TOKENS, HIDDEN).mul(10.0 ** (seed % 3)).bfloat16()
        self.all_indices = torch.randint(-1, experts, (me.size, MAX_TOKENS, TOP_K))
        if indices is not None:
            self.all_indices[:] = torch.tensor(indices)
        weights = torch.randn(me.size, MAX_TOKENS, TOP_K)
        self.tokens = tokens or torch.randint(0, MAX_TOKENS + 1, (me.size,)).tolist()
        mine = (each[me.rank, : self.tokens[me.rank]] for each in (self.all_x, self.all_indices, weights))
        self.x, self.indices, self.weights = (each.to(device, copy=True) for each in mine)
        self.factors = torch.arange(self.local).add(me.rank * self.local + 1).view(-1, 1, 1).to(device)

    def dispatch(self, buffer, **options):
        self.options = options = {"use_fp8": False} | options
        self.rows, self.counts, self.handle, *ends = buffer.low_latency_dispatch(
            self.x, self.indices, MAX_TOKENS, self.experts, **options
        )
        return ends

    def combine(self, buffer, **options):
        results = self.rows * self.factors
        self.out, *ends = buffer.low_latency_combine(
            results, self.indices, self.weights, self.handle, **options
        )
        return ends

    def check_dispatch(self):
        sources, ranges = (each.tolist() for each in self.handle[:2])
        assert self.handle[2:] == (MAX_TOKENS, HIDDEN, self.experts) and self.counts.dtype is torch.int32
        for place, count in enumerate(self.counts.tolist()):
            wanted = []
            for rank in range(me.size):
                chosen = (self.all_indices[rank, : self.tokens[rank]] == me.rank * self.local + place).any(1)
                tokens = [] if rank in self.masked else chosen.nonzero().flatten().tolist()
                assert ranges[place][rank] == len(wanted) << 32 | len(tokens)
                wanted += [(rank, token) for token in tokens]
            assert sources[place][:count] == [token for _, token in wanted] and count == len(wanted)
            x = self.all_x[[rank for rank, _ in wanted], [token for _, token in wanted]]
            if self.options["use_fp8"]:
                self.check_fp8(
                    x.float().unflatten(1, (-1, 128)), *(each[place, :count].cpu() for each in self.rows)
                )
            else:
                same(self.rows[place, :count], x)

    def check_fp8(self, x, rows, scales):
        assert rows.dtype is torch.float8_e4m3fn and self.rows[1].mT.is_contiguous()
        wanted = x.abs().amax(2).clamp(1e-4) / 448
        if self.options.get("round_scale"):
            wanted = wanted.log2().ceil().exp2()
        if self.options.get("use_ue8m0"):
            exponents = torch.stack([scales >> shift & 255 for shift in (0, 8, 16, 24)], 2).flatten(1)
            scales = (exponents[:, : HIDDEN // 128] - 127.0).exp2()
        torch.testing.assert_close(scales, wanted, rtol=1e-6, atol=0)
        torch.testing.assert_close(rows.float(), (x / scales[..., None]).flatten(1), rtol=2**-4, atol=2**-10)

    def check_combine(self):
        x, total = self.x.cpu(), torch.zeros(self.x.shape)
        for index, weight in zip(
            self.indices.cpu().T[..., None], self.weights.cpu().T[..., None], strict=True
        ):
            is_live = (index >= 0) & ~torch.isin(index // self.local, torch.tensor(self.masked))
            total += (x * (index + 1)).float() * weight * is_live
        same(self.out, total.bfloat16())

    def run(self, buffer):
        self.dispatch(buffer), self.combine(buffer)
        self.check_dispatch(), self.check_combine(), buffer.check()


def masks_of(buffer, device):
    buffer.low_latency_query_mask_buffer(masks := torch.full((me.size,), 7, dtype=torch.int32, device=device))
    return masks.tolist()


@together
def test_experts_get_their_tokens_and_return_the_sums():
    for buffer, device in itertools.chain(on_each_device(), on_each_device(transport="tcp", island_size=1)):
        for seed in range(6):
            Step(seed, device).run(buffer)
        for tokens in ([0, 0, 0], [0, MAX_TOKENS, 1]):
            Step(1, device, tokens).run(buffer)
        for indices in ([4, -1, -1], [-1, -1, -1], [8, 8, 0]):
            Step(2, device, [MAX_TOKENS] * 3, indices=indices).run(buffer)
        for experts in (1, 7):
            Step(3, device, experts=experts).run(buffer)
        step = Step(4, device)
        step.indices = step.indices.int()
        step.run(buffer)


@together
def test_experts_get_each_format_and_count_their_tokens():
    for buffer, device in on_each_device():
        totals = torch.zeros(3, dtype=torch.int32, device=device)
        waits = torch.zeros(3, dtype=torch.int64, device=device)
        step = Step(5, device, [MAX_TOKENS, 2, 5])
        step.x[0, :128] = step.all_x[:, 0, :128] = 0
        for format in FORMATS:
            statistics = {
                "cumulative_local_expert_recv_stats": totals,
                "dispatch_wait_recv_cost_stats": waits,
            }
            step.dispatch(buffer, **{"use_fp8": True, **format}, **statistics)
            step.check_dispatch()
        same(totals, step.counts * len(FORMATS))
        assert waits.min() >= 0 < waits.sum()


@together
def test_experts_of_two_batches_overlap_through_hooks():
    for buffer, device in on_each_device():
        steps = Step(6, device), Step(7, device, [1, 2, 3])
        if me.rank:  # so that a send which waited for the others would never end
            await_announcement(f"sent on {device}")
        hooks = [step.dispatch(buffer, return_recv_hook=True)[1] for step in steps]
        steps[1].x.cpu()
        announce(f"sent on {device}")
        for step, hook in zip(steps, hooks, strict=True):
            hook()
            step.hook = step.combine(buffer, return_recv_hook=True)[1]
        for step in reversed(steps):
            step.hook(), step.check_dispatch(), step.check_combine()
        with raises(ferry.ArgumentError):
            steps[0].hook()


@together
def test_experts_take_events_out_and_zero_copy():
    for buffer, device in on_each_device():
        step = Step(8, device, [4, 5, 6])
        event, hook = step.dispatch(buffer, async_finish=True)
        event.current_stream_wait()
        with step.combine(buffer, async_finish=True, out=(out := torch.empty_like(step.x)))[0]:
            assert step.out is out and hook is None
        step.check_dispatch(), step.check_combine()
        buffer.get_next_low_latency_combine_buffer(step.handle).copy_(step.rows * step.factors)
        step.rows.zero_()
        step.combine(buffer, zero_copy=True), step.check_combine()
        with raises(ferry.ArgumentError, "zero_copy"):
            step.combine(buffer, zero_copy=True)


@together
def test_experts_of_a_masked_rank_drop_out_until_the_masks_are_cleaned():
    for buffer, device in on_each_device(enable_shrink=True):
        others = [0, 2] if me.rank == 1 else [1]
        for _ in range(2):
            for rank in others:
                buffer.low_latency_update_mask_buffer(rank, True)
            Step(9, device, masked=others).run(buffer)
            assert masks_of(buffer, device) == [rank in others for rank in range(3)]
            buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, EXPERTS)
            buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()  # as vLLM does
            buffer.low_latency_clean_mask_buffer()
            assert masks_of(buffer, device) == [0] * 3
            Step(10, device).run(buffer)


@together
def test_experts_refuse_wrong_arguments_and_go_on():
    for buffer, device in on_each_device():
        step = Step(11, device, [4] * 3)
        step.run(buffer)
        x, indices, (sources, ranges, *shape) = step.x, step.indices, step.handle
        freed = x.clone()
        freed.untyped_storage().resize_(0)
        dispatch = {
            "x": x,
            "topk_idx": indices,
            "num_max_dispatch_tokens_per_rank": MAX_TOKENS,
            "num_experts": 9,
        }
        for words, wrong in [
            ("float32", {"x": x.float()}),
            ("contiguous", {"x": x.T.contiguous().T}),
            ("contiguous", {"x": x.to_sparse()}),
            ("freed", {"x": freed}),
            ("meta", {"x": x.to("meta")}),
            ("100", {"x": x[:, :100].contiguous()}),
            ("align", {"x": x.new_zeros(x.numel() + 1)[1:].view_as(x)}),
            ("[3, 3]", {"topk_idx": indices[:3]}),
            ("33", {"topk_idx": indices.repeat(1, 11)}),
            ("4", {"num_max_dispatch_tokens_per_rank": 3}),
            ("-1", {"num_experts": -1}),
            (str(2**32 + 9), {"num_experts": 2**32 + 9}),
            (str(2**30), {"num_experts": 2**30}),
            ("[2]", {"cumulative_local_expert_recv_stats": step.counts[:2]}),
            ("int64", {"dispatch_wait_recv_cost_stats": step.counts}),
            ("round_scale", {"use_ue8m0": True}),
            ("exclude", {"async_finish": True, "return_recv_hook": True}),
        ]:
            with raises(ferry.ArgumentError, words):
                buffer.low_latency_dispatch(**dispatch | wrong)
        with raises(ferry.LimitError):
            buffer.low_latency_dispatch(**dispatch | {"num_max_dispatch_tokens_per_rank": 1000})
        for name in dispatch:
            with raises(TypeError, name):
                buffer.low_latency_dispatch(**dispatch | {name: None})
        combine = {"x": step.rows, "topk_idx": indices, "topk_weights": step.weights, "handle": step.handle}
        for words, wrong in [
            ("x on rank", {"x": step.rows[:2]}),
            ("topk_idx", {"topk_weights": step.weights[:2]}),
            ("handle[0]", {"handle": (sources[:1], ranges, *shape)}),
            ("handle[1]", {"handle": (sources, ranges.int(), *shape)}),
            ("out on rank", {"out": x[:3]}),
            ("zero_copy", {"zero_copy": True}),
        ]:
            with raises(ferry.ArgumentError, words):
                buffer.low_latency_combine(**combine | wrong)
        for name in combine:
            with raises(TypeError, name):
                buffer.low_latency_combine(**combine | {name: None})
        with raises(ferry.ArgumentError, "3"):
            buffer.low_latency_update_mask_buffer(3, True)
        with raises(ferry.ArgumentError, "mask_status"):
            buffer.low_latency_query_mask_buffer(step.counts[:2])
        with raises(TypeError):
            copy.copy(buffer)
        Step(12, device).run(buffer)
        hook = step.combine(buffer, return_recv_hook=True)[1]
        step.out.untyped_storage().resize_(0)
        with raises(ferry.ArgumentError, "resized"):
            hook()


@together
def test_experts_say_what_they_lack():
    with make_buffer(CPU) as buffer:
        step = Step(13, CPU)
        step.run(buffer)
        for words, call in [
            ("throughput", lambda: Buffer(me.gloo, 1 << 20)),
            ("throughput", lambda: buffer.dispatch(step.x)),
            ("throughput", lambda: buffer.get_dispatch_layout(step.indices, EXPERTS)),
            ("throughput", lambda: Buffer.get_dispatch_config(8)),
            ("throughput", lambda: ferry.ep.Config(num_sms=20).get_nvl_buffer_size_hint(1, 1)),
            ("use_nvfp4", lambda: step.dispatch(buffer, use_nvfp4=True)),
            ("use_logfmt", lambda: step.combine(buffer, use_logfmt=True)),
            ("overlap", lambda: step.combine(buffer, overlap=True)),
            ("size", lambda: buffer.get_local_buffer_tensor(torch.int8, torch.Size([4]))),
        ]:
            with raises(ferry.UnsupportedError, words):
                call()
    with raises(AttributeError, "low-latency"):
        _ = ferry.ep.ElasticBuffer


@together
def test_experts_fail_on_every_rank_after_a_bad_index_or_shape():
    def fails(kind, words, step, device):
        with make_buffer(device) as buffer, raises(kind, words):
            step.dispatch(buffer)
            step.counts.cpu(), buffer.check()
        assert buffer.closed

    for device in DEVICES:
        step = Step(14, device, [2] * 3)
        if me.rank == 1:
            step.indices[1, 2] = 77
        fails(ferry.ArgumentError if me.rank == 1 else ferry.RemoteError, "rank 1", step, device)
        fails(ferry.MismatchError, "rank", Step(15, device, experts=6 if me.rank == 2 else 9), device)


@together
def test_experts_close_with_a_borrowed_communicator_and_stay_with_the_parent_of_a_fork():
    with ferry.Communicator.from_torch(me.gloo, gpu=None) as comm:
        with raises(ferry.ArgumentError, "timeout_ms"):
            make_buffer(CPU, comm, timeout_ms=1)
        first, buffer, step = make_buffer(CPU, comm), make_buffer(CPU, comm), Step(16, CPU)
        first.destroy(), first.destroy()
        if (pid := os.fork()) == 0:
            status = 1
            try:
                with raises(ferry.ArgumentError, "fork"):
                    step.dispatch(buffer)
                buffer.destroy()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(pid, 0)[1] == 0
        step.run(buffer)
        hook = step.dispatch(buffer, return_recv_hook=True)[1]
    for call in (hook, buffer.check, buffer.low_latency_clean_mask_buffer, lambda: step.dispatch(first)):
        with raises(ferry.ArgumentError, "closed"):
            call()


@together
def test_experts_close_if_they_cannot_reconnect():
    groups = [dist.new_group([rank], backend="gloo") for rank in range(me.size)]
    for buffer, _ in on_each_device():
        with raises(ferry.ArgumentError, "of 1"):
            buffer.reconnect(groups[me.rank])
        assert buffer.closed


@together
def test_experts_keep_their_order_on_mock_streams():
    own, first, second, tensor = (mock.MagicMock() for _ in range(4))
    with make_buffer(CPU) as buffer, mock.patch.object(_streams.torch, "cuda") as cuda:
        own.cuda_stream = first.cuda_stream = second.cuda_stream = None
        cuda.Stream.return_value, cuda.current_stream.return_value = own, first
        cuda.is_current_stream_capturing.return_value = False
        buffer._context.streams = streams = _streams.Streams(0)
        step = Step(33, CPU)
        event = step.dispatch(buffer, async_finish=True)[0]
        own.wait_stream.assert_called_once_with(first), first.wait_stream.assert_not_called()
        event.current_stream_wait()
        own.record_event().wait.assert_called_once_with(first)
        hook = step.combine(buffer, return_recv_hook=True)[1]
        first.wait_stream.assert_called_once_with(own)
        cuda.current_stream.return_value = second
        hook(), step.check_combine()
        second.wait_stream.assert_called_once_with(first)

        cuda.current_stream.return_value = first
        cuda.is_current_stream_capturing.side_effect = [True, False, False, False]
        streams.launch(bool, [], False)  # in a capture, which cannot wait for other work
        first.wait_stream.assert_called_once()
        streams.launch(bool, [tensor], True).current_stream_wait()
        tensor.record_stream.assert_not_called()
        streams.launch(bool, [tensor], True)
        tensor.record_stream.assert_called_once_with(own)


def start_gloo(store="store"):
    start("gloo", store=store)
    me.gloo = dist.group.WORLD


@alone(0, 0, KILLED, 0)
def test_experts_of_a_dead_rank_are_an_error_or_masked_until_it_is_replaced():
    """The last process replaces rank 2."""
    me.size = 3
    if me.rank == 3:
        me.rank = 2
        await_announcement("exited2")
        start_gloo("second store")
        buffers = [make_buffer(device, enable_shrink=masks) for device in DEVICES for masks in (False, True)]
    else:
        start_gloo()
        buffers = [make_buffer(device, enable_shrink=masks) for device in DEVICES for masks in (False, True)]
        for buffer in buffers:
            Step(17, buffer._device).run(buffer)
        dist.barrier()
        if me.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        await_announcement("exited2")
        for device, strict, masking in zip(DEVICES, buffers[::2], buffers[1::2], strict=True):
            with raises(ferry.PeerGoneError, "rank 2"):
                Step(18, device).dispatch(strict)
                torch.ones(1, device=device).cpu(), strict.check()
            Step(19, device, masked=[2]).run(masking)
            assert masks_of(masking, device) == [0, 0, 1]
        dist.destroy_process_group()
        start_gloo("second store")
        for buffer in buffers:
            buffer.reconnect(me.gloo)
    for buffer in buffers:
        Step(20, buffer._device).run(buffer)
    dist.barrier()  # the buffers are left to the exit, as SGLang leaves its own


@alone(0, 0)
def test_experts_are_interrupted_by_ctrl_c():
    start_gloo()
    buffer = make_buffer(CPU)
    if me.rank == 0:

        def interrupt():
            while not buffer._context.handle.calls:
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with raises(KeyboardInterrupt):
            Step(21, CPU).dispatch(buffer)
        announce("interrupted")
    await_announcement("interrupted")
    with raises(ferry.PeerGoneError if me.rank else ferry.AbortedError):
        Step(21, CPU).run(buffer)


def has_watchdog():
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # the thread has ended
            if Path("/proc/self/task", thread, "comm").read_text() == "ferry-watchdog\n":
                return True
    return False


@alone(1, says="no call of the failed ferry.ep.Buffer has raised that")
def test_experts_whose_failure_no_call_raises_fail_the_close_or_end_the_process():
    """As in a graph. Without a GPU, a call that goes round the buffer stands in for the replay."""
    start_gloo()
    device, _context.GRACE = DEVICES[-1], 3600
    watchdog = _native.Watchdog
    _native.Watchdog = lambda _, *times: watchdog(0, *times)  # as for a GPU

    def failed_buffer():
        buffer, step = make_buffer(device), Step(22, device, [1], indices=[99, 0, 0])
        if device == GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step.dispatch(buffer), step.combine(buffer)
            graph.replay()
            assert step.out.isnan().all() and not step.counts.any()
        else:
            with mock.patch.object(lib.ferry_ep_dispatch_sized, "errcheck", lambda *_: 0):
                step.dispatch(buffer)
        return buffer

    with raises(ferry.ArgumentError, "99"):
        failed_buffer().destroy()
    raised, reconnected = failed_buffer(), failed_buffer()
    with raises(ferry.ArgumentError, "99"):
        raised.check()
    with mock.patch.object(ferry.Communicator, "from_torch", side_effect=TimeoutError), raises(TimeoutError):
        reconnected.reconnect(me.gloo)
    while has_watchdog():  # which would end the process
        time.sleep(0.005)
    _context.GRACE = 0.2
    with failed_buffer():
        ctypes.PyDLL(None).sleep(300)  # with the GIL


@alone(0, 0, needs_gpu=True)
def test_experts_run_in_graphs_and_across_streams():
    start_gloo()
    buffer, side = make_buffer(GPU), torch.cuda.Stream()
    Step(23, GPU).run(buffer)

    for how in ({}, {"async_finish": True}, {"return_recv_hook": True}):
        captured = Step(24, GPU, [MAX_TOKENS, 3])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for call in (captured.dispatch, captured.combine):
                event, hook = call(buffer, **how)
                hook() if hook else event.current_stream_wait()
        for seed in range(25, 30):
            step = Step(seed, GPU, captured.tokens)
            for name in ("x", "indices", "weights"):
                getattr(captured, name).copy_(getattr(step, name))
            captured.all_x, captured.all_indices = step.all_x, step.all_indices
            for _ in range(67):
                graph.replay()
            captured.check_dispatch(), captured.check_combine()
            step.run(buffer)

    # The current stream goes on while the call waits for a rank, and a call on another stream follows that.
    first, second = Step(30, GPU, [4, 5]), Step(31, GPU, [6, 2])
    torch.cuda.synchronize()
    if me.rank:
        await_announcement("queued")
    event = first.dispatch(buffer, async_finish=True)[0]
    torch.cuda.current_stream().synchronize()
    with torch.cuda.stream(side):
        second.dispatch(buffer)
    assert me.rank or not (event.event.query() or side.query())
    announce("queued")
    side.synchronize()
    first.check_dispatch(), second.check_dispatch()
    with raises(ferry.ArgumentError, "cpu"):
        Step(32, CPU).dispatch(buffer)
    buffer.destroy()


def test_experts_stand_in_for_deep_ep():
    path = subprocess.check_output([sys.executable, ferry.ep.__path__[0] + "/__main__.py"], text=True).strip()
    folder, rest = path.split(os.pathsep, 1)
    assert rest == os.environ["PYTHONPATH"]
    with mock.patch.object(sys, "path", [folder, *sys.path]), mock.patch.dict(sys.modules):
        assert importlib.util.find_spec("deep_ep")
        from deep_ep import Buffer as Found
        from deep_ep import Config

        assert Found is Buffer and Config is ferry.ep.Config and importlib.util.find_spec("deep_ep")
        assert not hasattr(importlib.import_module("deep_ep"), "ElasticBuffer")
