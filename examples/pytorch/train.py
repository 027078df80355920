"""Trains a small model with DistributedDataParallel, and compares its losses with those of one process:

ferry-run torchrun --nproc-per-node 4 examples/pytorch/train.py
"""

import argparse
import os
import signal
from typing import Any

import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]

STEPS, BATCH, WIDTH = 30, 96, 512

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--kill-rank", type=int, help="kill this rank half way, to see the others fail")
victim = parser.parse_args().kill_rank

# Ranks share the GPUs if there are too few.
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
assert BATCH % size == 0, f"the number of ranks must divide {BATCH}"


def new_model(seed: int) -> Any:
    torch.manual_seed(seed)
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    return torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, 1)).to(device)


def train(model: Any, is_shared: bool) -> Any:
    """Returns each step's loss over the whole batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    generator = torch.Generator(device).manual_seed(1)
    losses = []
    for step in range(STEPS):
        if is_shared and rank == victim and step == STEPS // 2:
            torch.cuda.synchronize()
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(BATCH, WIDTH, device=device, generator=generator)
        inputs = inputs.chunk(size)[rank] if is_shared else inputs
        loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :8].sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if is_shared:
            dist.all_reduce(losses[-1], dist.ReduceOp.AVG)
    return torch.stack(losses)


# Each rank starts with other weights, which DistributedDataParallel replaces with rank 0's.
together = train(torch.nn.parallel.DistributedDataParallel(new_model(rank), bucket_cap_mb=1), is_shared=True)
alone = train(new_model(0), is_shared=False)
torch.testing.assert_close(together, alone, rtol=1e-4, atol=0)
assert alone[-1] < alone[0] / 2, "the model has not learnt"
dist.destroy_process_group()
if rank == 0:
    difference = ((together - alone) / alone).abs().max()
    print(
        f"loss {alone[0]:.3f} to {alone[-1]:.3f}; {size} ranks differ by {difference:.1e} of it: all is well"
    )
