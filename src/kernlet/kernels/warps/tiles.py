"""How a contraction's results and sums are shared out among warps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernlet.ir.target import Target
from kernlet.ir.warps import WARP

PIXELS, FILTERS = 8, 16  # of a block, which one instruction gives
_STEP_BYTES = 64
_REGISTERS = 65536  # of a compute unit


class Problem(NamedTuple):
    images: int  # each with weights of its own
    pixels: int
    vectors: int  # blocks of filters
    steps: int  # of each sum
    taps: int
    input_loads: int  # for a unit of the input: more where it spans taps
    may_stage: bool
    copies_input: bool
    epilogue: int  # its cost
    result_bytes: int  # that a result moves, with the epilogue's operands


class Tile(NamedTuple):
    """A warp sums `pixels` by `filters` blocks. A group is `down` by `across` teams that share sums."""

    pixels: int
    filters: int
    down: int
    across: int
    team_size: int = 1
    steps: int = 1  # whose operands a warp loads at once
    stages: int = 0  # of such steps in shared memory; 0 reads the operands directly

    @property
    def group_size(self) -> int:
        return self.down * self.across * self.team_size * WARP

    @property
    def rows(self) -> int:
        """The pixels of a group."""
        return self.pixels * self.down * PIXELS

    @property
    def columns(self) -> int:
        """The channels of a group."""
        return self.filters * self.across * FILTERS

    @property
    def run(self) -> int:
        """Blocks of filters in which a work-item has consecutive channels."""
        return math.gcd(self.filters, 4 if self.team_size == 1 else 2)

    @property
    def parts(self) -> int:
        """The vectors of a work-item's sums."""
        return 2 * self.pixels * self.filters // self.run

    @property
    def shared_bytes(self) -> int:
        slabs = self.stages * self.team_size * self.steps * (self.rows + self.columns) * _STEP_BYTES
        return max(slabs, 4 * self.team_size * self.rows * self.columns if self.team_size > 1 else 0)


@functools.lru_cache(1024)
def ranked(problem: Problem, target: Target) -> list[Tile]:
    return sorted(candidates(problem, target), key=lambda tile: cycles(problem, tile, target))


def candidates(problem: Problem, target: Target) -> Iterator[Tile]:
    yield Tile(1, 1, 1, 1)
    for tile in itertools.chain(_direct(problem), _staged(problem) if problem.may_stage else ()):
        wasted = -problem.vectors % (tile.columns // FILTERS)
        if (
            2 * WARP <= tile.group_size <= min(target.max_group_size, 512)
            and tile.rows < 2 * max(problem.pixels, PIXELS)
            and 3 * wasted <= problem.vectors
            and tile.shared_bytes <= target.shared_bytes
            and _registers(problem, tile) <= min(target.registers, _REGISTERS // tile.group_size)
        ):
            yield tile


def _direct(problem: Problem) -> Iterator[Tile]:
    widths = (1, 2, 3, 4, 5, 6)
    teams = {-(-problem.steps // trips) for trips in range(1, 13)} | {1, 2, 4, 8, 16}
    for team_size in sorted(size for size in teams if size <= min(problem.steps, 16)):
        trips = -(-problem.steps // team_size)
        depths = {trips} if trips <= 3 else {trips, 2, 4} if trips <= 12 else {2, 4}
        depths = {1, min(trips, 2)} if problem.input_loads > 1 else depths
        shapes = [(1, 1), (2, 1), (4, 1), (1, 2), (2, 2), (1, 4)][
            : 6 if team_size <= 4 else 1 + (team_size <= 8)
        ]
        for pixels, filters, (down, across), steps in itertools.product(
            (1, 2, 4), widths, shapes, sorted(depths)
        ):
            if across == 1 or problem.input_loads == 1:
                yield Tile(pixels, filters, down, across, team_size, steps)


def _staged(problem: Problem) -> Iterator[Tile]:
    shapes = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4)]
    slabs = [(1, 1), (1, 2), (2, 1), (2, 2), (4, 1)]
    for pixels, filters, (down, across), (team_size, steps) in itertools.product(
        (2, 4, 8), (2, 4), shapes, slabs
    ):
        count = -(-problem.steps // (team_size * steps))
        gathers_few = problem.input_loads == 1 or pixels * steps <= 4 * across
        copies_evenly = min(pixels * down * PIXELS, filters * across * FILTERS) * steps >= 8 * down * across
        if (
            copies_evenly
            and team_size * steps <= problem.steps
            and 4 <= down * across * team_size <= 8
            and gathers_few
        ):
            for stages in sorted({min(most, count + (count > 1)) for most in (2, 3, 4)}):
                yield Tile(pixels, filters, down, across, team_size, steps, stages)


def _registers(problem: Problem, tile: Tile) -> int:
    sums, operands = 4 * tile.pixels * tile.filters, 4 * tile.pixels + 8 * tile.filters
    return 16 + sums + (operands + 16 if tile.stages else operands * tile.steps * 3 // 4)


def cycles(problem: Problem, tile: Tile, target: Target) -> float:
    """A soft maximum of what five resources need. The constants are fitted to times on an NVIDIA H100."""
    count = problem.images * -(-problem.pixels // tile.rows) * -(-problem.vectors * FILTERS // tile.columns)
    groups = -(-count // target.compute_units)
    warps, blocks = groups * tile.group_size // WARP, tile.pixels * tile.filters
    waits = -(-problem.steps // (tile.team_size * tile.steps))
    trips = waits * tile.steps
    inputs, weights, from_shared = float(tile.pixels * problem.input_loads), 2.0 * tile.filters, 0.0
    if tile.stages:
        inputs, weights, from_shared = inputs / tile.across, weights / tile.down, tile.pixels + weights
    per_step = 2 * blocks + from_shared + 3 * weights + inputs * (4 + 6 * (problem.taps > 1))
    finishing = 60 + 4 * blocks * (problem.epilogue + 2) / tile.team_size + 6 * blocks * (tile.team_size > 1)
    instructions = trips * per_step + finishing
    by_shared = target.unit_shared_bytes // max(tile.shared_bytes, 1)
    resident = max(min(_REGISTERS // (_registers(problem, tile) * tile.group_size), by_shared, 32), 1)
    rounds = -(-groups // resident)
    needs = (
        warps * instructions / 3,
        warps * trips * blocks * 3,
        warps * trips * (4 * from_shared + 7 * (inputs + weights)),
        groups
        * (
            problem.steps * (tile.rows + tile.columns) * _STEP_BYTES
            + tile.rows * tile.columns * problem.result_bytes
        )
        / 40,
        rounds
        * (2.5 * instructions + (150 if tile.stages > 2 else 500) * waits + 900 + 150 * (tile.team_size > 1)),
    )
    return sum(need**2 for need in needs) ** (1 / 2)
