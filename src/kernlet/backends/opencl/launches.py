"""A kernel object for each launch, which keeps its arguments between runs."""

from __future__ import annotations

import array
from collections.abc import Sequence
from ctypes import addressof, c_size_t, c_void_p
from typing import Any

from kernlet.backends.device import Launch, Region
from kernlet.backends.gpu.calls import Calls
from kernlet.backends.gpu.device import LaunchList, launch_numbers
from kernlet.backends.gpu.library import release_with
from kernlet.backends.opencl.api import check, cl, create

# A kernel takes a pointer for each allocation, and then its numbers in vectors: each argument slows a launch.
NUMBERS_PER_ARGUMENT = 8
KERNEL_NAME = "KERNEL_NAME"  # in a source, until `kernel_name` replaces it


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
        self._launches = launches
        self._slots = [list(dict.fromkeys(slot for slot, _ in launch.buffers)) for launch in launches]
        self._kernels: list[c_void_p] = []
        self._is_new = True
        release_with(self, _release_kernels, self._kernels)
        self._ranges = [(c_size_t(one.tasks * one.group_size), c_size_t(one.group_size)) for one in launches]
        handle = queue.handle.value or 0
        fence = [] if queue.in_order else [(cl.clEnqueueBarrierWithWaitList, handle, 0, 0, 0)]
        calls: list[tuple[Any, ...]] = [*fence]
        for launch, ranges in zip(launches, self._ranges, strict=True):
            name = kernel_name(launch.kernel).encode()
            kernel = create(cl.clCreateKernel, program.handle, name, doing="make a kernel")
            self._kernels.append(c_void_p(kernel))
            calls += [
                (cl.clEnqueueNDRangeKernel, handle, kernel, 1, 0, *map(addressof, ranges), 0, 0, 0),
                *fence,
            ]
        calls.append((cl.clFlush, handle))
        self._calls = Calls(len(calls), give_statuses=True)
        for position, call in enumerate(calls):
            self._calls.put(position, *call)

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
        check(self._calls.replay(), "launch a kernel")
