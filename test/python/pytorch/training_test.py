"""Each kind of parallelism must give the gradients of one process."""

import functools
import os
import runpy

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as checkpoint
from programs import SOURCE
from torch import nn
from torch.distributed import device_mesh, fsdp, pipelining, tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.tensor import parallel

from .jobs import DEVICES, HAS_GPU, alone, me, together

DEVICE, WIDTH = DEVICES[-1], 12
loss_of = nn.functional.mse_loss

if not HAS_GPU and os.environ.get("TEST_PATTERN", "") in "compiled_functions":
    torch.compile(lambda values: values + 1, backend="aot_eager")(torch.ones(1))  # imports once for all ranks


def new_model(layers=2):
    torch.manual_seed(1)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
        for _ in range(layers)
    ]
    return nn.Sequential(*blocks).to(DEVICE)


def batch(step):
    inputs = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(step)).to(DEVICE)
    return inputs, inputs.sin()


def compare_gradients(model, reference, tolerance=1e-4):
    for got, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = got.grad.full_tensor() if isinstance(got.grad, tensor.DTensor) else got.grad
        assert (gradient - wanted.grad).norm() <= tolerance * wanted.grad.norm()
        got.grad = wanted.grad = None


def train(model, splits_batch=True, tolerance=1e-4):
    reference = new_model()
    for step in range(3):
        inputs, targets = batch(step)
        loss_of(reference(inputs), targets).backward()
        if splits_batch:
            inputs, targets = inputs.chunk(me.size)[me.rank], targets.chunk(me.size)[me.rank]
        loss_of(model(inputs), targets).backward()
        compare_gradients(model, reference, tolerance)


def mesh():
    return device_mesh.init_device_mesh(DEVICE.type, (me.size,))


@together
def test_ddp():
    model = new_model()
    model[0][0].weight.data += me.rank  # DDP replaces it with rank 0's
    train(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001))
    train(nn.parallel.DistributedDataParallel(new_model(), find_unused_parameters=True))
    model = nn.parallel.DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, tolerance=1e-2)


@together
def test_fsdp2_and_its_checkpoints():
    model, loaded = new_model(), new_model()
    for module in (*model, model, loaded):
        fsdp.fully_shard(module, mesh=mesh())
    train(model)
    checkpoint.save(model.state_dict(), checkpoint_id=me.folder / "checkpoint")
    state = {name: torch.zeros_like(value) for name, value in loaded.state_dict().items()}
    checkpoint.load(state, checkpoint_id=me.folder / "checkpoint")
    torch.testing.assert_close(
        {name: value.full_tensor() for name, value in state.items()}, new_model().state_dict()
    )


@together
def test_tensor_parallelism():
    model = new_model()
    for block in model:
        parallel.parallelize_module(
            block, mesh(), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        )
    train(model, splits_batch=False)
    grid = device_mesh.init_device_mesh(DEVICE.type, (1, me.size), mesh_dim_names=("data", "model"))
    rows = tensor.distribute_tensor(whole := batch(0)[0], grid["model"], [tensor.Shard(0)])
    assert torch.equal(rows.redistribute(placements=[tensor.Shard(1)]).full_tensor(), whole)


@together
def test_pipeline_parallelism():
    """Each rank has two stages, so sends and receives go both ways round the ring of ranks."""
    model, reference = new_model(2 * me.size), new_model(2 * me.size)
    own = range(me.rank, len(model), me.size)
    stages = [pipelining.PipelineStage(model[index], index, len(model), DEVICE) for index in own]
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 2 * me.size, loss_fn=loss_of)
    for step in range(2):
        inputs, targets = batch(step)
        reference.zero_grad()
        loss_of(reference(inputs), targets).backward()
        schedule.step(*[inputs] * (me.rank == 0), target=targets if me.rank == me.size - 1 else None)
        for index in own:
            compare_gradients(model[index], reference[index])


@together
def test_compiled_functions():
    def function(values):
        dist.all_reduce(values := values * 2)
        gathered = funcol.all_gather_tensor(values + 1, 0, dist.group.WORLD)
        return funcol.reduce_scatter_tensor(gathered, "sum", 0, dist.group.WORLD) + 1

    # On the CPU, Inductor compiles C++ for many seconds.
    ways = [{"backend": "inductor" if HAS_GPU or os.environ.get("TEST_INDUCTOR") else "aot_eager"}]
    for way in ways + [{"mode": "reduce-overhead"}] * HAS_GPU:
        compiled = torch.compile(function, fullgraph=True, **way)
        for step in range(4):
            got = compiled(torch.full((4, 8), float(me.rank + step), device=DEVICE))
            assert (got == 3 * (2 * (3 + 3 * step) + 1) + 1).all()
    torch._dynamo.reset()


@alone(0, 0, says="all is well")
def test_the_example():
    os.environ["LOCAL_RANK"] = str(me.rank)
    place = {"init_method": f"file://{me.folder}/store", "rank": me.rank, "world_size": me.size}
    dist.init_process_group = functools.partial(dist.init_process_group, **place)
    runpy.run_path(SOURCE / "examples/pytorch/ddp.py")
