"""Tests ferry-bench's progress line, which is drawn on a terminal and never into a file."""

import os
import pty
import re
import subprocess

from programs import BENCH, MPI_SETTINGS, main, run
from reports import CPU, mpirun

SWEEP = (BENCH, "latency", *CPU, "--iters", "5", "--max-bytes", "32")
STEP = re.compile(r"\[[# ]+\] (\d+) of (\d+), \d+ s\r")


def on_terminal(*command, term="xterm"):
    near, far = pty.openpty()
    environment = {**os.environ, **MPI_SETTINGS, "TERM": term}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=far, env=environment) as child:
        os.close(far)
        shown = b""
        try:
            while part := os.read(near, 4096):
                shown += part
        except OSError:  # how a terminal says that its last writer has gone
            pass
    os.close(near)
    assert child.returncode == 0
    return shown.decode()


def steps(text):
    return [(int(step), int(total)) for step, total in STEP.findall(text)]


def test_a_terminal_sees_each_step_and_is_left_with_the_rows():
    for launcher in ((), mpirun(2)):
        shown = on_terminal(*launcher, *SWEEP)
        assert steps(shown) == [(step, 4) for step in (1, 2, 3, 4)]
        assert all(after.startswith("\033[K") for after in STEP.split(shown)[3::3])


def test_a_file_gets_none_even_through_the_terminal_that_mpirun_gives_a_rank():
    wrapper = ("sh", "-c", '"$@"; true', "wrapper")
    for launcher in ((), mpirun(2), (*mpirun(2), *wrapper)):
        assert "\033" not in run(*launcher, *SWEEP, TERM="xterm").stdout


def test_it_can_be_switched_off():
    assert "\033" not in on_terminal(*SWEEP, "--progress", "never")
    assert "\033" not in on_terminal(*SWEEP, term="dumb")


def test_each_benchmark_counts_its_steps_correctly():
    sizes = ("--min-bytes", "1k", "--max-bytes", "4k")
    for test, options, total in (
        ("signal", ("--parallel", "1,2"), 2),
        ("fifo", ("--parallel", "1,2"), 2),
        ("put", ("--parallel", "1,2", "--min-bytes", "8", "--max-bytes", "16"), 4),
        ("bandwidth", sizes, 18),
        ("allreduce", sizes, 3),
        ("decode", ("--sync-only",), 2),
        ("moe", ("--tokens", "2", "--hidden", "128"), 2),
        ("regions", ("--regions", "2,3"), 2),
    ):
        iters = () if test == "regions" else ("--iters", "1")
        shown = on_terminal(BENCH, test, *CPU, *options, *iters, "--progress", "always", term="dumb")
        assert steps(shown) == [(step, total) for step in range(1, total + 1)], test


main(globals())
