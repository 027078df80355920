"""The `torch.distributed` backend "ferry", for CUDA and CPU tensors. Importing this module registers it.

    import ferry.torch
    torch.distributed.init_process_group("ferry")

docs/pytorch.md describes it.
"""

import torch.distributed as dist

from . import _backend, _group

__all__ = ["register"]


def register() -> None:
    """Registers the backend, as the import has done already. This is the entry point that PyTorch calls."""
    create = _backend.create if _backend.CAN_SUBCLASS else _group.create
    dist.Backend.register_backend("ferry", create, extended_api=True, devices=["cpu", "cuda"])


register()
