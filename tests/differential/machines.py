"""CPUs of other kinds, played by this one, with memory that faults on any access outside a buffer."""

import ctypes
import functools
import mmap
from dataclasses import replace
from unittest import mock

import numpy as np

from kernlet.backends.cpu.device import CpuDevice
from kernlet.compiler import integers, planner

POISON = 0xFF  # NaN in every float type
_SMALL_CACHES = {"l1_bytes": 2 << 10, "l2_bytes": 16 << 10}  # so that small tensors are cut into bands

# What differs from the host's Target, and the byte dot product that the compiler is told of.
MACHINES = {
    "host": ({}, None),
    "small caches": (_SMALL_CACHES, None),
    "wide": ({"vector_bytes": 64, "registers": 32}, "dot_uint8_int8"),
    "wide, small caches": ({"vector_bytes": 64, "registers": 32, **_SMALL_CACHES}, None),
    "narrow": ({"vector_bytes": 16, "registers": 32}, "dot_int8_int8"),
    "portable": ({"vector_bytes": 16, "registers": 16, "intrinsics": frozenset(), **_SMALL_CACHES}, None),
}

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced(nbytes, at_end):
    """Poisoned bytes that end, or else begin, at a page that cannot be touched."""
    fence, inside = 16 * mmap.PAGESIZE, nbytes + -nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * fence), np.uint8)
    memory[fence : fence + inside] = POISON
    for start in (0, fence + inside):
        assert _protect(memory.ctypes.data + start, fence, 0) == 0
    return np.ndarray(nbytes, np.uint8, memory, fence + (inside - nbytes) * at_end)


class Machine(CpuDevice):
    """LLVM splits or widens the vectors that the real processor lacks."""

    at_end = True

    def __init__(self, name):
        super().__init__()
        changes, self._byte_dot = MACHINES[name]
        if self._byte_dot:
            changes = {"intrinsics": self.target.intrinsics - {"pair_sums"}, **changes}
        self.target = replace(self.target, **changes)

    def allocate(self, nbytes):
        return fenced(nbytes + -nbytes % 64, self.at_end)[:nbytes]

    def upload(self, data):
        memory = self.allocate(data.nbytes)
        memory[:] = data
        return memory

    def plan(self, graph, without):
        """Only the pass that picks operand types hears of the dot product, so kernels use its expansion."""
        told = replace(self.target, intrinsics=self.target.intrinsics | {self._byte_dot})
        rule = integers.to_native_dots(told)
        with mock.patch.object(integers, "to_native_dots", lambda _: rule):
            return planner.plan(graph, self, without=without)


machine = functools.cache(Machine)
