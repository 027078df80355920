"""Starts jobs with real launchers, on the nodes of with-cluster and with default settings.

.ci/run installs the launchers: Slurm and Open MPI 4 on PATH, Open MPI 5 and MPICH in TEST_LAUNCHERS, and
torchrun in TEST_TORCH_VENV.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from programs import BUILD, SOURCE, TORCH, Skip, main

HERE = Path(__file__).resolve().parent
RANK = str(BUILD / "test/cluster/cluster-rank")
LAUNCHERS = Path(os.environ.get("TEST_LAUNCHERS", SOURCE / ".launchers"))

# No GPU is needed, and a failure should not take ten minutes. Remote ranks inherit no variables from mpirun.
SETTINGS = ["env", "FERRY_GPU=none", "FERRY_TIMEOUT_MS=60000"]
OWN_HOMES = "HOME=/run/local"
NO_HOME = "HOME=/run/absent"
ADDRESS = "FERRY_ADDRESS=n1:29400"
KEY_FILE = Path("/run/home/.ferry-key")
THREE_RANKS = ["rank 0 of 3 on n1", "rank 1 of 3 on n1", "rank 2 of 3 on n2"]


def start(*command: str | Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        ["timeout", "-k", "5", "120", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def finish(*jobs: subprocess.Popen[str], succeeds: bool = True) -> str:
    output = "".join(job.communicate()[0] for job in jobs)
    assert all((job.returncode == 0) == succeeds for job in jobs), f"{jobs[0].args}\n{output}"
    assert "FERRY_ERR_TIMEOUT" not in output and all(job.returncode != 124 for job in jobs), output
    return output


def check_ranks(output: str, expected: Sequence[str]) -> None:
    assert sorted(re.findall(r"rank \d+ of \d+ on \w+", output)) == sorted(expected), output


def check_job(launcher: Sequence[str], *words: str, expected: Sequence[str] = THREE_RANKS) -> None:
    check_ranks(finish(start(*launcher, *SETTINGS, *words)), expected)


def failure_of(launcher: Sequence[str], *words: str) -> str:
    return finish(start(*launcher, *SETTINGS, *words), succeeds=False)


def script(text: str) -> list[str]:
    return ["sh", "-c", text.replace("PROGRAM", shlex.quote(RANK))]


def check_beside_mpi(launcher: Sequence[str], library: str | Path, *variables: str) -> None:
    """Before, during and after the program's own use of MPI."""
    for steps in (
        "ferry load init barrier finalize",
        "load init ferry barrier finalize",
        "load init finalize ferry",
    ):
        check_job(launcher, f"MPI_LIBRARY={library}", *variables, RANK, *steps.split())


def installed(path: Path) -> str:
    if not path.exists():
        raise Skip(f"there is no {path}")
    return str(path)


# ---- Open MPI ----

