"""ferry-run and tools/with-mps, with stand-ins for the driver's list of GPUs and for the control of MPS."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import BUILD, SOURCE, Skip, main, run
from reports import mpirun

RUN = BUILD / "tools/ferry-run"
WITH_MPS = SOURCE / "tools/with-mps"
LIBRARY = (BUILD / "src/nccl/libferry-nccl.so").resolve()
SHOW = ("sh", "-c", 'test ! -e "$CUDA_MPS_PIPE_DIRECTORY/alive" || echo "under $CUDA_MPS_PIPE_DIRECTORY"')
ASK = (sys.executable, "-c", "import ctypes; ctypes.CDLL('libnccl.so.2').ncclGetVersion(None)")

DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return atoi(getenv("GPUS")) > 0 ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = atoi(getenv("GPUS")); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid(char *uuid, int device) {
    memset(uuid, 0xa0 + device + (getenv("FIRST_GPU") ? atoi(getenv("FIRST_GPU")) : 0), 16);
    return 0;
}
"""
CONTROL = """#!/bin/sh
alive=$CUDA_MPS_PIPE_DIRECTORY/alive
if [ "$1" = -d ]; then
    [ -z "$REFUSAL" ] || { echo "$REFUSAL"; exit 1; }
    [ ! -e "$alive" ] && : >"$alive" && echo start >>"$EVENTS"
else
    read -r line && [ -e "$alive" ] || exit 1
    [ "$line" != quit ] || { rm "$alive" && echo stop >>"$EVENTS"; }
fi
"""

work = tempfile.TemporaryDirectory(prefix="ferry-run-")
WORK = Path(work.name)
EVENTS, SCRATCH = WORK / "events", WORK / "tmp"
SCRATCH.mkdir()
(WORK / "driver.c").write_text(DRIVER)
run("cc", "-shared", "-fPIC", WORK / "driver.c", "-o", WORK / "libcuda.so.1")
# The launchers only show whether they run under MPS.
for name, text in {"nvidia-cuda-mps-control": CONTROL, "torchrun": "", "mpiexec": "", "node": ""}.items():
    (WORK / name).write_text(text or f"#!/bin/sh\n{SHOW[2]}\n")
    (WORK / name).chmod(0o755)
for name in [name for name in os.environ if name.startswith(("CUDA_", "SLURM_"))]:
    del os.environ[name]
os.environ.update(PATH=f"{WORK}:{os.environ['PATH']}", LD_LIBRARY_PATH=str(WORK), TMPDIR=str(SCRATCH))
os.environ.update(EVENTS=str(EVENTS), GPUS="2")


def take_events():
    """By now, the daemon's folder must be gone."""
    events = EVENTS.read_text().split() if EVENTS.exists() else []
    EVENTS.unlink(missing_ok=True)
    assert not list(SCRATCH.glob("ferry-mps-*"))
    return events


def uses_mps(*words, **variables):
    is_under = "under" in run(RUN, *words, **variables).stdout
    assert take_events() == (["start", "stop"] if is_under else [])
    return is_under


def started(*words, **variables):
    """Returns once the command has printed its first line."""
    process = subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env={**os.environ, **variables}
    )
    return process, process.stdout.readline()


def test_the_program_gets_ferry_for_nccl_and_keeps_what_was_preloaded():
    assert "+ferry" in run(RUN, *ASK, NCCL_DEBUG="WARN").stdout
    shown = run(RUN, RUN, "--", "printenv", "LD_PRELOAD", LD_PRELOAD="libm.so.6").stdout
    assert shown == f"{LIBRARY}:libm.so.6\n"


def test_it_works_from_a_folder_whose_name_has_a_blank():
    for path in (RUN, LIBRARY, BUILD / "src/libferry.so.1"):
        copy = WORK / "a blank" / path.parent.resolve().relative_to(BUILD.resolve()) / path.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    assert "+ferry" in run(WORK / "a blank/tools/ferry-run", *ASK, NCCL_DEBUG="WARN").stdout


def test_mps_starts_if_the_command_puts_more_ranks_here_than_there_are_gpus():
    sharing = (
        "torchrun --nproc-per-node 3 train.py",
        "torchrun --nnodes 2 --nproc_per_node=4 train.py --nproc 1",
        "mpiexec -np 3 --bind-to none true -f 2 -n 1",
        "mpiexec --map-by node -H localhost:4 -n 1 true : -n 2 true",
        "mpiexec -np 8 -H a,b --map-by ppr:4:node true",
        "--mps yes torchrun train.py",
    )
    not_sharing = (
        "torchrun --nproc-per-node 2 train.py",
        "torchrun --nproc-per-node gpu train.py",
        "mpiexec -np 2 true -N 8",
        "mpiexec -np 4 --hostfile nodes true",
        "--mps no torchrun --nproc-per-node 3 train.py",
    )
    assert [line for line in sharing if not uses_mps(*line.split())] == []
    assert [line for line in not_sharing if uses_mps(*line.split())] == []
    assert not uses_mps("torchrun", "--nproc-per-node", "3", GPUS="0")


