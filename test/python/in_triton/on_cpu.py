"""Runs a program for a GPU on a CPU rank: on_cpu.py LIBRARY PROGRAM [ARGUMENT...]

Triton's interpreter runs the kernels. Ferry's calls go to LIBRARY, which is the bitcode's source and the
benchmark's CUDA C, compiled for the host. This checks the logic, and says nothing about a GPU's ordering.
"""

import ctypes
import runpy
import sys
from types import SimpleNamespace
from typing import Any

import ferry.triton
import numpy
import torch
import triton.language as tl
from ferry.triton import _link
from triton.runtime import interpreter

library = ctypes.CDLL(sys.argv[1])
semantic = interpreter.interpreter_semantic


def extern(name: str, words: list[Any], result: Any, semantic: Any, *, is_pure: bool) -> Any:
    function = library[f"ferry_triton_{name}"]
    function.restype = ctypes.c_int64 if result == tl.int64 else ctypes.c_int32
    return semantic.full([], function(*(ctypes.c_int64(word.handle.data.item()) for word in words)), result)


def launch_in_c(grid: object, block: object, arguments: tuple[Any, ...]) -> None:
    port, *numbers = arguments
    struct = ferry._library.Port.from_buffer_copy(bytes(port))
    library.ping(struct, *map(numpy.ctypeslib.as_ctypes, map(numpy.array, numbers)))


class OnHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return function(
            *args, **{key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()}
        )


_link._extern, _link._link = extern, lambda generator: None
_link.linked.__call__ = lambda self, *arguments, **keywords: self.fn(*arguments, **keywords)
vars(ferry.triton)["call"] = lambda name, *values: _link.call(tl.constexpr(name), *values, _semantic=semantic)
tl.constexpr.__rmod__ = lambda self, other: other % self.value  # its loop counters are plain integers
# The interpreter would work on copies of the tensors.
interpreter.GridExecutor._init_args_hst = lambda self, *arguments: arguments
interpreter.GridExecutor._restore_args_dev = lambda *_: None

torch.cuda.synchronize = lambda: None
torch.cuda.get_device_properties = lambda gpu: SimpleNamespace(multi_processor_count=7)
cupy: Any = SimpleNamespace(RawKernel=lambda *_, **__: launch_in_c)
sys.modules["cupy"] = cupy

sys.argv = sys.argv[2:]
with OnHost():
    runpy.run_path(sys.argv[0], run_name="__main__")
