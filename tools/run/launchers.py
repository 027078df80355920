"""What a launcher's variables, or its command line, say about the ranks on this node."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

MPI = re.compile(r"(mpirun|mpiexec|orterun|prterun)(\.\w+)?")
TORCH = re.compile(r"torchrun|torch\.distributed\.(run|launch)")
# Each is the same for all ranks of a job on one node.
JOB_IDS = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")


def job_id(variables: Mapping[str, str]) -> str:
    return " ".join(variables.get(name, "") for name in JOB_IDS)


def launch_id(variables: Mapping[str, str]) -> str:
    """It differs between launches that run at once. MPICH gives them no id, but each has its own parent."""
    return f"{os.geteuid()} {job_id(variables)} {os.getppid() if 'MPI_LOCALNRANKS' in variables else ''}"


def slurm_tasks(variables: Mapping[str, str]) -> int:
    """The list reads "4(x2),3". Tasks that are given GPUs of their own share none."""
    if "SLURM_GPUS_PER_TASK" in variables or "gpu" in variables.get("SLURM_TRES_PER_TASK", ""):
        return 1
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    nodes = {str(node): count for node, count in enumerate(n for n, k in runs for _ in range(int(k or 1)))}
    return int(nodes.get(variables.get("SLURM_NODEID", "0"), 1))


def ranks_around(variables: Mapping[str, str]) -> int:
    """Those of the innermost launcher that has started this process."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        if variables.get(name, "").isdecimal():
            return int(variables[name])
    return slurm_tasks(variables)


def values_of(option: str, words: Sequence[str]) -> list[str]:
    return [value for word, value in zip(words, words[1:], strict=False) if re.fullmatch(option, word)]


def number_of(option: str, words: Sequence[str], default: int = 1) -> int:
    """The first counts, since a later one belongs to the program."""
    values = values_of(option, words)
    return int(values[0]) if values and values[0].isdecimal() else default


def mpi_options(words: Sequence[str]) -> list[list[str]]:
    """Those of each of the programs, which ":" separates. They end at the first word that can be run."""
    programs: list[list[str]] = [[]]
    has_ended = False
    for before, word in zip(words, words[1:], strict=False):
        if word == ":":
            programs.append([])
        has_ended = word != ":" and (
            has_ended or not before.endswith(("-by", "-to")) and bool(shutil.which(word))
        )
        if not has_ended:
            programs[-1].append(word)
    return programs


def mpi_ranks(words: Sequence[str], variables: Mapping[str, str]) -> int:
    programs = mpi_options(words)
    options = [word for program in programs for word in program]
    if per_node := number_of("-N|--?(npernode|ppn|perhost)", options, 0):
        return per_node
    for mapping in values_of("--?map-by", options):
        if match := re.match(r"ppr:(\d+):node", mapping):
            return int(match[1])
    hosts = values_of("-H|-f|--?(hosts?|hostfile|machinefile)", options)
    is_elsewhere = any(not re.fullmatch(r"localhost(:\d+)?", host) for host in hosts)
    if is_elsewhere or variables.get("SLURM_JOB_NUM_NODES", "1") != "1":
        return 1
    return sum(number_of("-c|--?np?", program) for program in programs)


def ranks_within(words: Sequence[str], variables: Mapping[str, str]) -> int:
    """Those that the command will start here, or 1 if it does not say."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("-") else (word,))]
    for place, word in enumerate(words):
        if TORCH.fullmatch(os.path.basename(word)):
            return number_of("--nproc([-_]per[-_]node)?", words[place:])
        if MPI.fullmatch(os.path.basename(word)):
            return mpi_ranks(words[place:], variables)
    return 1


def is_open_mpi(program: str) -> bool:
    try:
        version = subprocess.run((program, "--version"), capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return re.search(rb"Open MPI|OpenRTE|PRRTE", version) is not None


def exporting(names: Sequence[str], words: Sequence[str], variables: dict[str, str]) -> list[str]:
    """Open MPI gives the ranks on other nodes only the variables that it is told to."""
    if not (MPI.fullmatch(os.path.basename(words[0])) and is_open_mpi(words[0])):
        return list(words)
    # It refuses -x beside a list of its own.
    if "OMPI_MCA_mca_base_env_list" in variables:
        variables["OMPI_MCA_mca_base_env_list"] += "".join(f";{name}" for name in names)
        return list(words)
    if "mca_base_env_list" in words:
        place = words.index("mca_base_env_list") + 1
        return [*words[:place], ";".join([*names, *words[place : place + 1]]), *words[place + 1 :]]
    options = [word for name in names for word in ("-x", name)]
    return [words[0], *options, *(new for word in words[1:] for new in (word, *options * (word == ":")))]
