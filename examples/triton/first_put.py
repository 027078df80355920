"""Pairs of ranks swap a row of a PyTorch tensor: ferry-run mpirun -np 2 python3 first_put.py"""

import ferry
import ferry.triton as ft
import torch
import triton
import triton.language as tl


@triton.jit
def swap(port: tl.tensor, ref: tl.tensor, data: tl.tensor, status: tl.tensor, rank: tl.tensor) -> None:
    tl.store(data + tl.arange(0, 1024), rank)
    sent = ft.put_signal(port, ref, 4096, ref, 0, 4096)  # from row 0 here to row 1 there, in bytes
    tl.store(status, ft.wait(port) if sent == ft.OK else sent)


with ferry.Communicator() as comm:
    peer = comm.rank ^ 1
    data, status = torch.full((2, 1024), -1.0, device="cuda"), torch.zeros(1, device="cuda")
    swap[(1,)](comm.channel(peer).port, comm.share(data).ref, data, status, comm.rank)
    ft.check(status)
    print(f"rank {comm.rank}: {'right' if (data[1] == peer).all() else 'WRONG'}")
