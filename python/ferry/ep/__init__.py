"""Dispatch and combine for mixture-of-experts layers, with the interface of DeepEP's low-latency mode.

    export PYTHONPATH=$(python -m ferry.ep)

makes `import deep_ep` give this module. docs/ep.md describes it.
"""

import torch

from ._buffer import Buffer, Config
from ._streams import EventOverlap

__all__ = ["Buffer", "Config", "EventOverlap", "topk_idx_t"]

topk_idx_t = torch.int64


def __getattr__(name: str) -> object:
    """An AttributeError, since vLLM tells DeepEP's versions apart by `hasattr`."""
    raise AttributeError(f"ferry.ep has no {name}: of DeepEP, it has only the low-latency mode of Buffer")
