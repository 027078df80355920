"""Turns a call in a kernel into a call of the bitcode, and has Triton link that."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from ._arguments import PORT, lower
from ._version import changed

FOLDER = Path(__file__).parent
#: By the lowest compute capability that each is for.
BITCODE = {90: FOLDER / "sm_90.bc", 80: FOLDER / "sm_80.bc"}

if not all(path.exists() for path in BITCODE.values()):
    raise ImportError("this Ferry was built without the bitcode for Triton, which needs clang 14 to 21")

_FILES = [*BITCODE.values(), *sorted(FOLDER.glob("*.py"))]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _FILES)).hexdigest()
_PARAMETERS: dict[str, list[str]] = {}


class linked(triton.JITFunction):
    """``@triton.jit`` for one of Ferry's calls. A kernel that makes it has the bitcode in its cache key."""

    is_in_keys = False

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        _PARAMETERS[function.__name__] = self.arg_names

    @property
    def cache_key(self) -> str:
        linked.is_in_keys = True
        return f"{super().cache_key}{_DIGEST}"


class _Libraries(tuple[tuple[str, str], ...]):
    """A kernel's `extern_libs`. Triton reads them once it has lowered the kernel, so they can check that."""

    module: Any
    warps: int

    def __iter__(self) -> Iterator[tuple[str, str]]:
        warps = self.module.get_int_attr("ttg.total-num-warps")
        if warps is None:
            raise RuntimeError(changed("the kernel's warps are unknown, or its IR has been overridden"))
        if warps != self.warps:
            raise ValueError("ferry.triton needs all warps at its barriers, so do without warp_specialize")
        # Triton pipelines a loop whose barrier is in another function, and so would load ahead of a wait.
        for function in self.module.str_nodebug().split("llvm.func "):
            if "call @ferry_triton_" in function and "nvvm.kernel" not in function:
                raise ValueError("ferry.triton cannot order a call in a noinline function")
        return super().__iter__()


def _link(generator: Any) -> None:
    """Adds the bitcode to the options of the compilation that is under way, which are its alone."""
    options = generator.builder.options
    if isinstance(options.extern_libs, _Libraries):
        return
    if not linked.is_in_keys:
        raise RuntimeError(changed("its cache would keep a kernel with an earlier Ferry's bitcode"))
    capability = int(options.arch.removeprefix("sm")) if options.backend_name == "cuda" else 0
    if capability < min(BITCODE):
        raise ValueError(f"ferry.triton needs an NVIDIA GPU of sm_80 or later, not {options.arch}")
    if options.num_ctas != 1:
        raise ValueError("ferry.triton needs num_ctas=1, since each CTA of a program would make the call")
    bitcode = next(path for lowest, path in BITCODE.items() if capability >= lowest)
    libraries = _Libraries((*options.extern_libs, ("ferry", str(bitcode))))
    libraries.module, libraries.warps = generator.module, options.num_warps
    object.__setattr__(options, "extern_libs", libraries)
    # Left to itself ptxas spills, and every acquire empties the cache that holds what it has spilled.
    if options.maxnreg is None:
        object.__setattr__(options, "maxnreg", min(255, 65536 // (32 * options.num_warps)))


def _extern(name: str, words: list[Any], result: Any, semantic: Any, *, is_pure: bool) -> Any:
    symbols = {(tl.int64,) * len(words): (f"ferry_triton_{name}", result)}
    return tl.core.extern_elementwise("", "", words, symbols, is_pure, _semantic=semantic)


def _emit(name: str, values: tuple[Any, ...], semantic: Any) -> Any:
    arguments = dict(zip(_PARAMETERS[name], values, strict=True))
    words = lower(name, arguments, semantic)
    if name == "port_find":
        return semantic.cast(_extern(name, words, tl.int64, semantic, is_pure=True), PORT)
    if "port" in arguments:
        parts = "gate", "posters", "ids"
        words[1:1] = [_extern(part, words[:1], tl.int64, semantic, is_pure=True) for part in parts]
    # Triton would issue a pipelined loop's loads ahead of the call. It leaves a loop with a barrier alone.
    semantic.debug_barrier()
    return _extern(name, words, tl.int32, semantic, is_pure=False)


@tl.core.builtin
def call(name: Any, *values: Any, _semantic: Any = None, _generator: Any = None) -> Any:
    """Makes the call of that name with the values of its parameters, and returns its result."""
    try:
        _link(_generator)
        return _emit(name.value, values, _semantic)
    except AttributeError as error:
        raise RuntimeError(changed(error)) from None
