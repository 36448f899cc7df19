"""What running generated code takes from Linux, macOS or Windows."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from ctypes import c_size_t, c_void_p
from typing import Any

from kernlet.core.errors import DeviceError

# Generated functions call each other as on Linux. Only those that meet the interpreter follow Windows.
IS_WINDOWS = sys.platform == "win32"
C_CONVENTION = "win64cc" if IS_WINDOWS else "ccc"
# Windows grows a stack one page at a time, and keeps nothing beyond its top.
STACK_ATTRIBUTES = ' noredzone "probe-stack"="inline-asm"' if IS_WINDOWS else ""

_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x4, 0x20  # Windows'
_MAP_JIT = 0x800  # macOS's


@functools.cache
def library() -> Any:
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32", use_last_error=True)
    return ctypes.CDLL(None, use_errno=True)


def yield_function() -> Any:
    return library().SwitchToThread if IS_WINDOWS else library().sched_yield


class Code:
    """A copy of machine code at `start`, which the processor may run while this object lives."""

    def __init__(self, code: bytes) -> None:
        try:
            self._place(code)
        except OSError as error:
            raise DeviceError(
                f"this host forbids executable memory ({error.strerror}), which the CPU device needs"
            ) from None

    if sys.platform == "win32":

        def _place(self, code: bytes) -> None:
            kernel, size = library(), c_size_t(len(code))
            kernel.VirtualAlloc.restype = c_void_p
            self.start = kernel.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)
            if not self.start:
                raise ctypes.WinError(ctypes.get_last_error())
            start = c_void_p(self.start)
            weakref.finalize(self, kernel.VirtualFree, start, c_size_t(0), _RELEASE).atexit = False
            ctypes.memmove(start, code, len(code))
            if not kernel.VirtualProtect(start, size, _EXECUTE_READ, ctypes.byref(ctypes.c_uint32())):
                raise ctypes.WinError(ctypes.get_last_error())
            kernel.FlushInstructionCache(c_void_p(-1), start, size)  # -1 is this process

    else:

        def _place(self, code: bytes) -> None:
            if sys.platform != "darwin":
                return self._place_and_protect(code)
            try:
                self._place_for_jit(code)
            except OSError:  # a hardened Python is entitled to one way or the other
                self._place_and_protect(code)
            library().sys_icache_invalidate(c_void_p(self.start), c_size_t(len(code)))  # Linux does so itself

        def _map(self, nbytes: int, flags: int, protection: int) -> None:
            protection |= mmap.PROT_READ | mmap.PROT_WRITE
            self._memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | flags, protection)
            self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

        def _place_and_protect(self, code: bytes) -> None:
            self._map(len(code), 0, 0)
            self._memory.write(code)
            if library().mprotect(c_void_p(self.start), c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

        def _place_for_jit(self, code: bytes) -> None:
            """Each thread sees such memory as either writable or executable."""
            self._map(len(code), _MAP_JIT, mmap.PROT_EXEC)
            library().pthread_jit_write_protect_np(0)
            try:
                self._memory.write(code)
            finally:
                library().pthread_jit_write_protect_np(1)
