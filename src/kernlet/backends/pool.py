"""The scratch memory that a device's Programs share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Block(NamedTuple):
    nbytes: int
    memory: Any


class Pool:
    """Holds as many blocks as there have been runs at once, each as large as the largest run it served."""

    def __init__(self, allocate: Callable[[int], Any], on_release: Callable[[], None] = lambda: None) -> None:
        self._on_release = on_release
        self._allocate = allocate
        self._idle: list[Block] = []  # pop and append are atomic, so there is no lock to inherit through fork

    @property
    def size(self) -> int:
        """Bytes held between runs."""
        return sum(block.nbytes for block in tuple(self._idle))

    def release(self) -> None:
        """Frees what no run is using. The next run allocates again."""
        self._idle.clear()
        self._on_release()

    def borrow(self, nbytes: int) -> Block:
        try:
            block = self._idle.pop()
            if block.nbytes >= nbytes:
                return block
            del block  # free it first: both may not fit
        except IndexError:
            pass
        return Block(nbytes, self._allocate(nbytes))

    def give_back(self, block: Block) -> None:
        self._idle.append(block)
