"""Under torchrun, checks the gradients of FSDP2, tensor and pipeline parallelism against one process."""

import os
from typing import Any

import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]
from torch.distributed import device_mesh, fsdp, pipelining, tensor
from torch.distributed.tensor import parallel  # type: ignore[import-not-found]

BATCH, WIDTH, STEPS, RATE = 96, 256, 3, 0.1

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()
mesh = device_mesh.init_device_mesh(device.type, (size,))
loss_of = torch.nn.functional.mse_loss


def new_model() -> Any:
    """Two layers for each rank. FSDP2 has to pad the last one, which the ranks cannot share evenly."""
    torch.manual_seed(1)
    nn = torch.nn
    layers = [
        nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Tanh(), nn.Linear(3 * WIDTH, width)
        )
        for width in [WIDTH] * (2 * size - 1) + [7]
    ]
    return nn.Sequential(*layers).to(device)


def batch(step: int) -> tuple[Any, Any]:
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).to(device)
    return inputs, inputs[:, :7].sin()


def compare_and_update(model: Any, reference: Any) -> None:
    for (name, got), wanted in zip(model.named_parameters(), reference.parameters(), strict=True):
        gradient = got.grad.full_tensor() if isinstance(got.grad, tensor.DTensor) else got.grad
        error = float((gradient - wanted.grad).norm() / wanted.grad.norm())
        assert error < 1e-3, f"the gradient of {name} is off by {error:.1e} on rank {rank}"
        with torch.no_grad():
            for each in (got, wanted):
                each.sub_(RATE * each.grad)
                each.grad = None


def train(model: Any, part: int, parts: int) -> None:
    """This rank takes one of `parts` of each batch."""
    reference = new_model()
    for step in range(STEPS):
        inputs, targets = batch(step)
        loss_of(reference(inputs), targets).backward()
        loss_of(model(inputs.chunk(parts)[part]), targets.chunk(parts)[part]).backward()
        compare_and_update(model, reference)


def fsdp2() -> None:
    model = new_model()
    for module in (*model, model):
        fsdp.fully_shard(module, mesh=mesh)
    train(model, rank, size)


def tensor_parallelism() -> None:
    model = new_model()
    for layer in model:
        parallel.parallelize_module(
            layer, mesh, {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        )
    train(model, 0, 1)


def pipeline_parallelism() -> None:
    """Each rank has two stages, so sends and receives go both ways round the ring of ranks."""
    model, reference = new_model(), new_model()
    own = range(rank, len(model), size)
    stages = [pipelining.PipelineStage(model[index], index, len(model), device) for index in own]
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 2 * size, loss_fn=loss_of)
    for step in range(STEPS):
        inputs, targets = batch(step)
        reference.zero_grad()
        loss_of(reference(inputs), targets).backward()
        schedule.step(*[inputs] * (rank == 0), target=targets if rank == size - 1 else None)
        for index in own:
            compare_and_update(model[index], reference[index])
        with torch.no_grad():
            for parameter in reference.parameters():
                if parameter.grad is not None:
                    parameter.sub_(RATE * parameter.grad)


for check in (fsdp2, tensor_parallelism, pipeline_parallelism):
    check()
    dist.barrier()
    if rank == 0:
        print(f"{check.__name__} gives one process's gradients", flush=True)
dist.destroy_process_group()
if rank == 0:
    print("all is well")
