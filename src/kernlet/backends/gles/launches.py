"""Launches as a flat list of driver calls, without those that would change nothing."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

from kernlet.backends.device import Launch, Region
from kernlet.backends.gles import api
from kernlet.backends.gles.api import check, gl
from kernlet.backends.gles.programs import Program
from kernlet.backends.gpu.device import LaunchList, launch_numbers

_GROUPS_PER_AXIS = 65535  # all that is promised; two axes hold any int32


class CallList(LaunchList):
    def __init__(self, programs: list[Program], launches: list[Launch]) -> None:
        self._launches = [(programs[launch.kernel], launch) for launch in launches]
        self._calls: list[list[tuple[Any, tuple[Any, ...]]]] = [[] for _ in launches]
        self._slots = [{slot for slot, _ in launch.buffers} for launch in launches]
        # For each launch, the binding points that do not already hold the slot it wants.
        self._rebound: list[dict[int, int]] = []
        bound: dict[int, int] = {}
        for program, launch in self._launches:
            wanted = zip(program.bindings, launch.buffers, strict=True)
            self._rebound.append({point: slot for point, (slot, _) in wanted if bound.get(point) != slot})
            bound |= self._rebound[-1]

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
                    (gl.glBindBufferBase, (api.GL_SHADER_STORAGE_BUFFER, point, regions[slot].memory.handle))
                    for point, slot in self._rebound[position].items()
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
