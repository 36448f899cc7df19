"""How a contraction's results and sums are shared out among work-items."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernlet.ir.target import Target
from kernlet.ir.warps import WARP
from kernlet.kernels.gpu import budget
from kernlet.kernels.gpu.operands import CHANNELS

_SHAPES = ((1, 1), (2, 1), (4, 1), (2, 2), (4, 2), (8, 1), (8, 2), (8, 4))  # of a work-item's results
_POWERS = tuple(1 << n for n in range(9))
_MOST_SUMS = 4096  # vectors in a group
_MOST_SHALLOW_SUMS = 16  # vectors of a work-item: more gain only from the deepest slabs


class Problem(NamedTuple):
    images: int  # each with weights of its own
    pixels: int
    vectors: int  # of channels
    steps: int  # of each sum
    step_words: int
    word_bytes: int
    has_taps: bool
    source_taps: int  # of the depthwise convolution that makes each input; 0 without one


class Tile(NamedTuple):
    """A work-item sums `pixels` by `vectors`. A group is `down` by `across` teams, which share their sums."""

    pixels: int
    vectors: int
    down: int
    across: int
    team_size: int = 1
    staged_steps: int = 0  # that a member takes from shared memory at a time; 0 reads the operands directly

    @property
    def group_size(self) -> int:
        return self.down * self.across * self.team_size

    @property
    def rows(self) -> int:
        """The pixels of a group."""
        return self.pixels * self.down

    @property
    def columns(self) -> int:
        """The vectors of a group."""
        return self.vectors * self.across

    @property
    def slab(self) -> int:
        """The steps that a group has in shared memory."""
        return self.team_size * self.staged_steps

    @property
    def slab_vectors(self) -> int:
        return (self.rows + 1 + CHANNELS * self.columns) * self.slab

    @property
    def transposes(self) -> bool:
        """Whether there are enough pixels for work-items to bring them to shared memory in fours."""
        fours = self.rows * self.slab // CHANNELS
        return self.pixels % CHANNELS == 0 and fours * (2 if self.team_size == 1 else 1) >= self.group_size

    @property
    def sides(self) -> int:
        """Slabs in shared memory. A second saves a barrier, but teams gain more from larger ones."""
        return 2 if self.team_size == 1 else 1

    @property
    def shared_words(self) -> int:
        sums = self.team_size * self.rows * self.columns if self.team_size > 1 else 0
        return CHANNELS * max(self.sides * self.slab_vectors, sums)


@functools.lru_cache(1024)
def ranked(problem: Problem, target: Target) -> list[Tile]:
    return sorted(candidates(problem, target), key=lambda tile: cycles(problem, tile, target))


def candidates(problem: Problem, target: Target) -> Iterator[Tile]:
    """Small devices get no staged tiles: often their shared memory is only their cache."""
    is_large = budget.is_large(target)
    largest = budget.power_below(min(target.max_group_size, 512 if is_large else 64))
    groups = [size for size in (largest // 4, largest // 2, largest) if size >= min(largest, 64)]
    stagings = (
        (0, 1, 2, 4) if is_large and problem.step_words == CHANNELS and problem.word_bytes == 4 else (0,)
    )
    shapes = [shape for shape in _SHAPES if _registers(shape[0] * shape[1]) <= target.registers]
    for (pixels, vectors), size, team, across in itertools.product(shapes, groups, _POWERS, _POWERS[:6]):
        if team * across > size or team > problem.steps or size * pixels * vectors > _MOST_SUMS:
            continue
        if pixels >= 2 * problem.pixels or vectors * across >= 2 * problem.vectors:
            continue
        for staged_steps in stagings if pixels * vectors <= _MOST_SHALLOW_SUMS else stagings[3:]:
            tile = Tile(pixels, vectors, size // team // across, across, team, staged_steps)
            if tile.shared_words * problem.word_bytes <= target.shared_bytes and _copies_evenly(tile):
                yield tile


def _registers(sums: int) -> float:
    return 40 + 4.8 * sums


def _copies_evenly(tile: Tile) -> bool:
    """Whether each work-item brings the same few vectors to shared memory."""
    parts = (tile.rows * tile.slab, tile.columns * CHANNELS * tile.slab)
    fits = max(tile.slab, tile.columns) <= tile.group_size <= min(parts) and sum(parts) <= 8 * tile.group_size
    return fits or not tile.staged_steps


def cycles(problem: Problem, tile: Tile, target: Target) -> float:
    """A soft maximum of what four resources need. The constants are fitted to times on an NVIDIA H100."""
    images, pixels, vectors, steps, step_words, word_bytes, has_taps, source_taps = problem
    groups = -(-images * -(-pixels // tile.rows) * -(-vectors // tile.columns) // target.compute_units)
    warps, parts = groups * -(-tile.group_size // WARP), tile.pixels * tile.vectors
    at_once = max(tile.staged_steps, 1)
    waits = -(-steps // (tile.team_size * at_once))
    trips = waits * at_once

    # Vectors that a work-item loads in a step.
    inputs, weights, from_shared = float(tile.pixels), float(tile.vectors * step_words), 0.0
    if tile.staged_steps:
        inputs, weights, from_shared = inputs / tile.across, weights / tile.down, inputs + weights
    registers = min(_registers(parts) + 4 * (inputs + weights) * at_once * tile.sides, 255)
    loads = inputs * max(4 * source_taps, 1) + weights
    products = parts * CHANNELS * step_words * (0.88 if tile.transposes else 1)
    per_step = products + 8 * from_shared + 22 * loads + 14 * inputs * has_taps
    finishing = 162 * -(-parts // tile.team_size) + 50 * parts * (tile.team_size > 1) + 16
    instructions = trips * per_step + 60 * waits * (tile.staged_steps > 0 and tile.sides == 2) + finishing

    # Short runs of memory waste most of the lines that they touch.
    input_run, weights_run = tile.team_size * at_once, tile.columns if tile.staged_steps else tile.across
    lines = tile.rows * (1 + 11 / min(input_run, 8)) * max(source_taps // 3, 1)
    lines += tile.columns * CHANNELS * (1 + 11 / min(weights_run, 8))
    by_shared = target.unit_shared_bytes // max(tile.shared_words * word_bytes, 1)
    resident = max(min(target.unit_registers // (registers * tile.group_size), by_shared), 1)
    rounds = -(-groups // resident)
    # Few warps leave one another's waits unfilled, as do a group that is alone and a short last round.
    stalls = (
        1
        + 1.9 * WARP / (min(resident, groups) * tile.group_size)
        + 0.13 * (resident == tile.sides == 1 < groups)
    )
    stalls += 0.25 * (rounds * resident / groups - 1) * (rounds > 1)
    needs = (
        warps * instructions * stalls / 4,
        warps * trips * (0.46 * from_shared + 4.9 * loads),
        groups * lines * steps * step_words * word_bytes / 66,
        rounds * (0.7 * instructions + 581 * waits + 17 * math.sqrt(tile.team_size) + 282),
    )
    return math.hypot(*(need**2 for need in needs)) ** 0.5