OPEN_MPI = ["--allow-run-as-root", "--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]


def open_mpi_4(hosts: str = "n1:2,n2:1") -> list[str]:
    if "(Open MPI) 4." not in subprocess.getoutput("mpirun --version"):
        raise Skip("the mpirun on PATH is not Open MPI 4's")
    return ["mpirun", *OPEN_MPI, "--host", hosts]


def open_mpi_5(hosts: str = "n1:2,n2:1") -> list[str]:
    return [installed(LAUNCHERS / "openmpi/bin/mpirun"), *OPEN_MPI, "--host", hosts]


def check_open_mpi(mpirun: Sequence[str]) -> None:
    """With several communicators, several programs, and no place for a key file."""
    check_job(mpirun, NO_HOME, *script("PROGRAM ferry ferry && PROGRAM ferry"), expected=3 * THREE_RANKS)
    check_job(mpirun, NO_HOME, ADDRESS, RANK, "ferry")


def test_open_mpi_4_needs_no_setting_and_no_home():
    check_open_mpi(open_mpi_4())


def test_open_mpi_5_needs_no_setting_and_no_home():
    check_open_mpi(open_mpi_5())


def test_open_mpi_4_serves_the_programs_mpi_too():
    check_beside_mpi(open_mpi_4(), "libmpi.so.40")


def test_open_mpi_5_serves_the_programs_mpi_too():
    check_beside_mpi(open_mpi_5(), LAUNCHERS / "openmpi/lib/libmpi.so.40")


def test_a_job_with_a_broadcast_tree_starts_on_three_nodes():
    expected = [f"rank {rank} of 18 on n{3 - rank // 6}" for rank in range(18)]
    check_job(open_mpi_5("n3:6,n2:6,n1:6"), RANK, "ferry", expected=expected)


def test_a_secret_that_mpirun_did_not_pass_on_is_reported():
    only_on_n1 = script('[ "$(hostname)" = n2 ] || export FERRY_SECRET=sesame; exec PROGRAM ferry')
    for variables in ([], [ADDRESS]):
        output = failure_of(open_mpi_5(), *variables, *only_on_n1)
        assert re.search(r"FERRY_ERR_DENIED: .* another secret; .*FERRY_SECRET", output), output
        assert "claims to be rank 2, and keeps waiting" in output, output


def test_variables_of_one_rank_that_mpirun_passes_on_are_refused():
    mpirun = ["env", "RANK=0", "WORLD_SIZE=1", *open_mpi_4(), "-x", "RANK", "-x", "WORLD_SIZE"]
    assert "WORLD_SIZE is 1, but Open MPI has started 3 ranks" in failure_of(mpirun, RANK, "ferry")


# ---- Hydra ----


def hydra(hosts: str = "n1:2,n2:1") -> list[str]:
    return [
        installed(LAUNCHERS / "mpich/bin/mpiexec"),
        "-launcher-exec",
        str(HERE / "ssh"),
        "-hosts",
        hosts,
        "-n",
        "3",
    ]


def test_hydra_starts_nodes_at_ferry_address_beside_the_programs_mpi():
    assert "Hydra does not say where rank 0 is: set FERRY_ADDRESS" in failure_of(hydra(), RANK, "ferry")
    check_beside_mpi(hydra(), LAUNCHERS / "mpich/lib/libmpi.so.12", ADDRESS)


def test_hydra_starts_one_node_through_wrappers():
    on_n1 = [f"rank {rank} of 3 on n1" for rank in range(3)]
    # The ranks' wrappers differ in depth. The last closes Hydra's socket, as Python's subprocess does.
    wrapper = """case $PMI_RANK in
        0) PROGRAM ferry ferry ;;
        1) timeout 100 sh -c '"$0" ferry ferry; exit' PROGRAM ;;
        2) bash -c 'exec {PMI_FD}>&-; "$0" ferry ferry; exit' PROGRAM ;;
        esac; exit"""
    check_job(hydra("n1:3"), NO_HOME, *script(wrapper), expected=2 * on_n1)


def test_hydra_without_a_size_is_refused():
    assert "with -pmi-port, Hydra does not say" in failure_of([*hydra("n1:3"), "-pmi-port"], RANK, "ferry")


# ---- Slurm ----


def srun(*options: str) -> list[str]:
    if not shutil.which("slurmctld") or not shutil.which("slurmd") or not shutil.which("srun"):
        raise Skip("Slurm is not installed")
    if not list(Path("/usr").glob("lib*/**/slurm*/cred_none.so")):
        raise Skip("this Slurm cannot run without authentication")
    deadline = time.monotonic() + 60
    while subprocess.getoutput("sinfo --noheader --format=%D --states=idle") != "3":
        assert time.monotonic() < deadline, subprocess.getoutput("sinfo; tail /run/cluster/*.log")
        time.sleep(0.1)
    return ["srun", "--kill-on-bad-exit", *(options or ["-N2", "-n3"])]


def srun_with_pmix() -> list[str]:
    command = srun("-N2", "-n3", "--mpi=pmix")
    if "pmix" not in subprocess.getoutput("srun --mpi=list"):
        raise Skip("this Slurm lacks PMIx")
    return command


def test_srun_makes_one_key_file_for_all_nodes():
    KEY_FILE.unlink(missing_ok=True)
    expected = [f"rank {rank} of 9 on n{1 + rank % 3}" for rank in range(9)]
    check_job(
        srun("-N3", "--ntasks-per-node=3", "--distribution=cyclic"),
        RANK,
        "ferry",
        "ferry",
        expected=2 * expected,
    )
    assert list(KEY_FILE.parent.glob(".ferry*")) == [KEY_FILE] and KEY_FILE.stat().st_mode & 0o777 == 0o600
    check_job(srun("-N2", "-n3", "--mpi=pmi2"), RANK, "ferry")


def test_homes_that_are_not_shared_are_reported_and_the_cures_work():
    output = failure_of(srun(), OWN_HOMES, RANK, "ferry")
    assert re.search(r"FERRY_ERR_DENIED: .*/run/local/.ferry-key: give all nodes the same file", output), (
        output
    )
    check_job(srun(), OWN_HOMES, "FERRY_SECRET=sesame", RANK, "ferry")
    finish(start(*script("ssh n1 cat /run/local/.ferry-key | ssh n2 'cat >/run/local/.ferry-key'")))
    check_job(srun(), OWN_HOMES, RANK, "ferry")


def test_srun_without_a_home_starts_only_with_pmix():
    assert "cannot make the key file /run/absent/.ferry-key" in failure_of(srun(), NO_HOME, RANK, "ferry")
    check_job(srun_with_pmix(), NO_HOME, RANK, "ferry", "ferry", expected=2 * THREE_RANKS)


def test_srun_leaves_pmix_to_the_programs_mpi():
    open_mpi_4()
    check_beside_mpi(srun_with_pmix(), "libmpi.so.40", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,tcp")


def test_a_rank_0_that_is_not_on_the_first_node_says_what_to_set():
    arbitrary = srun("-n2", "--distribution=arbitrary", "--nodelist=n2,n1")
    assert "srun does not say where rank 0 is: set FERRY_ADDRESS" in failure_of(arbitrary, RANK, "ferry")
    check_job(
        arbitrary,
        "FERRY_ADDRESS=n2:29400",
        RANK,
        "ferry",
        expected=["rank 0 of 2 on n2", "rank 1 of 2 on n1"],
    )


def test_an_mpirun_of_one_rank_in_each_of_sruns_tasks_is_a_job_of_its_own():
    inner = [hydra()[0], "-launcher", "fork", "-hosts", "localhost", "-n", "1"]
    check_job(
        [*srun("-N2", "-n2"), *inner], RANK, "ferry", expected=["rank 0 of 1 on n1", "rank 0 of 1 on n2"]
    )


# ---- torchrun, which takes seconds to load ----


def torchrun(*options: str) -> list[str]:
    return [shutil.which("torchrun") or installed(TORCH / "bin/torchrun"), "--no-python", *options]


def test_torchrun_within_srun_starts_again_after_a_failure():
    """Only n2's agent counts the restart. The worker on n1 waits until its agent ends it."""
    agent = torchrun("--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d", "--rdzv-endpoint=n1:29500")
    worker = """first=/run/local/first
        [ -e $first ] && echo "$(hostname) counts $TORCHELASTIC_RESTART_COUNT" && exec PROGRAM ferry
        touch $first; PROGRAM ferry; [ "$(hostname)" = n1 ] && exec sleep 100; exit 1"""
    output = finish(start(*srun("-N2", "-n2"), *agent, *SETTINGS, *script(worker)))
    check_ranks(output, 2 * ["rank 0 of 2 on n1", "rank 1 of 2 on n2"])
    assert "n1 counts 0" in output and "n2 counts 1" in output, output


def test_two_torchrun_jobs_on_neighbouring_ports_both_start():
    """Each job's workers wait until the other's store has its port."""
    agents = []
    for port, other in ((29500, 29501), (29501, 29500)):
        worker = (
            f"touch /run/home/{port}; until [ -e /run/home/{other} ]; do sleep .1; done; exec PROGRAM ferry"
        )
        for node in (0, 1):
            agent = torchrun("--nnodes=2", f"--node-rank={node}", "--master-addr=n1", f"--master-port={port}")
            agents.append(start("ssh", f"n{node + 1}", shlex.join([*agent, *SETTINGS, *script(worker)])))
    check_ranks(finish(*agents), 2 * ["rank 0 of 2 on n1", "rank 1 of 2 on n2"])


def enter_cluster() -> None:
    probe = "mount -t sysfs sysfs /sys && ip link add switch type bridge && ip link add type veth"
    namespaces = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*namespaces, "sh", "-c", probe], capture_output=True).returncode != 0:
        print("1..0 # SKIP cannot make and connect namespaces")
        sys.exit()
    kept = ("PATH", "PYTHONPATH", "BUILD_FOLDER", "LD_LIBRARY_PATH")
    variables = {
        name: value for name, value in os.environ.items() if name in kept or name.startswith("TEST_")
    }
    os.execve(HERE / "with-cluster", ["with-cluster", sys.executable, "-B", __file__], variables)


if not Path("/run/cluster/n3").exists():
    enter_cluster()
main(globals())
