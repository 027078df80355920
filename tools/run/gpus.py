"""The GPUs that CUDA shows this process."""

import ctypes
import os
import uuid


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
