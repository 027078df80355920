"""A group's first communicator, which is made through PyTorch's store.

Anyone who reaches the store can read it. Within a node that gives nothing away, because Ferry's sockets there
accept only the same user. A group on several nodes needs a secret that never passes through the store.
"""

import contextlib
import itertools
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

import ferry

_CURE = "set the same FERRY_SECRET on all ranks"


def _read_key_file() -> str:
    """Keeps the rules of src/core/bootstrap/key_file.c, whose file this is."""
    path = Path.home() / ".ferry-key"
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=path.name) as draft:
            print(secrets.token_hex(16), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):  # another rank was first
                os.link(draft.name, path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), encoding="latin-1") as file:
        about, text = os.fstat(file.fileno()), file.read(64)
    if about.st_uid != os.geteuid() or about.st_mode & 0o077:
        raise PermissionError(f"other users have access to {path}, so delete it to get a new key")
    if not re.fullmatch("[0-9a-f]{32}\n?", text):
        raise OSError(f"{path} does not hold 32 hexadecimal digits, so delete it to get a new key")
    return text.strip()


def _allgather_through(store: dist.Store, rank: int, size: int) -> Callable[[bytes], list[bytes]]:
    # A store may outlive a group, and serve the next one of the same name.
    start = (store.add("ferry/starts", 1) - 1) // size
    rounds = itertools.count()

    def allgather(mine: bytes) -> list[bytes]:
        prefix = f"ferry/{start}/{next(rounds)}/"
        store.set(f"{prefix}{rank}", mine)
        keys = [f"{prefix}{each}" for each in range(size)]
        return list(store.multi_get(keys) if store.has_extended_api() else map(store.get, keys))

    return allgather


def start_through(store: dist.Store, rank: int, size: int, settings: Mapping[str, Any]) -> ferry.Communicator:
    allgather = _allgather_through(store, rank, size)
    node = socket.gethostname().encode() + Path("/proc/sys/kernel/random/boot_id").read_bytes()
    node += os.readlink("/proc/self/ns/net").encode()
    secret = settings.get("secret") or os.environ.get("FERRY_SECRET")
    if len(set(allgather(node))) > 1 and not secret:
        try:
            secret = _read_key_file()
        except (OSError, RuntimeError) as error:
            raise dist.DistBackendError(f"Ferry has no key for several nodes: {error}; or {_CURE}") from error
    comm = ferry.Communicator.from_allgather(allgather, rank, size, **{**settings, "secret": secret or ""})
    if not secret and comm.rank_info(rank).local_size < size:
        comm.close()
        raise dist.DistBackendError(f"Ferry's ranks are on several nodes, and have no key: {_CURE}")
    return comm
