"""Launches on buffers that are larger than a storage block: each is shown only the part that it uses."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kernlet.backends.device import Launch, Region
from kernlet.backends.gles import api
from kernlet.backends.gles.api import check, gl
from kernlet.backends.gles.context import Context
from kernlet.backends.gles.launches import CallList, dispatch_calls
from kernlet.backends.gles.programs import Program, compile_all, load_all
from kernlet.backends.gpu.device import WIDEST_ACCESS, LaunchList, launch_numbers, padded
from kernlet.backends.gpu.limits import Limits
from kernlet.core.errors import UnsupportedError

_RANGE_ALIGNMENT = 256  # the most that a driver may ask for


def check_blocks(needed: int, limits: Limits) -> None:
    if needed > limits.allocations:
        raise UnsupportedError(
            f"got a kernel whose tensors take {needed} storage blocks of {limits.allocation_bytes} bytes, "
            f"expected at most {limits.allocations} on this device"
        )


class WindowedList(LaunchList):
    """A plain CallList, for as long as every buffer fits a block."""

    def __init__(
        self, context: Context, limits: Limits, programs: list[Program], launches: list[Launch]
    ) -> None:
        self._context = context
        self._limits = limits
        self._window = max(limits.allocation_bytes & -_RANGE_ALIGNMENT, _RANGE_ALIGNMENT)
        self._launches = [(programs[launch.kernel], launch) for launch in launches]
        self._plain = CallList(programs, launches)
        self._calls: list[tuple[Any, ...]] = []
        self._numbers: list[Any] = []  # the calls point into them

    def bind(self, regions: Sequence[Region], changed: set[int]) -> None:
        if all(region.memory.nbytes <= self._window for region in regions):
            self._plain.bind(regions, set(range(len(regions))) if self._calls else changed)
            self._calls = []
        else:
            self._numbers = []
            self._calls = [call for launch in self._launches for call in self._windowed(*launch, regions)]

    def enqueue(self) -> None:
        if not self._calls:
            self._plain.enqueue()
            return
        for function, *args in self._calls:
            function(*args)
        gl.glMemoryBarrier(api.GL_BUFFER_UPDATE_BARRIER_BIT)
        check("launch a kernel")

    def _windowed(self, program: Program, launch: Launch, regions: Sequence[Region]) -> Iterator[Any]:
        spans: dict[int, tuple[Any, int, int]] = {}  # by binding point: memory, start and end
        for point, (slot, offset), extent in zip(
            program.bindings, launch.buffers, launch.extents, strict=True
        ):
            memory, at = regions[slot].memory, regions[slot].offset + offset
            _, start, end = spans.get(point, (memory, at, at))
            start = 0 if memory.nbytes <= self._window else min(start, at, memory.nbytes - 1)
            spans[point] = memory, start & -_RANGE_ALIGNMENT, max(end, at + padded(extent), start + 1)

        pages: dict[int, tuple[int, ...]] = {}
        spare = (point for point in itertools.count() if point not in spans)
        for point, (_, start, end) in spans.items():
            pages[point] = (point, *itertools.islice(spare, (end - start - 1) // self._window))
        needed = sum(map(len, pages.values()))
        check_blocks(needed, self._limits)
        for point, (memory, start, _) in spans.items():
            for page, at in zip(pages[point], itertools.count(start, self._window), strict=False):
                part = memory.handle, at, min(memory.nbytes - at, self._window)
                yield gl.glBindBufferRange, api.GL_SHADER_STORAGE_BUFFER, page, *part

        numbers = launch_numbers(launch, regions)
        for position, point in enumerate(program.bindings, 1):
            numbers[position] -= spans[point][1] // WIDEST_ACCESS
        shader = program if needed == len(spans) else self._paged(program, pages)
        calls, kept = dispatch_calls(shader, launch, numbers)
        self._numbers.append(kept)
        yield from calls

    def _paged(self, program: Program, pages: dict[int, tuple[int, ...]]) -> Program:
        from kernlet.backends.gles.paging import paged

        key = tuple(pages.items())
        if key not in program.variants:
            source = paged(program.source.decode(), pages, self._window).encode()
            (program.variants[key],) = load_all(self._context, compile_all(self._context, [source]))
        return program.variants[key]
