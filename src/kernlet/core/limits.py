"""What a model or a call may ask for. Each is well above real use, and the manual states them all."""

from __future__ import annotations

import contextlib
import functools
import os

from kernlet.core.errors import DeviceError, UnsupportedError

MAX_ELEMENTS = 2**40  # of a tensor; every offset in bytes then fits 64 bits with room to spare
MAX_NODES = 200_000  # with functions expanded, and short loops written out
MAX_NESTING = 48  # of subgraphs and functions
MAX_PARTS = 65_536  # of a split
MAX_LAUNCHES = 2**20  # in one loop
MAX_SPARSE_BYTES = 1 << 30  # of a model's sparse weights, once they are dense
MAX_THREADS = 256  # on the CPU


class PastLimit(UnsupportedError):
    """Unlike other refusals, it ends the reading of a model at once."""


def require_at_most(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise PastLimit(f"got {amount} {what}, expected at most {limit}")


@functools.cache
def host_memory() -> float:
    """The machine's bytes, or its container's. Linux lends more, and ends the process that uses them."""
    amounts = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")] if hasattr(os, "sysconf") else []
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(f"/sys/fs/cgroup/{name}") as file:
            amounts.append(int(file.read()))
    return min(amounts, default=float("inf"))


def require_memory(nbytes: int, what: str) -> None:
    if nbytes > 1 << 24 and nbytes > host_memory():
        raise DeviceError(f"cannot allocate {what}: {nbytes} bytes, on a host that has {host_memory()}")
