"""Trains with DistributedDataParallel on the backend "ferry", on GPUs if there are any:

ferry-run torchrun --nproc-per-node 2 examples/pytorch/ddp.py    # ferry-run only if ranks share a GPU
"""

import os

import ferry.torch  # noqa: F401 (registers the backend)
import torch
import torch.distributed as dist

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group("ferry")

torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(50):
    inputs = torch.randn(64, 16, device=device)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

mean = loss.detach()
dist.all_reduce(mean, dist.ReduceOp.AVG)
assert mean < 1e-3, "the model has not learnt"
if dist.get_rank() == 0:
    print(f"the loss of {dist.get_world_size()} ranks is {mean:.1e}: all is well")
dist.destroy_process_group()
