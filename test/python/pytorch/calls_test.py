"""Each call of torch.distributed, against gloo's results or, where gloo lacks it, against arithmetic."""

import itertools
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from ranks import raises
from torch.distributed import ReduceOp

from .jobs import CPU, DEVICES, GPU, HAS_GPU, me, together

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def data(*shape, dtype=torch.float32, rank=None, device=CPU):
    """Small whole numbers, so that every order of a reduction gives the same bits."""
    generator = torch.Generator().manual_seed(me.rank if rank is None else rank)
    return torch.randint(0 if dtype is torch.bool else 1, 4, shape, generator=generator).to(dtype).to(device)


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False, check_stride=False)


def moved(value, device):
    if isinstance(value, list):
        return [moved(each, device) for each in value]
    return value.to(device, copy=True) if torch.is_tensor(value) else value


def tensors_in(values):
    return [
        each
        for value in values
        for each in (tensors_in(value) if isinstance(value, list) else [value])
        if torch.is_tensor(each)
    ]


def like_gloo(call, *arguments, **options):
    """Makes the call on copies of the arguments, and compares all tensors afterwards."""
    wanted = moved(list(arguments), CPU)
    call(*wanted, **options, group=me.gloo)
    for device, is_async in itertools.product(DEVICES, (False, True)):
        got = moved(list(arguments), device)
        work = call(*got, **options, async_op=is_async)
        if is_async:
            work.wait()
        same(tensors_in(got), tensors_in(wanted))


def everyones(*shape, **options):
    return torch.stack([data(*shape, rank=rank, **options) for rank in range(me.size)])


def check_reductions():
    plain = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    for dtype, op in [
        *itertools.product(FLOATS + INTEGERS, plain),
        *itertools.product(INTEGERS[2:], bitwise),
    ]:
        like_gloo(dist.all_reduce, data(67, dtype=dtype), op)
    like_gloo(dist.all_reduce, data(5, dtype=torch.complex64) * (1 + 2j))
    for count in (0, 1, 300_001):
        like_gloo(dist.all_reduce, data(count))


@together
def test_allreduces_give_gloos_results():
    check_reductions()


@together
def test_reductions_that_gloo_lacks():
    for device in DEVICES:
        for op, wanted in [(ReduceOp.SUM, torch.any), (ReduceOp.MAX, torch.any), (ReduceOp.MIN, torch.all)]:
            dist.all_reduce(flags := data(99, dtype=torch.bool, device=device), op)
            same(flags, wanted(everyones(99, dtype=torch.bool), 0))
        for dtype in (torch.int16, torch.uint32, torch.uint64, torch.float8_e4m3fn):
            dist.all_reduce(numbers := data(9, dtype=dtype, device=device))
            same(numbers.cpu().float(), everyones(9).sum(0))
        dist.all_reduce(numbers := 3 * data(9, device=device), ReduceOp.AVG)
        torch.testing.assert_close(numbers.cpu(), everyones(9).sum(0))
        for factor in (0.5, torch.tensor([0.5], device=device)):
            dist.all_reduce(numbers := data(9, device=device), dist._make_nccl_premul_sum(factor))
            same(numbers, everyones(9).sum(0) / 2)
        part = torch.empty(4, dtype=torch.int32, device=device)
        dist.reduce_scatter_tensor(part, data(12, dtype=torch.int32, device=device), ReduceOp.BXOR)
        first, second, third = everyones(12, dtype=torch.int32)
        same(part, (first ^ second ^ third).chunk(3)[me.rank])


def check_copies():
    empty = [torch.zeros(2, 5) for _ in range(me.size)]
    parts = list(data(me.size, 2, 5))
    for root in (0, 2):
        like_gloo(dist.broadcast, data(7, 3, dtype=torch.int64), root)
        like_gloo(dist.gather, data(2, 5), empty if me.rank == root else None, root)
        like_gloo(dist.scatter, empty[0], parts if me.rank == root else None, root)
    like_gloo(dist.all_gather, empty, data(2, 5))
    like_gloo(dist.all_gather, [torch.tensor(0.0) for _ in empty], data())
    like_gloo(dist.all_gather_into_tensor, torch.cat(empty), data(2, 5))
    like_gloo(dist.all_gather_into_tensor, data(0), data(0))
    like_gloo(dist.reduce_scatter_tensor, empty[0], torch.cat(parts), ReduceOp.MAX)
    like_gloo(dist.reduce_scatter, empty[0], parts)
    like_gloo(dist.all_to_all_single, torch.cat(empty), torch.cat(parts))
    rows = torch.tensor([[0, 5, 40_000], [1, 2, 0], [7, 0, 3]])
    received, sent = rows[:, me.rank].tolist(), rows[me.rank].tolist()
    like_gloo(dist.all_to_all_single, torch.zeros(sum(received), 3), data(sum(sent), 3), received, sent)


