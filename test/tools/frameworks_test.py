"""Transfers PyTorch and CuPy arrays, from each of their allocators, between two processes."""

import importlib.util
import shutil
import sys
from pathlib import Path

from programs import Skip, info, main, run


def exchange(frameworks, variant, way, **variables):
    if not info()["gpus"]:
        raise Skip("there is no GPU")
    for name in frameworks.split("+"):
        if not importlib.util.find_spec(name):
            raise Skip(f"{name} is not installed")
    if not shutil.which("mpirun"):
        raise Skip("there is no mpirun")
    program = (sys.executable, "-B", Path(__file__).with_name("tensors.py"), frameworks, variant, way)
    run("mpirun", "-np", "2", "--bind-to", "none", *program, **variables)


def test_torch_tensors_go_by_legacy_ipc():
    exchange("torch", "direct", "legacy-ipc", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False")


def test_torch_tensors_in_expandable_segments_go_by_descriptors_and_in_a_graph():
    exchange("torch", "graph", "descriptor", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")


def test_torch_tensors_from_the_default_pool_are_staged():
    exchange("torch", "direct", "staged", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


def test_torch_may_block_the_driver_behind_a_kernel_that_puts_directly():
    exchange("torch+cupy", "short", "legacy-ipc")


def test_torch_may_block_the_driver_behind_a_kernel_that_puts_through_the_proxy():
    exchange("torch+cupy", "long", "legacy-ipc")


def test_cupy_arrays_go_by_legacy_ipc():
    exchange("cupy", "pooled", "legacy-ipc")


def test_managed_cupy_arrays_are_staged():
    exchange("cupy", "managed", "staged")


main(globals())
