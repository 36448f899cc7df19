"""Launches as a flat list of driver calls, without those that would change nothing."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

from kernlet.backends.device import Launch, Region
from kernlet.backends.gles import api
from kernlet.backends.gles.api import check, gl
from kernlet.backends.gles.programs import Program
from kernlet.backends.gpu.device import LaunchList, Memory, launch_numbers
from kernlet.core.errors import UnsupportedError

_GROUPS_PER_AXIS = 65535  # all that is promised; two axes hold any int32
_RANGE_ALIGNMENT = 256  # the most that a driver may ask for


def _windows(program: Program, launch: Launch, window: int) -> dict[int, tuple[int, int]]:
    """For each binding point, its slot and the byte from which a shader sees `window` bytes of that."""
    spans: dict[int, tuple[int, int, int]] = {}
    extents = launch.extents or (0,) * len(launch.buffers)
    for point, (slot, offset), extent in zip(program.bindings, launch.buffers, extents, strict=True):
        _, start, end = spans.get(point, (slot, offset, offset))
        spans[point] = slot, min(start, offset) & -_RANGE_ALIGNMENT, max(end, offset + extent)
    for _, start, end in spans.values():
        if end - start > window:
            raise UnsupportedError(
                f"got a kernel on {end - start} bytes of one buffer, expected at most {window} on this device"
            )
    return {point: (slot, start if end > window else 0) for point, (slot, start, end) in spans.items()}


class CallList(LaunchList):
    def __init__(self, programs: list[Program], launches: list[Launch], window: int) -> None:
        self._window = window
        self._launches: list[tuple[Program, Launch]] = []  # with offsets from the starts of their windows
        self._calls: list[list[tuple[Any, tuple[Any, ...]]]] = [[] for _ in launches]
        self._slots = [{slot for slot, _ in launch.buffers} for launch in launches]
        # For each launch, the binding points that do not already hold what it wants.
        self._rebound: list[dict[int, tuple[int, int]]] = []
        bound: dict[int, tuple[int, int]] = {}
        for launch in launches:
            program = programs[launch.kernel]
            wanted = _windows(program, launch, window)
            places = zip(program.bindings, launch.buffers, strict=True)
            buffers = tuple((slot, offset - wanted[point][1]) for point, (slot, offset) in places)
            self._launches.append((program, launch._replace(buffers=buffers)))
            self._rebound.append({point: part for point, part in wanted.items() if bound.get(point) != part})
            bound |= wanted

    def _binding(self, point: int, memory: Memory, start: int) -> tuple[Any, tuple[Any, ...]]:
        length = min(memory.nbytes - start, self._window)
        return gl.glBindBufferRange, (api.GL_SHADER_STORAGE_BUFFER, point, memory.handle, start, length)

    def bind(self, regions: Sequence[Region], changed: set[int]) -> None:
        for position, (program, launch) in enumerate(self._launches):
            if self._calls[position] and changed.isdisjoint(self._slots[position]):
                continue
            numbers = launch_numbers(launch, regions)
            numbers += [0] * (-len(numbers) % 4)
            uniform = (program.numbers_location, len(numbers) // 4, array.array("i", numbers).tobytes())
            rows = -(-launch.tasks // _GROUPS_PER_AXIS)
            self._calls[position] = [
                *(
                    self._binding(point, regions[slot].memory, start)
                    for point, (slot, start) in self._rebound[position].items()
                ),
                (gl.glUseProgram, (program.name,)),
                (gl.glUniform4iv, uniform),
                (gl.glDispatchCompute, (-(-launch.tasks // rows), rows, 1)),
                (gl.glMemoryBarrier, (api.GL_SHADER_STORAGE_BARRIER_BIT,)),
            ]

    def enqueue(self) -> None:
        for calls in self._calls:
            for function, args in calls:
                function(*args)
        gl.glMemoryBarrier(api.GL_BUFFER_UPDATE_BARRIER_BIT)
        check("launch a kernel")
