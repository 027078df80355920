"""The GPUs that CUDA shows this process, and the other ranks of the node."""

import ctypes
import os
import re
import socket
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

PATIENCE = 10  # seconds, for the other ranks


def ask_the_driver() -> list[str]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    found = []
    for ordinal in range(count.value):
        if (
            driver.cuDeviceGet(ctypes.byref(device), ordinal) == 0
            and driver.cuDeviceGetUuid(raw, device) == 0
        ):
            found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found


def visible() -> list[str]:
    """Their UUIDs. A child asks, so that this process keeps no thread or file of the driver."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writing, " ".join(ask_the_driver()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as answer:
        found = answer.read().split()
    os.waitpid(child, 0)
    return found


def suffice(job: str, own: Sequence[str], processes: int, ranks_of_each: int) -> bool:
    """Whether the job's `processes` on this node together see a GPU for each rank. In doubt they do not.

    Each names its GPUs by abstract sockets, which the command inherits. So a later process finds them too,
    and there is nothing to remove.
    """
    deadline, seen = time.monotonic() + PATIENCE, set()
    try:
        for gpu in own:
            with socket.socket(socket.AF_UNIX) as name:
                name.bind(f"\0ferry-run/{job}/{os.getpid()}/{gpu}")
                os.set_inheritable(name.detach(), True)
        while time.monotonic() < deadline:
            names = Path("/proc/net/unix").read_text("latin-1")
            seen.update(re.findall(rf"@ferry-run/{job}/(\d+)/(\S+)", names))
            if (count := len({process for process, _ in seen})) >= processes:
                return len({gpu for _, gpu in seen}) >= count * ranks_of_each
            time.sleep(0.02)
    except OSError:
        pass
    return False