def test_mps_starts_if_the_launcher_around_it_has_more_ranks_here_than_there_are_gpus():
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        assert uses_mps(*SHOW, **{name: "3"}) and not uses_mps(*SHOW, **{name: "2"})
    slurm = {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2"}
    assert uses_mps(*SHOW, **slurm, SLURM_NODEID="1") and not uses_mps(*SHOW, **slurm, SLURM_NODEID="2")
    assert not uses_mps(*SHOW, **slurm, SLURM_GPUS_PER_TASK="1")


def test_the_ranks_of_a_node_share_a_daemon_until_the_last_has_ended():
    words = (RUN, "sh", "-c", f"{SHOW[2]}; read -r _; {SHOW[2]}")
    ranks = [started(*words, LOCAL_WORLD_SIZE="3") for _ in range(3)]
    assert len({line for _, line in ranks}) == 1
    for process, line in ranks:
        assert line.startswith("under") and process.communicate("\n")[0] == line
    assert take_events() == ["start", "stop"]


def test_ranks_that_each_see_one_gpu_get_mps_only_if_they_share_it():
    """Slurm calls each task's GPU 0."""
    job = {"SLURM_JOB_ID": WORK.name, "SLURM_STEP_TASKS_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "0"}
    words = (RUN, "sh", "-c", f"echo $({SHOW[2]}); read -r _")
    for gpus, events in (("01", []), ("11", ["start", "stop"])):
        with ThreadPoolExecutor(2) as pool:
            ranks = list(pool.map(lambda gpu: started(*words, **job, GPUS="1", FIRST_GPU=gpu), gpus))
        for process, _ in ranks:
            process.communicate("\n")
        assert [line.startswith("under") for _, line in ranks] == [bool(events)] * 2
        assert take_events() == events


def test_it_serves_on_either_side_of_mpirun():
    if not shutil.which("mpirun"):
        raise Skip("there is no mpirun")
    for words in ((RUN, *mpirun(3)), (*mpirun(3), RUN)):
        assert run(*words, *SHOW).stdout.count("under") == 3
        events = take_events()
        assert events and events == ["start", "stop"] * (len(events) // 2)
    assert run(RUN, *mpirun(2), *ASK, NCCL_DEBUG="WARN").stdout.count("+ferry") == 2


def test_open_mpi_is_told_to_export_the_library_to_other_nodes():
    launcher = WORK / "orterun"
    launcher.write_text('#!/bin/sh\necho "(Open MPI) $* $OMPI_MCA_mca_base_env_list"\n')
    launcher.chmod(0o755)
    assert ") -x LD_PRELOAD a : -x LD_PRELOAD b" in run(RUN, launcher, "a", ":", "b").stdout
    assert ") a A=1;LD_PRELOAD" in run(RUN, launcher, "a", OMPI_MCA_mca_base_env_list="A=1").stdout
    assert "_list LD_PRELOAD;A a" in run(RUN, launcher, "--mca", "mca_base_env_list", "A", "a").stdout


def test_a_running_daemon_serves_and_chosen_gpus_keep_their_meaning():
    assert run(WITH_MPS, RUN, "--mps", "yes", *SHOW).stdout.count("under") == 1
    assert take_events() == ["start", "stop"]
    show = (WITH_MPS, "printenv", "CUDA_VISIBLE_DEVICES")
    assert run(*show, CUDA_VISIBLE_DEVICES="0,1").stdout == "0,1\n"
    assert (
        run(*show, CUDA_VISIBLE_DEVICES="3", GPUS="1").stdout == "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0\n"
    )
    assert take_events() == ["start", "stop"] * 2


def test_the_exit_status_and_signals_are_passed_on():
    for front, events in (((RUN,), []), ((RUN, "--mps", "yes"), ["start", "stop"])):
        for script, status in (("exit 7", 7), ("kill -TERM $$", -15), ("kill -PIPE $$", -13)):
            run(*front, "sh", "-c", script, status=status)
            assert take_events() == events
        wait = "import signal as s, sys; s.pthread_sigmask(s.SIG_BLOCK, {%d}); print(flush=True); "
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            process, _ = started(
                *front, sys.executable, "-c", f"{wait % number} sys.exit(s.sigwait({{{+number}}}))"
            )
            process.send_signal(number)
            assert process.wait(timeout=120) == number and take_events() == events


def test_a_kill_ends_the_command_and_the_daemon():
    process, _ = started(WITH_MPS, "sh", "-c", "echo; exec sleep 1000")
    process.kill()
    process.communicate(timeout=120)  # until all who have its output have ended
    assert take_events() == ["start", "stop"]


def test_what_goes_wrong_is_named():
    assert "the command is missing" in run(RUN, status=2).stderr
    assert "invalid choice" in run(RUN, "--mps", "often", "true", status=2).stderr
    assert 'cannot run "pigeon": No such file' in run(RUN, "pigeon", status=127).stderr
    assert "Permission denied" in run(RUN, WORK / "driver.c", status=126).stderr
    assert "no room" in run(WITH_MPS, "true", status=1, REFUSAL="no room").stderr
    assert "must stay where" in run(shutil.copy(RUN, SCRATCH), "true", status=1).stderr
    without_mps = {"PATH": str(SCRATCH), "LOCAL_WORLD_SIZE": "3"}
    assert "3 ranks will take turns" in run(sys.executable, RUN, "/bin/true", **without_mps).stderr
    assert "is not on PATH" in run(sys.executable, WITH_MPS, "/bin/true", status=1, **without_mps).stderr
    assert take_events() == []


with work:
    main(globals())
