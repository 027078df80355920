"""Runs the cases in pytorch/ on the "newest" or the "oldest" PyTorch, or else on this Python's."""

import importlib
import importlib.util
import os
import sys

from programs import OLD_TORCH, TORCH, main, python_of

if sys.argv[1:] in (["newest"], ["oldest"]):
    venv = TORCH if sys.argv[1] == "newest" else OLD_TORCH
    if venv.exists():
        os.execv(python := python_of(venv), [python, __file__])
    if sys.argv[1] == "oldest" or not importlib.util.find_spec("torch"):
        main({"test_all": lambda: python_of(venv)})  # which skips

sys.dont_write_bytecode = False  # or each run would compile PyTorch's sources
os.environ.update(
    FERRY_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)
os.environ.update(FERRY_COLL_BLOCKS="8", PYTORCH_NVML_BASED_CUDA_CHECK="1", TORCHINDUCTOR_COMPILE_THREADS="1")
cases = {}
for name in ("calls", "training", "endings", "streams", "ep"):
    cases |= vars(importlib.import_module(f"pytorch.{name}_test"))
importlib.import_module("pytorch.jobs").be_rank_if_asked()
main(cases)
