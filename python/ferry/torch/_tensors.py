"""Checking tensors, and standing in for those whose memory Ferry cannot use as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Tensors = Sequence[torch.Tensor]

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements are the bytes at its address, in order. Raises if no copy would be either."""
    if tensor.layout is not torch.strided or tensor.is_quantized:
        raise TypeError("Ferry takes no sparse or quantized tensors")
    return bool(
        type(tensor) in _PLAIN_TYPES and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    )


def copy(to: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():  # which may write to any tensor, on any thread
        to.copy_(source)


def plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy(plain, tensor)
    return plain


def on_copies(step: Callable[..., None]) -> Callable[..., None]:
    """Makes a step take any tensors. An output is copied in too, since a step may read it or leave it be."""

    def copying(queue: Any, outputs: Tensors, inputs: Tensors, *arguments: Any) -> None:
        with queue.torch_context():
            plain = {id(each): each if is_plain(each) else plain_copy(each) for each in (*outputs, *inputs)}
            step(
                queue, [plain[id(each)] for each in outputs], [plain[id(each)] for each in inputs], *arguments
            )
            for each in outputs:
                if plain[id(each)] is not each:
                    each.copy_(plain[id(each)])

    return copying


def only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"Ferry takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def check_sizes(whole: torch.Tensor, part: torch.Tensor, parts: int) -> None:
    if whole.dtype is not part.dtype:
        raise TypeError(f"the tensors differ in type: {whole.dtype} and {part.dtype}")
    if whole.numel() != parts * part.numel():
        raise ValueError(f"a tensor has {whole.numel()} elements, where {parts} x {part.numel()} are needed")


def check_list(parts: Tensors, own: torch.Tensor, rank: int, size: int, *, may_be_uneven: bool) -> None:
    if len(parts) != size:
        raise ValueError(f"the list has {len(parts)} tensors, but the group has {size} ranks")
    for index, part in enumerate(parts):
        if index == rank or not may_be_uneven or part.dtype is not own.dtype:
            check_sizes(part, own, 1)


def split_rows(tensor: torch.Tensor, rows: Sequence[int] | None, size: int) -> list[int]:
    """Returns the bytes for each rank."""
    total = tensor.shape[0] if tensor.ndim else 1
    rows = rows or [total // size] * size
    if len(rows) != size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"the split sizes {list(rows)} do not divide {total} rows among {size} ranks")
    row_bytes = tensor.nbytes // max(total, 1)
    return [int(count) * row_bytes for count in rows]
