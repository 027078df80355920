"""NVIDIA's nccl-tests on GPU 0, with checking on. NCCL_TESTS names the folder of a build with MPI."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from programs import BUILD, Skip, info, main, run

PROGRAMS = "all_reduce reduce reduce_scatter broadcast all_gather alltoall alltoallv gather scatter sendrecv"
LIBRARY = BUILD / "src/nccl/libferry-nccl.so"
ONE_GPU = BUILD / "test/nccl/libone-gpu.so"
BRIEFLY = ("-n", "2", "-w", "1", "-c", "1")
SIZES = ("-b", "128", "-e", "32M", "-f", "8", "-r", "1")
CAN_RUN = "NCCL_TESTS" in os.environ and info()["gpus"]
RANKS_AT_ONCE = 16  # with 6 blocks each, their kernels leave room on 108 SMs


def check(program, ranks, way, *arguments, **variables):
    if not CAN_RUN:
        raise Skip("it takes a GPU, and NCCL_TESTS")
    command = (Path(os.environ["NCCL_TESTS"], program + "_perf"), *BRIEFLY, *arguments)
    variables |= {"NCCL_TESTS_DEVICE": "0", "NCCL_DEBUG": "WARN", "NCCL_SOCKET_IFNAME": "=lo"}
    if way == "processes":
        launcher = ("mpirun", "-np", str(ranks), "--bind-to", "none", "-x", f"LD_PRELOAD={LIBRARY}")
        text = run(*launcher, *command, **variables).stdout
    else:
        # On one GPU, a thread's first launch of a kernel would wait for the others' collectives.
        variables |= {"CUDA_MODULE_LOADING": "EAGER", "CUDA_DEVICE_MAX_CONNECTIONS": str(4 * max(ranks, 4))}
        variables |= {"LD_PRELOAD": f"{LIBRARY} {ONE_GPU}", "OMPI_MCA_ess_singleton_isolated": "1"}
        text = run(*command, "-t" if way == "threads" else "-g", str(ranks), **variables).stdout
    rows = re.findall(r"^ +\d+ +\d+ +\w+ ", text, re.MULTILINE)
    assert "+ferry" in text and "Out of bounds values : 0 OK" in text and rows, text
    assert len(re.findall(r"# +Rank +\d", text)) == ranks, text
    return len(rows)


def every_program(ranks, way):
    programs = PROGRAMS.split() + ["hypercube"] * (ranks.bit_count() == 1)
    # MPS has only so many queues for all its clients.
    with ThreadPoolExecutor(min(RANKS_AT_ONCE // ranks, 3 if way == "threads" else ranks * 4)) as pool:
        runs = [
            pool.submit(check, program, ranks, way, *SIZES, "-G", replays, FERRY_COLL_BLOCKS="6")
            for program, replays in product(programs, "02")
        ]
    failures = [str(each.exception()) for each in runs if each.exception()]
    assert not (failures and CAN_RUN), "\n".join(failures)
    print(f"# {len(runs)} runs, {sum(each.result() for each in runs)} rows")


def every_type_and_operator(program, ranks):
    sizes = ("-b", "1000", "-e", "2M", "-f", "40")
    print(f"# {check(program, ranks, 'processes', *sizes, '-d', 'all', '-o', 'all')} rows")


def test_one_thread_with_windows():
    check("all_reduce", 4, "one thread", *SIZES, "-R", "2", "-G", "2")


def test_registered_buffers_in_groups_on_the_default_stream():
    check("all_gather", 3, "processes", *SIZES, "-R", "1", "-m", "3", "-y", "1")


def test_windows():
    check("alltoall", 4, "processes", *SIZES, "-R", "2")


cases = dict(globals())
for ranks, way in product((2, 3, 4, 8), ("processes", "threads")):
    cases[f"test_every_program_with_{ranks}_{way}"] = partial(every_program, ranks, way)
for program, ranks in (("all_reduce", 3), ("all_reduce", 8), ("reduce", 4), ("reduce_scatter", 2)):
    cases[f"test_every_type_and_operator_of_{program}_with_{ranks}"] = partial(
        every_type_and_operator, program, ranks
    )
main(cases)
