"""PyTorch programs, under torchrun with libferry-nccl.so preloaded. Each checks its own results."""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
from functools import cache

from programs import BUILD, SOURCE, Skip, info, main, run

EXAMPLES = SOURCE / "examples/pytorch"
SETTINGS = {
    "LD_PRELOAD": str(BUILD / "src/nccl/libferry-nccl.so"),
    "NCCL_DEBUG": "INFO",
    "NCCL_SOCKET_IFNAME": "=lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


def free_port():
    if not info()["gpus"]:
        raise Skip("there is no GPU")
    if not importlib.util.find_spec("torch"):
        raise Skip("torch is not installed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(ranks, script, **variables):
    launcher = (sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}")
    address = ("--master-addr=127.0.0.1", "--master-port=" + free_port())
    done = run(*launcher, *address, EXAMPLES / script, **SETTINGS, **variables)
    assert "+ferry" in done.stdout and "all is well" in done.stdout, done.stdout
    print("".join(f"# {line}\n" for line in done.stdout.splitlines()), end="")
    return done


def over_ucx():
    if not any(entry["name"] == "ucx" and entry["usable"] for entry in info()["transports"]):
        raise Skip("UCX is not usable")
    return {"FERRY_TRANSPORT": "ucx", "FERRY_ISLAND_SIZE": "1"}


def test_collectives():
    torchrun(3, "collectives.py")


def test_collectives_on_non_blocking_communicators():
    torchrun(2, "collectives.py", TORCH_NCCL_USE_COMM_NONBLOCKING="1")


def test_collectives_over_ucx():
    assert "joined by ucx" in torchrun(2, "collectives.py", **over_ucx()).stderr


def test_training():
    torchrun(4, "train.py")


def test_training_over_ucx():
    assert "joined by ucx" in torchrun(2, "train.py", **over_ucx()).stderr


@cache
def parallel_training():
    """One job serves three tests, since starting it takes most of the time."""
    return torchrun(4, SOURCE / "test/nccl/parallel_training.py", FERRY_COLL_BLOCKS="8").stdout


def test_fsdp2():
    assert "fsdp2 gives one process's gradients" in parallel_training()


def test_tensor_parallelism():
    assert "tensor_parallelism gives one process's gradients" in parallel_training()


def test_pipeline_parallelism():
    assert "pipeline_parallelism gives one process's gradients" in parallel_training()


def test_the_others_raise_an_error_when_a_rank_is_killed():
    """Without torchrun, which would end them itself."""
    job = {
        **os.environ,
        **SETTINGS,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": "3",
    }
    job["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # as torchrun sets it: the watchdog aborts before it exits
    job["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"  # or its watchdog holds up the exit for a minute
    command = (sys.executable, EXAMPLES / "train.py", "--kill-rank=1")
    ranks = [
        subprocess.Popen(
            command, env={**job, "RANK": rank, "LOCAL_RANK": rank}, stderr=subprocess.PIPE, text=True
        )
        for rank in "012"
    ]
    try:
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert ranks[1].returncode == -signal.SIGKILL, errors[1]
    for rank, error in zip(ranks[::2], errors[::2], strict=True):
        assert rank.returncode != 0 and "ncclRemoteError" in error and "rank 1" in error, error
        raised = [line for line in error.splitlines() if "DistBackendError" in line or "member of" in line]
        print(f"# a survivor ended with {rank.returncode}: {raised}")


main(globals())
