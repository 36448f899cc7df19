"""Buffers of Tensors that have gone serve the next ones: NVIDIA's OpenCL waits for the GPU to free one."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernlet.backends.gpu.library import release_with

if TYPE_CHECKING:
    from kernlet.backends.gpu.device import Memory

_MOST_BUFFERS = 64


class Spares:
    """It takes no lock, since the garbage collector returns buffers on any thread at any point."""

    def __init__(self, create: Callable[[int], Memory], most_bytes: int) -> None:
        self._create = create
        self._most_bytes = most_bytes
        self._idle: list[Memory] = []

    def clear(self) -> None:
        self._idle.clear()

    def lend(self, nbytes: int) -> Memory:
        if nbytes > self._most_bytes:
            return self._create(nbytes)
        buffer = self._take(nbytes) or self._create(nbytes)
        loan = copy.copy(buffer)
        release_with(loan, self._take_back, buffer, vars(loan))
        return loan

    def _take(self, nbytes: int) -> Memory | None:
        for buffer in self._idle[::-1]:
            if buffer.nbytes == nbytes:
                with contextlib.suppress(ValueError):  # another thread was first
                    self._idle.remove(buffer)
                    return buffer
        return None

    def _take_back(self, buffer: Memory, loan: dict[str, Any]) -> None:
        buffer.user = loan["user"]  # whose queue may still be working on it
        self._idle.append(buffer)
        while len(self._idle) > _MOST_BUFFERS or sum(one.nbytes for one in self._idle[:]) > self._most_bytes:
            del self._idle[:1]