@together
def test_the_other_collectives_give_gloos_results():
    check_copies()


def check_uneven_lists(device):
    ranks = range(me.size)
    parts = [torch.zeros(5 * rank, device=device) for rank in ranks]
    dist.all_gather(parts, data(5 * me.rank, device=device))
    same(parts, [data(5 * rank, rank=rank) for rank in ranks])
    dist.reduce_scatter(total := torch.zeros(5 * me.rank, device=device), parts)
    same(total, me.size * data(5 * me.rank))
    parts = [torch.zeros(rank + me.rank, device=device) for rank in ranks]
    dist.all_to_all(parts, [data(rank + me.rank, device=device) for rank in ranks])
    same(parts, [data(rank + me.rank, rank=rank) for rank in ranks])
    dist.reduce(total := data(9, device=device), 1)
    same(total, everyones(9).sum(0) if me.rank == 1 else data(9))


@together
def test_uneven_lists_and_a_reduce_that_spares_the_other_ranks():
    for device in DEVICES:
        check_uneven_lists(device)


def check_strides(device):
    whole = data(6, 8, device=device)
    dist.all_reduce(whole[:, ::2], async_op=True).wait()
    same(whole[:, ::2], everyones(6, 8).sum(0)[:, ::2])
    same(whole[:, 1::2], data(6, 8)[:, 1::2])
    columns = torch.zeros(4, me.size, device=device)
    dist.all_gather(list(columns.unbind(1)), data(8, device=device)[::2])
    same(columns, everyones(8)[:, ::2].T)


@together
def test_tensors_that_are_not_plain_memory():
    for device in DEVICES:
        check_strides(device)
        dist.all_reduce(weight := torch.nn.Parameter(data(3, 4, device=device).T), async_op=True).wait()
        same(weight.detach(), everyones(3, 4).sum(0).T)
        with torch.inference_mode():
            dist.broadcast(columns := data(3, 4, device=device).T, 1, async_op=True).wait()
        same(columns, data(3, 4, rank=1).T)
        dist.all_reduce(lazy := funcol.all_reduce(data(5, device=device), "sum", dist.group.WORLD))
        same(lazy + 0, me.size * everyones(5).sum(0))


def check_coalescing(device):
    tensors = [data(1 + 37 * index, dtype=FLOATS[2], device=device) for index in range(9)]
    with dist._coalescing_manager(device=device):
        for tensor in tensors:
            dist.all_reduce(tensor)
    gathered = [torch.zeros(me.size * len(tensor), device=device) for tensor in tensors]
    with dist._coalescing_manager():
        for whole, tensor in zip(gathered, tensors, strict=True):
            dist.all_gather_into_tensor(whole, tensor)
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for whole, tensor in zip(gathered, tensors, strict=True):
            dist.reduce_scatter_tensor(tensor, whole)
    manager.wait()
    same(tensors, [me.size * everyones(len(tensor)).sum(0) for tensor in tensors])


@together
def test_coalescing():
    for device in DEVICES:
        check_coalescing(device)
    with raises(TypeError, "cannot reduce"), dist._coalescing_manager(device=CPU):
        dist.all_reduce(data(2), ReduceOp.BOR)
    check_single_transfer(CPU)
    lists = [[torch.zeros(2), torch.zeros(3)] for _ in range(me.size)]
    dist.group.WORLD.allgather_coalesced(lists, [data(2), data(3)]).wait()
    same(lists, [[data(2, rank=rank), data(3, rank=rank)] for rank in range(me.size)])


@together
def test_the_short_forms_of_a_groups_methods():
    group, total = dist.group.WORLD, everyones(4).sum(0)
    group.allreduce(tensor := data(4)).wait()
    same(tensor, total)
    group.allreduce([tensor := data(4)], ReduceOp.MAX).wait()
    same(tensor, everyones(4).amax(0))
    group.reduce(tensor := data(4), 1).wait()
    group.broadcast(tensor, 1).wait()
    same(tensor, total)
    group.gather(parts := [torch.zeros(4) for _ in range(me.size)] if me.rank == 2 else [], data(4), 2).wait()
    group.scatter(tensor, parts, 2).wait()
    same(tensor, data(4))
    group.barrier().wait()
    assert (dist.get_backend(), group.size()) == ("ferry", me.size)


