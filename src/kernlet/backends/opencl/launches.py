"""A kernel object for each launch, which keeps its arguments between runs."""

from __future__ import annotations

import array
import ctypes
import itertools
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p

from kernlet.backends.device import Launch, Region
from kernlet.backends.gpu.device import LaunchList, launch_numbers
from kernlet.backends.gpu.library import release_with
from kernlet.backends.opencl.api import check, cl, create

# A kernel takes a pointer for each allocation, and then its numbers in vectors: each argument slows a launch.
NUMBERS_PER_ARGUMENT = 8
KERNEL_NAME = "KERNEL_NAME"  # in a source, until `kernel_name` replaces it

# Without declared argument types, a call with ready-made arguments takes a third of the time.
_enqueue = ctypes.cast(cl.clEnqueueNDRangeKernel, ctypes.PYFUNCTYPE(ctypes.c_int))


def kernel_name(position: int) -> str:
    return f"k{position}"


class Queue:
    """The handle of a command queue, which may be an out-of-order one."""

    def __init__(self, handle: int, in_order: bool) -> None:
        self.handle = c_void_p(handle)
        self.in_order = in_order

    def fence(self) -> None:
        """Makes later commands wait for earlier ones."""
        if not self.in_order:
            check(cl.clEnqueueBarrierWithWaitList(self.handle, 0, None, None), "queue a barrier")


class Program:
    def __init__(self, handle: int) -> None:
        self.handle = handle
        release_with(self, cl.clReleaseProgram, handle)


def _release_kernels(kernels: list[c_void_p]) -> None:
    for kernel in kernels:
        cl.clReleaseKernel(kernel)


class KernelList(LaunchList):
    def __init__(self, queue: Queue, program: Program, launches: list[Launch]) -> None:
        self._queue = queue
        self._launches = launches
        self._slots = [list(dict.fromkeys(slot for slot, _ in launch.buffers)) for launch in launches]
        self._kernels: list[c_void_p] = []
        self._calls = []
        self._is_new = True
        release_with(self, _release_kernels, self._kernels)
        for launch in launches:
            name = kernel_name(launch.kernel).encode()
            kernel = c_void_p(create(cl.clCreateKernel, program.handle, name, doing="make a kernel"))
            self._kernels.append(kernel)
            items, group = c_size_t(launch.tasks * launch.group_size), c_size_t(launch.group_size)
            self._calls.append((queue.handle, kernel, 1, None, byref(items), byref(group), 0, None, None))

    def bind(self, regions: Sequence[Region], changed: set[int]) -> None:
        handles = {slot: bytes(c_void_p(regions[slot].memory.handle)) for slot in changed}
        step = 4 * NUMBERS_PER_ARGUMENT
        for kernel, launch, slots in zip(self._kernels, self._launches, self._slots, strict=True):
            if not self._is_new and changed.isdisjoint(slots):
                continue
            numbers = array.array("i", launch_numbers(launch, regions)).tobytes()
            values = [handles.get(slot) for slot in slots]
            values += [numbers[at : at + step].ljust(step, b"\0") for at in range(0, len(numbers), step)]
            for position, value in enumerate(values):
                if value is not None:
                    check(cl.clSetKernelArg(kernel, position, len(value), value), "set an argument")
        self._is_new = False

    def enqueue(self) -> None:
        queue = self._queue
        queue.fence()
        for status in itertools.starmap(_enqueue, self._calls):
            if status or not queue.in_order:
                check(status, "launch a kernel")
                queue.fence()
        check(cl.clFlush(queue.handle), "start its queue")
