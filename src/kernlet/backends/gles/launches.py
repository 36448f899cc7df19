"""Launches as a flat list of driver calls, without those that would change nothing."""

from __future__ import annotations

import array
import itertools
from collections.abc import Sequence
from typing import Any

from kernlet.backends.device import Launch, Region
from kernlet.backends.gles import api
from kernlet.backends.gles.api import check, gl
from kernlet.backends.gles.programs import Program
from kernlet.backends.gpu.calls import Calls
from kernlet.backends.gpu.device import LaunchList, launch_numbers
from kernlet.core.errors import UnsupportedError

_GROUPS_PER_AXIS = 65535  # all that is promised; two axes hold any int32
_CALLS_PER_LAUNCH = 4  # after its bindings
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
        self._numbers: list[array.array[int] | None] = [None] * len(launches)  # the calls point into them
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
        self._starts = [0, *itertools.accumulate(len(points) + _CALLS_PER_LAUNCH for points in self._rebound)]
        self._calls = Calls(self._starts[-1], give_statuses=False)

    def bind(self, regions: Sequence[Region], changed: set[int]) -> None:
        for position, (program, launch) in enumerate(self._launches):
            if self._numbers[position] and changed.isdisjoint(self._slots[position]):
                continue
            calls: list[tuple[Any, ...]] = []
            for point, (slot, start) in self._rebound[position].items():
                memory = regions[slot].memory
                part = memory.handle, start, min(memory.nbytes - start, self._window)
                calls.append((gl.glBindBufferRange, api.GL_SHADER_STORAGE_BUFFER, point, *part))
            numbers = array.array("i", launch_numbers(launch, regions))
            numbers.extend([0] * (-len(numbers) % 4))
            rows = -(-launch.tasks // _GROUPS_PER_AXIS)
            calls += [
                (gl.glUseProgram, program.name),
                (gl.glUniform4iv, program.numbers_location, len(numbers) // 4, numbers.buffer_info()[0]),
                (gl.glDispatchCompute, -(-launch.tasks // rows), rows, 1),
                (gl.glMemoryBarrier, api.GL_SHADER_STORAGE_BARRIER_BIT),
            ]
            for number, call in enumerate(calls, self._starts[position]):
                self._calls.put(number, *call)
            self._numbers[position] = numbers

    def enqueue(self) -> None:
        self._calls.replay()
        gl.glMemoryBarrier(api.GL_BUFFER_UPDATE_BARRIER_BIT)
        check("launch a kernel")