@together
def test_objects():
    everyone, one, own = [None] * me.size, ["x" * 99_999 if me.rank == 1 else None], [None]
    dist.all_gather_object(everyone, list(range(me.rank * 1000)))
    dist.broadcast_object_list(one, 1)
    dist.gather_object(me.rank, ranks := [None] * me.size if me.rank == 0 else None, 0)
    dist.scatter_object_list(own, list("abc"), 0)
    assert [len(each) for each in everyone] == [0, 1000, 2000] and len(one[0]) == 99_999
    assert own == ["abc"[me.rank]] and ranks == (None if me.rank else [0, 1, 2])
    dist.send_object_list([{"from": me.rank}], (me.rank + 1) % me.size)
    dist.recv_object_list(own, (me.rank - 1) % me.size)
    assert own == [{"from": (me.rank - 1) % me.size}]


@together
def test_works_and_futures():
    for device in DEVICES:
        tensors = [data(1000 + index, device=device) for index in range(20)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        doubled = works[0].get_future().then(lambda future: 2 * future.value()[0])
        dist.all_reduce(last := data(3, device=device))
        while not works[-1].is_completed():
            time.sleep(0.001)
        assert all(work.wait(timedelta(seconds=60)) for work in reversed(works))
        same([*tensors, last], [everyones(len(tensor)).sum(0) for tensor in (*tensors, last)])
        same(doubled.wait(), 2 * tensors[0])

        def again(future):  # as DDP's PowerSGD hook does
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        twice = dist.all_reduce(data(3, device=device), async_op=True).get_future().then(again)
        same(twice.wait(), me.size * everyones(3).sum(0))


@together
def test_an_asynchronous_call_does_not_wait_for_other_ranks():
    group, total = dist.new_group(), data(3)
    if me.rank > 0:
        dist.recv(data(1), 0, group)
    work = dist.all_reduce(total, group=group, async_op=True)
    if me.rank == 0:
        assert not work.is_completed()
        with raises(RuntimeError, "timed out"):
            work.wait(timedelta(milliseconds=10))
        dist.send(data(1), 1, group), dist.send(data(1), 2, group)
    work.wait()
    same(total, everyones(3).sum(0))
    dist.destroy_process_group(group)


def check_transfers(device):
    following, preceding = (me.rank + 1) % me.size, (me.rank - 1) % me.size
    got = [torch.zeros(count, device=device) for count in (1, 0, 1 << 20)]
    receives = [dist.P2POp(dist.irecv, tensor, preceding) for tensor in got]
    sends = [dist.P2POp(dist.isend, data(len(tensor), device=device), following) for tensor in got]
    for work in dist.batch_isend_irecv(receives + sends):
        work.wait()
    same(got, [data(len(tensor), rank=preceding) for tensor in got])
    check_single_transfer(device)


def check_single_transfer(device):
    if me.rank == 2:
        dist.send(data(4, 5, device=device).T, 0)
    elif me.rank == 0:
        dist.recv((tensor := torch.zeros(5, 8, device=device))[:, ::2], 2)
        same(tensor[:, ::2], data(4, 5, rank=2).T)


@together
def test_sends_and_receives():
    for device in DEVICES:
        check_transfers(device)


@together
def test_transfers_on_the_cpu_progress_as_gloos_do():
    others = [rank for rank in range(me.size) if rank != me.rank]
    got = {(peer, tag): torch.zeros(1 << 19 >> 18 * tag) for peer in others for tag in (1, 0)}
    works = [dist.irecv(tensor, peer, tag=tag) for (peer, tag), tensor in got.items()]
    dist.all_reduce(data(1))
    works += [dist.isend(data(len(got[peer, tag])), peer, tag=tag) for tag in (0, 1) for peer in others]
    while not all(work.is_completed() for work in works):
        time.sleep(0.001)
    same(list(got.values()), [data(len(tensor), rank=peer) for (peer, _), tensor in got.items()])
    for turn in range(10):
        if me.rank > 0:
            dist.send(torch.tensor([me.rank, turn]), 0, tag=7)
    heard = []
    for _ in range(20 * (me.rank == 0)):
        source = dist.recv(message := torch.zeros(2, dtype=torch.int64), tag=7)
        assert message.tolist() == [source, heard.count(source)]
        heard.append(source)


@together
def test_subgroups():
    for ranks in ([0, 2], [1]):
        group = dist.new_group(ranks, pg_options={"transport": "tcp", "island_size": 1})
        if me.rank in ranks:
            for device in DEVICES:
                dist.all_reduce(total := data(70_000, device=device), group=group)
                same(total, everyones(70_000)[ranks].sum(0))
            dist.destroy_process_group(group)
    world, bound = dist.group.WORLD, dist.group.WORLD.bound_device_id
    world.bound_device_id = GPU  # which PyTorch 2.11 demands
    group = dist.split_group(split_ranks=[[1, 2]])
    world.bound_device_id = bound
    if me.rank > 0:
        group.allreduce(total := data(5, device=DEVICES[-1])).wait()
        same(total, everyones(5)[1:].sum(0))


@together
def test_functional_collectives():
    group, operators = dist.group.WORLD, torch.ops._c10d_functional
    for device in DEVICES:
        mine, every = data(6, 2, device=device), everyones(6, 2)
        own_parts = every.chunk(me.size, 1)[me.rank]
        same(funcol.all_reduce(mine, "max", group) + 0, every.amax(0))
        same(funcol.broadcast(mine, 1, group) + 0, every[1])
        same(funcol.all_gather_tensor(mine, 0, group) + 0, every.flatten(0, 1))
        same(funcol.reduce_scatter_tensor(mine, "sum", 0, group) + 0, own_parts.sum(0))
        same(funcol.all_to_all_single(mine, None, None, group) + 0, own_parts.flatten(0, 1))
        same(funcol.all_reduce_coalesced([mine, mine], "sum", group)[1] + 0, every.sum(0))
        same(funcol.permute_tensor(mine.flatten(), [1, 2, 0], group) + 0, every[me.rank - 1].flatten())
        out = torch.zeros(18, 2, device=device)
        operators.wait_tensor(operators.all_gather_into_tensor_out(mine, me.size, group.group_name, out=out))
        same(out, every.flatten(0, 1))
        moved_shard = torch.ops._dtensor.shard_dim_alltoall(mine, 1, 0, group.group_name)
        same(moved_shard, torch.cat(list(own_parts), 1))


@together
def test_bad_input_is_refused_and_changes_nothing():
    group = dist.group.WORLD
    for kind, words, call in [
        (
            TypeError,
            "cannot reduce torch.float32 with ReduceOp.BOR",
            lambda: dist.all_reduce(data(2), ReduceOp.BOR),
        ),
        (TypeError, "cannot reduce torch.bool", lambda: dist.all_reduce(data(2).bool(), ReduceOp.AVG)),
        (TypeError, "float8_e4m3fnuz", lambda: dist.all_reduce(data(2).to(torch.float8_e4m3fnuz))),
        (TypeError, "sparse", lambda: dist.all_reduce(data(2).to_sparse())),
        (TypeError, "differ in type", lambda: dist.all_gather_into_tensor(data(6).double(), data(2))),
        (ValueError, "has 5 elements, where 3 x 2", lambda: dist.all_gather_into_tensor(data(5), data(2))),
        (ValueError, "has 2 tensors", lambda: dist.all_gather([data(2), data(2)], data(2))),
        (ValueError, "do not divide 4 rows", lambda: dist.all_to_all_single(data(4), data(4))),
        (
            ValueError,
            "do not divide",
            lambda: dist.all_to_all_single(data(3), data(3), [3, 1, -1], [1, 1, 1]),
        ),
        (ValueError, "no rank 3", lambda: group.broadcast(data(2), 3)),
        (ValueError, "no rank 3", lambda: group.send([data(2)], 3, 0)),
        (ValueError, "one tensor", lambda: group.allreduce([data(2), data(2)])),
        (RuntimeError, "overlap", lambda: dist.all_to_all_single((both := data(7))[1:], both[:6])),
        (
            ValueError,
            "meta",
            lambda: group._get_backend(CPU).send([data(2).to("meta")], (me.rank + 1) % 3, 0),
        ),
    ]:
        with raises(kind, words):
            call()
    if HAS_GPU:
        with raises(ValueError, "both"):
            dist.all_gather_into_tensor(data(6).cuda(), data(2))
    like_gloo(dist.all_reduce, data(3))
