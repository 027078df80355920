"""ferry.triton, and the device header under clang. The cases in in_triton/ run in one job for each file."""

import functools
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from programs import BUILD, OLD_TORCH, SOURCE, TORCH, Skip, main, python_of, run
from reports import mpirun, need_gpu

CASES = Path(__file__).with_name("in_triton")
BENCHMARK = SOURCE / "bench/compare/triton/ping.cu"
INCLUDE = f"-I{SOURCE / 'include'}"
# The wheel's test runs this long case on the oldest Triton.
IN_WHEEL_TEST = "" if "TEST_ALL_ARCHITECTURES" in os.environ else "every_call_compiles_to_a_cubin"
folder = tempfile.TemporaryDirectory()
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each job would compile PyTorch's and Triton's sources


def compile_with(venv, **variables):
    return run(python_of(venv), CASES / "compiler_test.py", **variables)


def on_cpu_ranks(**variables):
    python, library = python_of(TORCH), Path(folder.name, "calls.so")
    sources = SOURCE / "python/ferry/triton/calls.cu", BENCHMARK
    ferry = f"-L{BUILD}/src", "-lferry", f"-Wl,-rpath,{BUILD}/src"
    run("c++", "-x", "c++", "-D__global__=", "-shared", "-fPIC", INCLUDE, *sources, *ferry, "-o", library)
    program = CASES / "on_cpu.py", library, CASES / "calls_test.py", "shm", "tcp"
    return run(*mpirun(2), python, *program, TRITON_INTERPRET="1", FERRY_GPU="none", **variables)


def on_gpus(**variables):
    need_gpu()
    if not all(map(importlib.util.find_spec, ("torch", "triton", "cupy"))):
        raise Skip("PyTorch, Triton or CuPy is not installed")
    program = CASES / "calls_test.py", "cuda_ipc", "tcp"
    return run(*mpirun(2), sys.executable, *program, FERRY_TIMEOUT_MS="20000", **variables)


def cases_of(prefix, file, ranks, job, left_out=""):
    @functools.cache
    def outcome():
        try:
            if not (BUILD / "python/ferry/triton/sm_90.bc").exists():
                raise Skip("this build has no bitcode, for lack of clang")
            return job(
                TEST_PREFIX=prefix,
                TEST_LEFT_OUT=f"test_{left_out}",
                FERRY_SOCKET_IFNAME="lo",
                OMP_NUM_THREADS="1",
            )
        except Exception as error:
            return error

    def case(name):
        if isinstance(done := outcome(), Exception):
            raise done
        assert done.stdout.count(f"<passed test_{name}>") == ranks, done.stdout + done.stderr

    names = re.findall(r"^def test_(\w+)", (CASES / file).read_text(), re.MULTILINE)
    return {f"test_{prefix}_{name}": functools.partial(case, name) for name in names if name != left_out}


def test_the_device_header_compiles_under_clang_with_no_other_header():
    if not (clang := shutil.which("clang") or shutil.which("clang-14")):
        raise Skip("clang is not installed")
    options = "-x", "cuda", "--cuda-gpu-arch=sm_80", "-nostdinc", "-nocudainc", "-nocudalib", INCLUDE
    warnings = "-Wall", "-Wextra", "-Werror", "-Wno-unknown-cuda-version"
    for side in "--cuda-device-only", "--cuda-host-only":
        run(clang, *options, *warnings, side, "-fsyntax-only", "-include", "ferry/device.h", os.devnull)


def test_the_benchmarks_cuda_c_compiles():
    if not shutil.which("nvcc"):
        raise Skip("nvcc is not installed")
    run("nvcc", INCLUDE, "-arch=sm_90", "-ptx", BENCHMARK, "-o", Path(folder.name, "ping.ptx"))


main(
    {
        **globals(),
        **cases_of(
            "oldest_triton", "compiler_test.py", 1, functools.partial(compile_with, OLD_TORCH), IN_WHEEL_TEST
        ),
        **cases_of("newest_triton", "compiler_test.py", 1, functools.partial(compile_with, TORCH)),
        **cases_of("on_cpu_ranks", "calls_test.py", 2, on_cpu_ranks),
        **cases_of("on_gpus", "calls_test.py", 2, on_gpus),
    }
)
