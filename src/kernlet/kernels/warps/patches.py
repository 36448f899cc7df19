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

_LONGEST_SIDE = 32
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
    inner_epilogue: int
    epilogue: int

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
    return [
        n for n in range(1, min(size, _LONGEST_SIDE) + 1) if 8 * (-size % n) <= size and n in _ROUND | {size}
    ]


_ROUND = {1, 2, 3, 4, 6, 7, 8, 12, 14, 16, 28, 32}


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
    for extents in itertools.product(*map(_sides, problem.extents)):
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
                and _registers(problem, patch) <= min(target.registers, 200)
            ):
                yield patch


def _registers(problem: Problem, patch: Patch) -> int:
    tile = patch.tile
    dense = (8 * tile.filters + 4 * tile.pixels) * tile.steps + 4 * tile.filters * (tile.pixels + 1)
    return 20 + max(dense, CHANNELS * (math.prod(problem.taps) + math.prod(patch.strip) + 2))


def cycles(problem: Problem, patch: Patch, target: Target) -> float:
    """As `tiles.cycles`."""
    tile, own = patch.tile, patch.tile.columns // CHANNELS
    count = problem.images * -(-problem.vectors // own)
    count *= math.prod(
        -(-size // extent) for size, extent in zip(problem.extents, patch.extents, strict=True)
    )
    groups, warps, inner = (
        -(-count // target.compute_units),
        tile.group_size // WARP,
        math.prod(region(problem, patch)),
    )
    trips, blocks = -(-inner // tile.rows), tile.pixels * tile.filters
    loads = tile.pixels * problem.steps * problem.input_loads
    dense = trips * (
        2 * blocks * problem.steps + 6 * loads + blocks * (4 * problem.inner_epilogue - 8) + 25 * tile.pixels
    )
    strips, results = math.prod(patch.strips), math.prod(patch.strip)
    rounds = -(-strips // (tile.group_size // own))
    reads = _reach(problem, patch.strip, 0) * _reach(problem, patch.strip, 1)
    strip = 8 * reads + results * CHANNELS * (math.prod(problem.taps) + problem.epilogue - 2) + 30
    start = 90 + 2 * tile.filters * problem.steps
    by_shared = target.unit_shared_bytes // _shared_bytes(problem, patch)
    resident = max(min(65536 // (_registers(problem, patch) * tile.group_size), by_shared), 1)
    needs = (
        groups * (warps * (start + dense) + -(-strips * own // WARP) * strip) / 3,
        groups
        * warps
        * (
            7 * (trips * loads + 2 * tile.filters * problem.steps)
            + 2 * math.prod(problem.taps)
            + 3 * rounds * reads
            + 4 * trips * blocks
        ),
        groups
        * ((inner + tile.columns) * problem.steps * 64 + 2 * math.prod(patch.extents) * tile.columns)
        / 40,
        -(-groups // resident) * (2.5 * (start + dense + rounds * strip) + 500 * trips + 700),
    )
    return sum(need**2 for need in needs) ** (1 / 2)
