"""Runs cases on ranks that are forked from the test, since importing PyTorch takes seconds."""

import atexit
import ctypes
import faulthandler
import gc
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ferry.torch  # noqa: F401
import torch
import torch.distributed as dist
from programs import Skip, info

DEADLINE = 600  # seconds for a job
HAS_GPU = bool(info()["gpus"])
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
DEVICES = [CPU, GPU] if HAS_GPU else [CPU]

Case = Callable[[], None]
me = SimpleNamespace(rank=0, size=1, folder=Path(), gloo=None)
_together: list[Case] = []
_passed: set[str] = set()
_jobs: dict[str, Case] = {}  # what the ranks run, by the name of the case


def start(backend: str = "ferry", seconds: float = 120, store: str = "store", **options: Any) -> None:
    if HAS_GPU:
        torch.cuda.set_device(GPU)
    place = {"init_method": f"file://{me.folder / store}", "rank": me.rank, "world_size": me.size}
    dist.init_process_group(backend, timeout=timedelta(seconds=seconds), **place, **options)


def announce(name: str) -> None:
    (me.folder / name).touch()


def await_announcement(name: str) -> None:
    """The job announces "exited0" once rank 0 has, and so on."""
    while not (me.folder / name).exists():
        time.sleep(0.005)


def _be_rank(function: Case, finalizes: bool) -> None:
    log = os.open(me.folder / f"log{me.rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.dump_traceback_later(DEADLINE, exit=True)
    try:
        function()
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(99)
    faulthandler.cancel_dump_traceback_later()
    if finalizes:  # which takes PyTorch a second
        sys.exit()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)


def _has_started_cuda() -> bool:
    """An import may have, and then no forked rank can use the GPU. 3 is CUDA_ERROR_NOT_INITIALIZED."""
    return HAS_GPU and ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != 3


def be_rank_if_asked() -> None:
    if "TEST_JOB" in os.environ:
        name, rank, size, folder = os.environ["TEST_JOB"].split(" ", 3)
        me.rank, me.size, me.folder = int(rank), int(size), Path(folder)
        _be_rank(_jobs[name], finalizes=True)


def run_job(name: str, statuses: list[int], finalizes: bool = False, uses_mps: bool = True) -> list[str]:
    """Returns each rank's output. A rank that ends with another status ends the job."""
    me.folder, me.size = Path(tempfile.mkdtemp(prefix="ferry-torch-")), len(statuses)
    running, ends, starts_afresh = {}, {}, _has_started_cuda()
    sys.stdout.flush()
    gc.freeze()
    for rank in range(me.size):
        if (pid := os.fork()) == 0:
            if not uses_mps:
                os.environ["CUDA_MPS_PIPE_DIRECTORY"] = str(me.folder)  # where no daemon listens
            if starts_afresh:
                os.environ["TEST_JOB"] = f"{name} {rank} {me.size} {me.folder}"
                os.execv(sys.executable, [sys.executable, sys.argv[0]])
            me.rank = rank
            _be_rank(_jobs[name], finalizes)
        running[pid] = rank
    gc.unfreeze()
    while running:
        pid, status = os.wait()
        rank = running.pop(pid)
        ends[rank] = os.waitstatus_to_exitcode(status)
        announce(f"exited{rank}")
        if ends[rank] != statuses[rank]:
            for other in running:
                os.kill(other, signal.SIGKILL)
    logs = [(me.folder / f"log{rank}").read_text(errors="replace") for rank in range(me.size)]
    _passed.update(path.name.removeprefix("passed-") for path in me.folder.glob("passed-*"))
    shutil.rmtree(me.folder)
    report = "".join(f"rank {rank} ended with {ends[rank]}:\n{log}" for rank, log in enumerate(logs))
    assert [ends[rank] for rank in range(me.size)] == statuses, report
    return logs


def alone(
    *statuses: int, needs_gpu: bool = False, says: str = "", finalizes: bool = False, uses_mps: bool = True
) -> Callable[[Case], Case]:
    """A case with a job of its own, whose ranks must end with `statuses`. It starts its groups itself.

    A job in which a rank exits during a kernel must not use MPS. There that can destroy the other ranks' CUDA
    contexts, and leave the server unable to take the next job.
    """

    def decorate(function: Case) -> Case:
        def case() -> None:
            if needs_gpu and not HAS_GPU:
                raise Skip("there is no GPU")
            logs = run_job(function.__name__, list(statuses), finalizes, uses_mps)
            assert says in logs[0], logs[0]

        _jobs[function.__name__] = function
        return case

    return decorate


def together(function: Case) -> Case:
    """A case that shares a job of three ranks with those after it. `me.gloo` is a group of the same ranks."""
    _together.append(function)

    def from_here_on() -> None:
        start(**({"device_id": GPU} if HAS_GPU else {}))
        me.gloo = dist.new_group(backend="gloo")
        for each in _together[_together.index(function) :]:
            if os.environ.get("TEST_PATTERN", "") in each.__name__.removeprefix("test_"):
                each()
                dist.barrier(me.gloo)
                announce(f"passed-{each.__name__}")
        dist.destroy_process_group()

    def case() -> None:
        try:
            if function.__name__ not in _passed:
                run_job(function.__name__, [0] * 3)
        except AssertionError:
            # A later case that has failed runs again, and reports that itself.
            if function.__name__ not in _passed or _together[-1].__name__ in _passed:
                raise

    _jobs[function.__name__] = from_here_on
    return case
