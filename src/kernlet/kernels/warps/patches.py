"""How a dense layer with a depthwise one after it is shared out among groups and work-items."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernlet.ir.target import Target
from kernlet.ir.warps import WARP
from kernlet.kernels.gpu.operands import CHANNELS
from kernlet.kernels.warps import tiles
from kernlet.kernels.warps.tiles import Tile

_SIDES = (1, 2, 3, 4, 6, 7, 8, 12, 14, 16, 28, 32)  # of a patch: products of the strips' sides
_MOST_PRODUCTS = 144  # of a strip's vectors, each of which is code of its own


class Problem(NamedTuple):
    images: int
    extents: tuple[int, int]  # of the result
    vectors: int  # of channels
    steps: int  # of the dense layer's sums
    input_loads: int  # for a unit of its input
    taps: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    inner_extents: tuple[int, ...]  # of the dense layer's result; 0 where they are open
    inner_bytes: int  # of one of its elements

    @property
    def pixels(self) -> int:
        return math.prod(self.extents)


class Patch(NamedTuple):
    extents: tuple[int, int]  # of a group's results
    strip: tuple[int, int]  # of those that a work-item filters at once
    tile: Tile  # of the dense layer

    @property
    def strips(self) -> tuple[int, int]:
        return self.extents[0] // self.strip[0], self.extents[1] // self.strip[1]


def _reach(problem: Problem, extents: tuple[int, int], axis: int) -> int:
    """The inputs that so many results need."""
    return (
        (extents[axis] - 1) * problem.strides[axis] + (problem.taps[axis] - 1) * problem.dilations[axis] + 1
    )


def region(problem: Problem, patch: Patch) -> tuple[int, int]:
    reaches = (_reach(problem, patch.extents, axis) for axis in (0, 1))
    height, width = (
        min(reach, size or reach) for reach, size in zip(reaches, problem.inner_extents, strict=True)
    )
    return height, width


def pitch(problem: Problem, patch: Patch) -> int:
    """Elements from one pixel of the region to the next. Spare ones spread pixels over the banks."""
    return patch.tile.columns + 16 // problem.inner_bytes


def _shared_bytes(problem: Problem, patch: Patch) -> int:
    return math.prod(region(problem, patch)) * pitch(problem, patch) * problem.inner_bytes


@functools.lru_cache(256)
def ranked(problem: Problem, target: Target) -> list[Patch]:
    return sorted(_candidates(problem, target), key=lambda patch: cycles(problem, patch, target))


def _sides(size: int) -> list[int]:
    """Lengths that cover the size with little to spare."""
    return [n for n in sorted({*_SIDES, size}) if n <= min(size, _SIDES[-1]) and 8 * (-size % n) <= size]


def _candidates(problem: Problem, target: Target) -> Iterator[Patch]:
    yield Patch((1, 1), (1, 1), Tile(1, 1, 1, 1))
    widths = [
        Tile(pixels, filters, warps // across, across, 1, problem.steps)
        for pixels, filters, across, warps in itertools.product((1, 2, 4), (1, 2, 3, 4), (1, 2), (4, 8))
        if 4 * (-problem.vectors % (filters * across * tiles.FILTERS // CHANNELS)) <= problem.vectors + 8
        and (across == 1 or (problem.steps > 1 and filters < 3))
        and (pixels < 4 or problem.steps * problem.input_loads == 1)
        and warps * WARP <= target.max_group_size
    ]
    for extents in itertools.product(_sides(problem.extents[0]), _sides(problem.extents[1])):
        if extents[1] < min(problem.extents[1], 4) or extents[0] > 2 * extents[1]:
            continue
        heights = [n for n in (1, 2, 3, 4, 7) if extents[0] % n == 0]
        for strip, tile in itertools.product(
            itertools.product(heights, range(1, 3 - extents[1] % 2)), widths
        ):
            patch = Patch(extents, strip, tile)
            rounds = math.prod(patch.strips) * tile.columns // CHANNELS / tile.group_size
            if (
                0.3 <= rounds <= 4
                and math.prod((*strip, *problem.taps)) <= max(_MOST_PRODUCTS, math.prod(problem.taps))
                and _shared_bytes(problem, patch) <= min(target.shared_bytes, 64 << 10)
                and _registers(problem, patch) <= min(target.registers, 220)
            ):
                yield patch


def _registers(problem: Problem, patch: Patch) -> int:
    tile = patch.tile
    dense = (8 * tile.filters + 4 * tile.pixels) * tile.steps + 4 * tile.filters * (tile.pixels + 1)
    return 32 + max(dense, CHANNELS * (math.prod(problem.taps) + math.prod(patch.strip) + 2))


def cycles(problem: Problem, patch: Patch, target: Target) -> float:
    """A soft maximum of issuing, fetching and waiting. The constants are fitted on an NVIDIA H100."""
    tile, own = patch.tile, patch.tile.columns // CHANNELS
    places = math.prod(
        -(-size // extent) for size, extent in zip(problem.extents, patch.extents, strict=True)
    )
    groups = -(-problem.images * places * -(-problem.vectors // own) // target.compute_units)
    inner, strips = math.prod(region(problem, patch)), math.prod(patch.strips)
    trips, loads = -(-inner // tile.rows), problem.steps * problem.input_loads
    dense = trips * tile.pixels * (tile.filters * (1.7 * problem.steps + 21) + 19 * loads + 38)
    reads = _reach(problem, patch.strip, 0) * _reach(problem, patch.strip, 1)
    strip = 10 * reads + math.prod(patch.strip) * CHANNELS * (math.prod(problem.taps) + 6) + 26
    latency = 1.3 * (dense + -(-strips // (tile.group_size // own)) * strip) + 450 * trips + 900
    needs = tile.group_size, _registers(problem, patch), _shared_bytes(problem, patch)
    return math.hypot(
        0.29 * groups * (tile.group_size // WARP * dense + -(-strips * own // WARP) * strip),
        1.2 * groups * (inner + 2.3 * tile.columns) * problem.steps,
        tiles.rounds(groups, *needs, target) * latency,
    )
