"""PyTorch's reductions and types, as Ferry's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._tensor import DATATYPES

_TYPE_CODES = {getattr(torch, name): each.code for name, each in DATATYPES.items() if each.code is not None}
BYTE = _TYPE_CODES[torch.bool] = _TYPE_CODES[torch.uint8]

_CODES = {"SUM": 0, "PRODUCT": 1, "MIN": 2, "MAX": 3, "AVG": 4, "PREMUL_SUM": 5}
SUM = _CODES["SUM"]
_OF_BOOLS = {"SUM": "MAX", "BOR": "MAX", "PRODUCT": "MIN", "BAND": "MIN", "AVG": "", "PREMUL_SUM": ""}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class Reduction(NamedTuple):
    dtype: torch.dtype  # of what Ferry sees as an element
    type: int
    code: int
    bitwise: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None  # which Ferry lacks
    factor: Any = None


@functools.cache
def _look_up(op: int, dtype: torch.dtype) -> Reduction:
    asked = dist.ReduceOp.RedOpType(op).name
    name = _OF_BOOLS.get(asked, asked) if dtype is torch.bool else asked
    element = dtype.to_real() if dtype.is_complex and name in ("SUM", "AVG", "PREMUL_SUM") else dtype
    if element not in _TYPE_CODES or not (name in _CODES or name in _BITWISE and not dtype.is_floating_point):
        raise TypeError(f"Ferry cannot reduce {dtype} with ReduceOp.{asked}")
    if name == "PREMUL_SUM" and not element.is_floating_point:
        raise TypeError(f"ReduceOp.PREMUL_SUM needs floats, not {dtype}")
    return Reduction(element, _TYPE_CODES[element], _CODES.get(name, SUM), _BITWISE.get(name))


def reduction_of(options: Any, dtype: torch.dtype) -> Reduction:
    op, factor = options.reduceOp.__getstate__()
    reduction = _look_up(op.value, dtype)
    return reduction if factor is None else reduction._replace(factor=factor)
