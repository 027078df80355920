"""Runs a test's functions on several ranks, each a process of its own."""

import importlib.util
import inspect
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ferry
import programs

DEADLINE = 120  # seconds, for a job that takes one


def launch(size: int, *command: str | Path, **variables: str) -> list[subprocess.CompletedProcess[str]]:
    """Runs `command` on each rank, and returns how each ended. A rank calls `join` to meet the others."""
    job = {
        "TEST_ID": ferry.create_id(socket_ifname="lo", secret=variables.get("FERRY_SECRET", "")).hex(),
        "TEST_SIZE": str(size),
    }
    environment = {**os.environ, "FERRY_SOCKET_IFNAME": "lo", **job, **variables}
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(size)]
        ranks = []
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                own = environment | {"TEST_RANK": str(rank)}
                ranks.append(subprocess.Popen(command, env=own, stdout=file, stderr=file))
        deadline = time.monotonic() + DEADLINE
        for process in ranks:
            try:
                process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                process.kill()
        return [
            subprocess.CompletedProcess(command, process.wait(), log.read_text(errors="replace"))
            for process, log in zip(ranks, logs, strict=True)
        ]


def join(**settings: Any) -> ferry.Communicator:
    """Creates the communicator of the ranks that `launch` has started."""
    rank, size = int(os.environ["TEST_RANK"]), int(os.environ["TEST_SIZE"])
    return ferry.Communicator.from_id(bytes.fromhex(os.environ["TEST_ID"]), rank, size, **settings)


def on_ranks(
    size: int,
    *,
    statuses: list[int] | None = None,
    says: str = "",
    python: str | Path = sys.executable,
    **variables: str,
) -> Callable[[Callable[[ferry.Communicator], None]], Callable[[], None]]:
    """Makes a case of a function that takes the communicator. The function leaves that open or closes it."""

    def decorate(function: Callable[[ferry.Communicator], None]) -> Callable[[], None]:
        def case() -> None:
            if "TEST_RANK" in os.environ:
                return function(join())
            ends = launch(size, python, "-B", inspect.getfile(function), function.__name__, **variables)
            report = "".join(
                f"rank {i} ended with {end.returncode}:\n{end.stdout}" for i, end in enumerate(ends)
            )
            assert [end.returncode for end in ends] == (statuses or [0] * size) and says in report, report

        return case

    return decorate


@contextmanager
def raises(kind: Any, words: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), f"{error!r} does not say {words!r}"
    else:
        raise AssertionError(f"no {kind} was raised")


def need(module: str) -> Any:
    """Imports a module without which the whole test is skipped."""
    if not importlib.util.find_spec(module):
        print(f"1..0 # SKIP {module} is not installed")
        sys.exit()
    return importlib.import_module(module)


def main(names: Mapping[str, Callable[[], None]], at_once: int = 1) -> None:
    """Cases that are all `on_ranks`, and that mostly sleep, can run `at_once`."""
    if "TEST_RANK" in os.environ:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        names[sys.argv[1]]()
    elif at_once > 1 and "TEST_PATTERN" not in os.environ:
        pool = ThreadPoolExecutor(at_once)
        programs.main({name: pool.submit(case).result for name, case in names.items() if name[:5] == "test_"})
    else:
        programs.main(names)
