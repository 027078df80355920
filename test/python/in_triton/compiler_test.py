"""Compiles kernels as a launch does, for GPUs that are not there, and reads the code."""

import ast
import itertools
import os
import re
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import every_call as kernels
import ferry
import ferry.triton as ft
import triton
import triton.language as tl
from one_job import run_cases
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import MockTensor
from triton.tools.tensor_descriptor import TensorDescriptor

SOURCE = Path(__file__).resolve().parents[3]
ARCHITECTURES = 80, 90, 100, 120
sys.modules["torch"] = SimpleNamespace(Tensor=type("Tensor", (), {}))  # the real one takes seconds to import
folder = tempfile.TemporaryDirectory()
triton.knobs.cache.dir = folder.name
triton.runtime.cache.triton_key = lambda: "the cache is new, so Triton need not hash its own files"

comm = ferry.Communicator(gpu=None)
channel = comm.channel(0)
ARGUMENTS = {
    "port": channel.port,
    "team": comm.team(comm.alloc(16)).port,
    **dict.fromkeys(["table", "ports"], comm.port_table([channel]).port),
    **dict.fromkeys(["data", "out", "status"], MockTensor(tl.int32)),
    **dict.fromkeys("abc", MockTensor(tl.float16)),
    **dict.fromkeys("MNK", 4096),
    "words": MockTensor(tl.int64),
    "floats": MockTensor(tl.float32),
    "tiles": TensorDescriptor(MockTensor(tl.int32), [64, 32], [32, 1], [32, 32]),
}


def build(kernel, architecture=90, **given):
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    return kernel.warmup(grid=(1,), **{name: ARGUMENTS.get(name, 2) for name in kernel.arg_names} | given)


def checked(kernel, architecture=90, **given):
    """Returns the PTX of a kernel that has no function, unresolved or not, and spills at most one word."""
    compiled = build(kernel, architecture, **given)
    cubin = Path(folder.name, "kernel.cubin")
    cubin.write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    assert re.search("STACK:[08] ", usage), (kernel, architecture, usage)
    assert ".func" not in compiled.asm["ptx"] and f".target sm_{architecture}" in compiled.asm["ptx"]
    return compiled.asm["ptx"]


def kernel_of(path, name):
    """The rest of the program needs a GPU."""
    tree = ast.parse((SOURCE / path).read_text())
    end = next(node.end_lineno for node in tree.body if getattr(node, "name", "") == name)
    lines = (SOURCE / path).read_text().splitlines(keepends=True)[:end]
    copy = Path(folder.name, f"{name}.py")
    copy.write_text("".join(line for line in lines if not re.match("import (torch|cupy)", line)))
    return runpy.run_path(str(copy))[name]


def steps_of(ptx):
    """The instructions that order memory, and Triton's own accesses, in the order of the listing."""
    steps = {
        "barrier": r"bar(rier)?(\.cta)?\.(sync|red)",
        "tma_store": r"cp\.async\.bulk\.tensor\.2d\.global",
        "tma_load": r"cp\.async\.bulk\.tensor\.2d\.shared",
        "tma_done": r"cp\.async\.bulk\.wait_group 0",
        "tma_fence": r"fence\.proxy\.async\.global",
        "signal": r"red\.release\.sys",
        "acquire": r"ld\.acquire\.sys",
    }
    pattern = "|".join(f"(?P<{name}>{step})" for name, step in steps.items())
    return " ".join(
        name for name, _ in itertools.groupby(each.lastgroup for each in re.finditer(pattern, ptx))
    )


def refusal(kernel, **given):
    try:
        build(kernel, **given)
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        return str(error)
    raise AssertionError(f"{kernel} has compiled with {given}")


def test_every_call_compiles_to_a_cubin():
    """Each kernel gets one architecture, unless TEST_ALL_ARCHITECTURES is set."""
    calls = {name for name, call in vars(ft).items() if isinstance(call, triton.JITFunction)}
    assert calls <= set(re.findall(r"ft\.(\w+)", Path(kernels.__file__).read_text()))
    names = "exchange", "swap_tiles", "fetch", "broadcast", "fail", "reduce", "stride", "write_words"
    for name, architecture in zip(names, itertools.cycle(ARCHITECTURES)):
        for each in ARCHITECTURES if "TEST_ALL_ARCHITECTURES" in os.environ else [architecture]:
            checked(getattr(kernels, name), each)


def test_barriers_and_fences_lie_between_a_programs_accesses_and_the_calls():
    steps = steps_of(checked(kernels.swap_tiles))
    order = "tma_store .*tma_done barrier .*signal .*barrier .*acquire .*barrier .*tma_fence .*tma_load"
    assert re.search(order, steps), steps


def test_teams_use_multimem_and_ampere_gets_nothing_newer_than_it_has():
    assert "multimem.ld_reduce.relaxed.sys.global.add.v4.f32" in checked(kernels.reduce)
    assert not re.search(r"multimem|proxy\.async|fence\.release", checked(kernels.exchange, 80))


@triton.jit
def wait_in_a_product(port, a, b, c, rounds):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for round in tl.range(rounds, num_stages=3):
        if port is not None:
            ft.poll(port)
        total = tl.dot(tl.load(a + round * 4096 + tile), tl.load(b + round * 4096 + tile), total)
    tl.store(c + tile, total)


