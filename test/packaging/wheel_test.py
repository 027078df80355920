"""Installs Ferry with pip, from a wheel and from a git URL, into fresh environments outside the checkout."""

import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from concurrent.futures import Future
from pathlib import Path

from programs import BUILD, OLD_TORCH, SOURCE, TORCH, Skip, main, python_of, run
from reports import mpirun
from tree import QUICK, commit_copy

WHEELHOUSE = Path(os.environ.get("TEST_WHEELHOUSE", SOURCE / ".wheelhouse"))
TOOLS = WHEELHOUSE / "tools/bin"

# The kernels take minutes, so this copies those of the build under test. One is left to pip's nvcc.
REUSING_NVCC = """#!/bin/sh
for word; do
    case $before in -o) output=$word ;; -MF) depfile=$word ;; esac
    before=$word
done
case $output in "" | *port_call.fatbin) ;; *)
    cp "$REUSED/$output" "$output" 2>/dev/null && echo "$output:" >"$depfile" && exit
esac
command -v nvcc >"$0.used"
exec nvcc "$@"
"""
ALLREDUCE = """
import sys, torch, torch.distributed as dist, ferry.torch
with ferry.Communicator() as comm:
    dist.init_process_group("ferry", f"file://{sys.argv[1]}", rank=comm.rank, world_size=comm.size)
values = torch.full((1000,), dist.get_rank() + 1.0)
dist.all_reduce(values)
assert values.eq(3).all() and ferry.__file__.startswith(sys.prefix)
dist.destroy_process_group()
"""
LOAD_BOTH = """
import ctypes, sys
for step in sys.argv[1:]:
    __import__(step) if step == "ferry" else ctypes.CDLL(step).ncclGetVersion(None)
print(len({line.split(None, 5)[5] for line in open("/proc/self/maps") if "libferry.so" in line}), "copy")
"""

work = tempfile.TemporaryDirectory(prefix="ferry-wheel-")
WORK = Path(work.name).resolve()
os.chdir(WORK)
os.environ.pop("PYTHONPATH", None)
os.environ.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=str(WHEELHOUSE), PIP_NO_CACHE_DIR="1")


def once(step):
    """Keeps a failure too, so that each case does not repeat a long build."""
    outcome = Future()

    def result():
        if not outcome.done():
            try:
                outcome.set_result(step())
            except Exception as error:
                outcome.set_exception(error)
        return outcome.result()

    return result


def pip(python, verb, *arguments, options=(), **variables):
    settings = (f"--config-settings=setup-args={option}" for option in options)
    run(TOOLS / "pip", "--python", python, verb, *settings, *arguments, seconds=1500, **variables)


@once
def repository():
    if not (TOOLS / "pip").exists():
        raise Skip(f"there is no {WHEELHOUSE}, which .ci/wheelhouse fills")
    return commit_copy(WORK / "repository")


@once
def wheel():
    """Built from an sdist."""
    run(TOOLS / "python", "-m", "build", "--sdist", "--outdir", WORK, repository())
    nvcc, machine = WORK / "nvcc", WORK / "machine.ini"
    nvcc.write_text(REUSING_NVCC)
    nvcc.chmod(0o755)
    machine.write_text(f"[binaries]\nnvcc = '{nvcc}'\n")
    can_reuse = shutil.which("nvcc") and "release 13." in run("nvcc", "--version").stdout
    options = (*QUICK, "-Dgpu_architectures=90", f"--native-file={machine}")
    reused = str(BUILD if can_reuse else WORK)
    pip(TOOLS / "python", "wheel", "--no-deps", next(WORK.glob("*.tar.gz")), options=options, REUSED=reused)
    return next(WORK.glob("*.whl"))


def install(name, source, options=()):
    """Returns the environment's folder of programs."""
    run(sys.executable, "-m", "venv", "--without-pip", WORK / name)
    pip(WORK / name / "bin/python", "install", source, options=options)
    return WORK / name / "bin"


@once
def from_the_wheel():
    return install("from-wheel", wheel())


@once
def from_git():
    return install("from-git", f"git+{repository().as_uri()}", (*QUICK, "-Dcuda=disabled"))


def packages_of(python):
    return Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))").stdout.strip())


def run_the_benchmark(programs):
    arguments = ("signal", "--producer", "cpu", "--parallel", "1", "--iters", "100", "-o", "json")
    run(*mpirun(2), programs / "ferry-bench", *arguments)
    records = [json.loads(line) for line in Path("report.jsonl").read_text().splitlines()]
    assert {(record["process_rank"], record["num_processes"]) for record in records} == {(0, 2), (1, 2)}


