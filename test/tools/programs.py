"""Helpers for the Python tests: finding Ferry's programs, running them, and printing TAP."""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_FOLDER", SOURCE / "build"))
BENCH = str(BUILD / "bench/ferry-bench")
CHECK = str(BUILD / "tools/ferry-check")
INFO = str(BUILD / "tools/ferry-info")
# What .ci/torch installs: the newest PyTorch and Triton, and PyTorch 2.11 with Triton 3.6.
TORCH = Path(os.environ.get("TEST_TORCH_VENV", SOURCE / ".venv-torch"))
OLD_TORCH = Path(os.environ.get("TEST_OLD_TORCH_VENV", SOURCE / ".venv-torch-old"))

# Each test has its own: in a shared folder, a job that ends can remove what another is making.
MPI_FOLDER = tempfile.TemporaryDirectory(prefix="ferry-mpi-")
# Ranks connect on this machine only, even as root and with more ranks than cores.
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_btl": "^tcp,openib,ofi",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_orte_tmpdir_base": MPI_FOLDER.name,
}
# ferry-info tries every provider of libfabric, and `net` of 1.17 leaks where LeakSanitizer sees it.
PROVIDER = {"FI_PROVIDER": "^net"}


class Skip(Exception):
    pass


def run(
    *command: str | Path, status: int = 0, seconds: int = 400, **variables: str
) -> subprocess.CompletedProcess[str]:
    environment = {**PROVIDER, **os.environ, **MPI_SETTINGS, "FERRY_TIMEOUT_MS": "60000", **variables}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == status, f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def python_of(venv: Path) -> Path:
    if not (venv / "bin/python").exists():
        raise Skip(f"there is no {venv}, which .ci/torch installs")
    return venv / "bin/python"


def info(**variables: str) -> Any:
    return json.loads(run(INFO, "--json", status=0, seconds=400, **variables).stdout)


def main(names: Mapping[str, Callable[[], None]]) -> None:
    cases = [(name.removeprefix("test_"), case) for name, case in names.items() if name.startswith("test_")]
    cases = [(name, case) for name, case in cases if os.environ.get("TEST_PATTERN", "") in name]
    failed = False
    for number, (name, case) in enumerate(cases, 1):
        try:
            case()
            print(f"ok {number} - {name}")
        except Skip as why:
            print(f"ok {number} - {name} # SKIP {why}")
        except Exception:
            traceback.print_exc()
            print(f"not ok {number} - {name}")
            failed = True
    print(f"1..{len(cases)}")
    sys.exit(failed)
