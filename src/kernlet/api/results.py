"""Memory for results on the host."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from kernlet.core import limits
from kernlet.core.errors import DeviceError

# The C library hands large blocks back to the system, and the pages of the next one must be cleared and
# mapped again. That takes longer than most operators do, so the last few large results lend their memory
# again once nothing refers to them.
RECYCLED_FROM = 4 << 20
_RECYCLED_BYTES = 256 << 20
_blocks: list[np.ndarray] = []


def _references(block: np.ndarray) -> int:
    return sys.getrefcount(block)


def _recycled(nbytes: int) -> np.ndarray:
    for _ in range(len(_blocks)):
        try:
            block = _blocks.pop(0)  # atomic, so no other thread can choose it too
        except IndexError:
            break
        unused = np.empty(0)  # as many references as a block that no result holds
        if block.nbytes == nbytes and _references(block) == _references(unused):
            return block
        _blocks.append(block)
    return np.empty(nbytes, np.uint8)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        if not RECYCLED_FROM <= nbytes <= _RECYCLED_BYTES - 64:
            if nbytes > _RECYCLED_BYTES:
                limits.require_memory(nbytes, f"a result of {dtype}{list(shape)}")
            return np.empty(shape, dtype)
        block = _recycled(nbytes + 64)
    except (MemoryError, ValueError):
        raise DeviceError(f"cannot allocate a result of {dtype}{list(shape)}") from None
    _blocks.append(block)
    while len(_blocks) > 4 or sum(kept.nbytes for kept in tuple(_blocks)) > _RECYCLED_BYTES:
        del _blocks[:1]
    return np.ndarray(shape, dtype, block, -block.ctypes.data % 64)
