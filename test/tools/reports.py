"""Helpers for the tests of ferry-bench: starting ranks, and reading their records."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from programs import BENCH, Skip, info, run

KEYS = {"test_name", "test_category", "test_config", "metrics", "num_processes", "process_rank", "timestamp"}
CPU = ("--producer", "cpu")


def mpirun(ranks: int) -> tuple[str, ...]:
    if not shutil.which("mpirun"):
        raise Skip("mpirun is not installed")
    return ("mpirun", "-np", str(ranks), "--bind-to", "none")


def need_gpu() -> None:
    if not info()["gpus"]:
        raise Skip("there is no GPU")


def report(*arguments: str, launcher: Sequence[str] = ()) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a report.jsonl")
        path.write_text("an older report\n")
        run(*launcher, BENCH, *arguments, "-o", "json", "-f", path)
        records = [json.loads(line) for line in path.read_text().splitlines()]
    for record in records:
        assert record.keys() >= KEYS and record["format_version"] == 1
        assert record["test_config"].keys() >= {"transport", "producer", "fifo_size", "hardware", "context"}
    return records
