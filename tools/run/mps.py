"""Runs a command under a private CUDA MPS daemon. It changes no setting of the GPU.

A process of its own, the keeper, starts and stops the daemon. It stops it even if the rest are killed.
"""

import fcntl
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import command
import gpus

CONTROL = "nvidia-cuda-mps-control"
MISSING = f"{CONTROL} is not on PATH; it comes with the NVIDIA driver's compute utilities"
READY = "ready"


def is_installed() -> bool:
    return shutil.which(CONTROL) is not None


def control(variables: Mapping[str, str], *options: str, line: str = "", seconds: int = 60) -> str | None:
    """Returns what went wrong. The output goes to a file, since a daemon would keep a pipe open."""
    with tempfile.TemporaryFile("w+") as output:
        try:
            done = subprocess.run(
                (CONTROL, *options),
                input=line.encode(),
                stdout=output,
                stderr=output,
                env={**variables, "LD_PRELOAD": ""},
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return f"{CONTROL} did not answer in {seconds} s"
        output.seek(0)
        return f"{CONTROL} ended with {done.returncode}: {output.read().strip()}" if done.returncode else None


def is_running(variables: Mapping[str, str]) -> bool:
    return control(variables, line="get_server_list\n", seconds=10) is None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be. Whoever had the lock before may have removed it."""
    while True:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            continue
        try:
            about = os.fstat(descriptor)
            if about.st_uid != os.geteuid() or about.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise command.Failure(f"{folder} is not this user's alone")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists() and os.path.samestat(about, folder.stat()):
                yield
                return
        finally:
            os.close(descriptor)


def is_last(users: int) -> bool:
    try:
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def daemon(folder: Path, variables: Mapping[str, str]) -> Iterator[None]:
    """The first user of the folder starts the daemon, and the last stops it."""
    with locked(folder):
        users = os.open(folder / "users", os.O_RDWR | os.O_CREAT, 0o600)
        if is_last(users) and not is_running(variables) and (fault := control(variables, "-d")):
            shutil.rmtree(folder)
            raise command.Failure(f"cannot start MPS: {fault}")
        fcntl.flock(users, fcntl.LOCK_SH)
    try:
        yield
    finally:
        with locked(folder):
            if is_last(users):
                if fault := control(variables, line="quit\n"):
                    command.warn(f"cannot stop MPS: {fault}")
                shutil.rmtree(folder, ignore_errors=True)  # the daemon may be removing its files too
            os.close(users)


def keep(folder: Path, variables: Mapping[str, str], parent: socket.socket) -> NoReturn:
    """Keeps the daemon until the parent closes the socket, or dies."""
    try:
        os.setsid()
        with daemon(folder, variables):
            parent.sendall(READY.encode())
            parent.recv(1)
    except ConnectionError:
        pass
    except (command.Failure, OSError) as error:
        command.warn(str(error))
    finally:
        sys.stderr.flush()
        os._exit(0)


def chosen_gpus(variables: Mapping[str, str]) -> dict[str, str]:
    """The daemon numbers its GPUs from 0, and its clients' numbers count among those. UUIDs suit both."""
    chosen = variables.get("CUDA_VISIBLE_DEVICES", "")
    is_unchanged = chosen == ",".join(map(str, range(chosen.count(",") + 1)))
    if is_unchanged or not re.fullmatch(r"[\d,]+", chosen):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus.visible())}


def run(words: Sequence[str], variables: Mapping[str, str], name: str | None = None) -> NoReturn:
    """Processes that give the same name share a daemon. If one is running already, it serves."""
    if not is_installed():
        raise command.Failure(MISSING)
    if is_running(variables):
        command.become(words, variables)
    folder = Path(tempfile.gettempdir(), f"ferry-mps-{os.geteuid()}-{name or os.urandom(8).hex()}")
    folders = dict.fromkeys(("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"), str(folder))
    variables = {**variables, **chosen_gpus(variables), **folders}
    ours, theirs = socket.socketpair()
    keeper = os.fork()
    if keeper == 0:
        ours.close()
        keep(folder, variables, theirs)
    theirs.close()
    try:
        status = command.run(words, variables) if ours.recv(len(READY)) else 1
    finally:
        ours.close()
        os.waitpid(keeper, 0)
    command.end_like(status)
