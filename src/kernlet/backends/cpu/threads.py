"""The process's one pool of native threads."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from typing import Any

import numpy as np

from kernlet.backends.cpu import host, layout, system
from kernlet.backends.cpu.linker import Image
from kernlet.core import cache, limits

SPIN_SECONDS = 50e-6  # longer, and two processes that share cores starve each other


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _compile_scheduler() -> bytes:
    from kernlet.backends.cpu import entry, machine, scheduler

    return machine.current().build(scheduler.source() + entry.source(), scheduler.ENTRIES + entry.ENTRIES)


def scheduler_code() -> bytes:
    return cache.remembered(cache.key("scheduler", host.identity(), layout.TUPLE_ITEMS), _compile_scheduler)


class ThreadPool:
    """Workers sleep on CPython's portable locks, and never take the GIL."""

    def __init__(self) -> None:
        self._image = Image(scheduler_code())
        run, self._work, self._spin, self.call = self._image.entries
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(run)
        self.run_holding_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(run)
        self._memory = np.zeros(layout.LANES + (limits.MAX_THREADS + 1) * layout.LANE_BYTES, np.uint8)
        self._words = self._memory[-self._memory.ctypes.data % 128 :][: self._memory.size - 128].view(
            np.uint64
        )
        self.address = self._words.ctypes.data
        self._set(layout.ACQUIRE, address_of(ctypes.pythonapi.PyThread_acquire_lock))
        self._set(layout.RELEASE, address_of(ctypes.pythonapi.PyThread_release_lock))
        self._set(layout.YIELD, address_of(system.yield_function()))
        self._threads = 1  # the caller is one
        self._lock = threading.Lock()
        # Workers may be spinning while the interpreter shuts down, so their code and data are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _set(self, offset: int, value: int) -> None:
        self._words[offset // 8] = value

    def _restart(self) -> None:
        """A child has none of its parent's threads."""
        threads, self._threads, self._lock = self._threads, 1, threading.Lock()
        self._words[layout.BUSY // 8 :] = 0
        self.grow(threads)

    def grow(self, threads: int) -> None:
        """If a thread cannot be started, the others steal its share."""
        if threads <= self._threads:
            return
        with self._lock:
            if self._threads == 1:
                self._set(layout.SPINS, self._spins())
            for thread in range(self._threads, threads):
                lane = layout.LANES + thread * layout.LANE_BYTES
                lock = python_function("PyThread_allocate_lock", ctypes.c_void_p)()
                python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
                self._set(lane + layout.LOCK, lock)
                self._set(lane + layout.ARGUMENT, self.address)
                self._set(lane + layout.ARGUMENT + 8, thread)
                start = python_function("PyThread_start_new_thread", ctypes.c_ulong, *[ctypes.c_void_p] * 2)
                start(self._work, self.address + lane + layout.ARGUMENT)
                self._threads = thread + 1

    def _spins(self) -> int:
        """A pause lasts from a few cycles to over a hundred, depending on the processor."""
        spin, count, seconds = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(self._spin), 1000, []
        for _ in range(3):
            start = time.perf_counter()
            spin(count)
            seconds.append(time.perf_counter() - start)
        return int(count * SPIN_SECONDS / min(seconds))