def test_a_loop_with_a_call_loads_nothing_ahead():
    assert "async_copy_global_to_local" in build(wait_in_a_product, port=None).asm["ttgir"]
    code = build(wait_in_a_product).asm
    assert "async_copy_global_to_local" not in code["ttgir"]
    assert "acquire" in steps_of(code["ptx"]), "a call whose status is not used has been dropped"


def test_the_examples_compile_and_the_products_loop_stays_pipelined():
    checked(kernel_of("examples/triton/first_put.py", "swap"))
    matmul = kernel_of("examples/triton/allgather_matmul.py", "matmul")
    ptx = checked(matmul, num_warps=8, num_stages=4)
    assert "cp.async.cg" in ptx and "wgmma.mma_async" in ptx


def test_the_benchmark_reads_its_gate_once_outside_the_loop():
    code = build(kernel_of("bench/compare/triton/put_signal.py", "ping")).asm["ttgir"]
    assert code.count('"ferry_triton_gate"') == 1 and code.index('"ferry_triton_gate"') < code.index(
        "scf.for"
    )


@triton.jit
def put_with(port, ref, nbytes, BLOCK: tl.constexpr = False):
    ft.put(port, ref, tl.arange(0, 2) if BLOCK else 0, ref, 0, nbytes)


@triton.jit
def reduce_with(team, floats, OP: tl.constexpr):
    ft.team_reduce(team, 0, floats, 16, OP)


def test_a_wrong_argument_is_named_at_compile_time():
    tensor, table, port = ARGUMENTS["data"], ARGUMENTS["table"], ARGUMENTS["port"]
    for kernel, given, message in [
        (put_with, {"port": tensor}, "put: port must be a port, not pointer<int32>"),
        (put_with, {"port": table}, "put: port must be a port, not a port table"),
        (put_with, {"port": None}, "put: port must be a port, not None"),
        (put_with, {"ref": tensor}, "put: dst must be a region's ref, not pointer<int32>"),
        (put_with, {"nbytes": 1.5}, "put: nbytes must be an integer, not fp32"),
        (put_with, {"BLOCK": True}, "put: dst_offset must be an integer, not a block of int32"),
        (put_with, {"num_ctas": 2}, "needs num_ctas=1"),
        (put_with, {"architecture": 75}, "sm_80 or later"),
        (reduce_with, {"team": port}, "team_reduce: team must be a team's port, not a port"),
        (reduce_with, {"floats": port}, "src must be a pointer to integers or floats, not a port"),
        (reduce_with, {"OP": "average"}, "op must be one of sum, product, min, max, not 'average'"),
    ]:
        defaults = {"BLOCK": False} if kernel is put_with else {"OP": "sum"}
        assert message in (said := refusal(kernel, **defaults | given)), said


@triton.jit
def specialised(port, tiles, c, rounds):
    ft.poll(port)
    total = tl.zeros((128, 128), tl.float32)
    for round in tl.range(rounds, warp_specialize=True):
        total = tl.dot(tiles.load([0, round * 128]), tiles.load([round * 128, 0]), total)
    tl.store(c + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :], total)


def test_a_kernel_with_specialised_warps_is_refused():
    tiles = TensorDescriptor(MockTensor(tl.float16), [256, 256], [256, 1], [128, 128])
    assert "do without warp_specialize" in refusal(specialised, architecture=100, tiles=tiles)


@triton.jit(noinline=True)
def poll_apart(port):
    ft.poll(port)


@triton.jit
def poll_twice(port):
    ft.poll(port)
    poll_apart(port)


def test_a_call_in_a_noinline_function_is_refused():
    assert "cannot order a call in a noinline function" in refusal(poll_twice)


def test_another_triton_is_never_taken_in_silence():
    def imported(version):
        with patch.object(triton, "__version__", version), warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                runpy.run_path(ft._version.__file__)
            except (ImportError, RuntimeWarning) as error:
                return repr(error)

    assert re.match("ImportError.*3.6 or later, not 3.5.1", imported("3.5.1"))
    assert imported("3.6.0+git1234") is None
    assert re.match("RuntimeWarning.*not 3.100.0", imported("3.100.0"))
    for change, message in [
        (patch.object(ft._link.linked, "cache_key", "unread"), "an earlier Ferry's bitcode"),
        (patch.object(tl.core, "extern_elementwise", lambda *_, **__: tl.renamed), "renamed"),
        (patch.object(ir.module, "get_int_attr", lambda *_: None), "warps are unknown"),
    ]:
        with change, patch.object(ft._link.linked, "is_in_keys", False):
            said = refusal(triton.jit(put_with.fn), BLOCK=False)
        assert "relies on internals" in said and message in said, said


def test_a_closed_port_raises_at_the_launch_of_a_compiled_kernel():
    with comm.channel(0) as closing:
        port, table = closing.port, comm.port_table([channel, closing]).port
        build(kernels.swap_tiles, port=port)
    assert refusal(kernels.swap_tiles, port=port) == "the channel is closed"
    assert refusal(kernels.broadcast, table=table) == "a channel in the port table is closed"


def test_only_kernels_that_make_a_call_depend_on_the_bitcode():
    def keys():
        return [triton.jit(kernel.fn).cache_key for kernel in (put_with, kernels.report)]

    before = keys()
    with patch.object(ft._link, "_DIGEST", "that of other bitcode"):
        assert [one == other for one, other in zip(before, keys(), strict=True)] == [False, True]
    assert "maxnreg" not in build(wait_in_a_product, port=None).asm["ptx"]


with comm:
    run_cases(globals())
