"""One thread at a time uses a device's driver, and Ctrl-C never leaves it taken."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from kernlet.core.errors import DeviceError


def _stay(*exception: object) -> None:
    """The end of a nested use."""


class DriverLock:
    """Held around every use of a device's driver. It may be nested."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock: Any = threading.RLock()

    def _begin(self) -> None:
        """Prepares the thread that has taken the lock."""

    def _end(self) -> None:
        """Undoes as much of `_begin` as was done. It is called again if it is interrupted."""

    def __enter__(self) -> None:
        if os.getpid() != self._process:  # checked first, since the lock may have been inherited while held
            raise DeviceError(
                "this GPU device was opened before a fork, and its driver does not survive one: "
                "open it only in the child, or start processes with multiprocessing's 'spawn'"
            )
        if not self._lock._is_owned():
            self._lock.acquire()
            self._begin()

    @property
    def __exit__(self) -> Callable[..., None]:
        """An interrupt can come before a method's first line, so this also runs if `with` drops it."""
        if self._lock._is_owned():
            return _stay
        watch: list[object] = []
        leave = functools.partial(self._leave, watch)
        watch.append(weakref.ref(leave, functools.partial(self._leave, watch)))
        return leave

    def _leave(self, watch: list[object], *exception: object) -> None:
        if self._lock._is_owned():
            try:
                self._end()
            except BaseException:
                self._end()
                raise
            finally:
                self._lock.release()
        watch.clear()