def python_with(venv, programs):
    """Lends the environment another's packages, which are too large to install again."""
    (packages_of(programs / "python") / "lent.pth").write_text(str(packages_of(python_of(venv))))
    return programs / "python"


def run_an_allreduce(programs):
    run(*mpirun(2), python_with(TORCH, programs), "-c", ALLREDUCE, programs / "store", FERRY_GPU="none")


def test_one_wheel_serves_python_3_10_and_later_and_holds_everything():
    assert re.fullmatch(r"ferry_gpu-[\d.]+-cp310-abi3-linux_\w+\.whl", wheel().name)
    names = set(zipfile.ZipFile(wheel()).namelist())
    expected = {f"ferry/{path.relative_to(SOURCE)}" for path in SOURCE.glob("include/**/*.h")}
    expected |= {str(path.relative_to(SOURCE / "python")) for path in SOURCE.glob("python/ferry/**/*.py")}
    expected |= {"ferry/lib/libferry.so.1", "ferry/lib/ferry/libferry-nccl.so", "ferry/py.typed"}
    expected |= {"ferry/triton/sm_80.bc", "ferry/triton/sm_90.bc"}
    assert expected <= names, expected - names
    assert [
        name for name in names if not name.startswith(("ferry/", "ferry_gpu-")) or name.endswith(".a")
    ] == []


def test_the_builds_requirements_bring_nvcc():
    wheel()
    assert "/nvidia/cu13/bin/nvcc" in (WORK / "nvcc.used").read_text()
    assert "built without CUDA" not in run(from_the_wheel() / "ferry-info").stdout
    assert "built without CUDA" in run(from_git() / "ferry-info").stdout


def test_auditwheel_finds_no_library_to_add():
    path = f"{TOOLS}:{os.environ['PATH']}"
    run(TOOLS / "auditwheel", "repair", "--wheel-dir", WORK / "repaired", wheel(), PATH=path)
    repaired = next(WORK.glob("repaired/*manylinux*.whl"))
    assert [name for name in zipfile.ZipFile(repaired).namelist() if ".libs" in name] == []
    assert "shm" in run(install("from-repaired", repaired) / "ferry-info").stdout


def test_the_wheels_programs_run():
    run_the_benchmark(from_the_wheel())
    run(*mpirun(2), from_the_wheel() / "ferry-check", FERRY_GPU="none")
    assert "REPORT" in run(from_the_wheel() / "ferry-plot", "--help").stdout


def test_pytorch_runs_an_allreduce_on_the_wheel():
    run_an_allreduce(from_the_wheel())


def test_mpi4py_starts_a_communicator_on_the_wheel():
    program = "import ferry, mpi4py.MPI as m; assert ferry.Communicator.from_mpi(m.COMM_WORLD).size == 2"
    run(*mpirun(2), python_with(TORCH, from_the_wheel()), "-c", program, FERRY_GPU="none")


def test_the_oldest_triton_compiles_the_wheels_bitcode():
    """Other builds take the system's clang, which may be older than pip's."""
    cases, case = SOURCE / "test/python/in_triton", "every_call_compiles_to_a_cubin"
    python = python_with(OLD_TORCH, from_the_wheel())
    done = run(python, "-B", cases / "compiler_test.py", TEST_PATTERN=case)
    assert f"<passed test_{case}>" in done.stdout, done.stderr


def test_a_process_has_one_ferry_with_the_wheels_nccl_library():
    programs = from_the_wheel()
    ask = (programs / "python", "-c", LOAD_BOTH)
    nccl = packages_of(programs / "python") / "ferry/lib/ferry/libferry-nccl.so"
    preloaded = (programs / "ferry-run", *ask, "ferry", "libnccl.so.2")
    for words in ((*ask, "ferry", nccl), (*ask, nccl, "ferry"), preloaded):
        shown = run(*words, NCCL_DEBUG="WARN").stdout
        assert "+ferry" in shown and "1 copy" in shown


def test_a_c_program_builds_against_the_wheel():
    include = run(
        from_the_wheel() / "python", "-c", "import ferry; print(ferry.get_include())"
    ).stdout.strip()
    library = Path(include).with_name("lib")
    linking = (library / "libferry.so.1", f"-Wl,-rpath,{library}")
    run("cc", SOURCE / "examples/ping_pong.c", f"-I{include}", *linking, "-o", "ping_pong")
    assert run(*mpirun(2), WORK / "ping_pong").stdout.count("right") == 2


def test_a_git_url_installs_and_runs_the_benchmark():
    run_the_benchmark(from_git())


def test_pytorch_runs_an_allreduce_on_what_a_git_url_installed():
    run_an_allreduce(from_git())


with work:
    main(globals())
