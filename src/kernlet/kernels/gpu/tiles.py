"""How a contraction's results and sums are shared out among work-items."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from kernlet.ir.target import Target
from kernlet.kernels.gpu import budget
from kernlet.kernels.gpu.operands import CHANNELS

_SHAPES = ((1, 1), (2, 1), (4, 1), (2, 2), (4, 2), (8, 1), (8, 2))  # of a work-item's results
_POWERS = tuple(1 << n for n in range(9))
_REGISTERS = 65536  # of a compute unit
_MOST_SUMS = 4096  # vectors in a group
_WARP = 32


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
        for staged_steps in stagings:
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
    warps, parts = groups * -(-tile.group_size // _WARP), tile.pixels * tile.vectors
    at_once = max(tile.staged_steps, 1)
    waits = -(-steps // (tile.team_size * at_once))
    trips = waits * at_once

    # Vectors that a work-item loads in a step.
    inputs, weights, from_shared = float(tile.pixels), float(tile.vectors * step_words), 0.0
    if tile.staged_steps:
        inputs, weights, from_shared = inputs / tile.across, weights / tile.down, inputs + weights
    registers = _registers(parts) + 4 * (inputs + weights) * at_once * tile.sides
    loads = inputs * max(2 * source_taps, 1) + weights
    per_step = parts * CHANNELS * step_words + 5.3 * from_shared + 11 * loads + 18 * inputs * has_taps
    finishing = 105 * -(-parts // tile.team_size) + 6 * parts * (tile.team_size > 1) + 23
    instructions = trips * per_step + finishing

    # Short runs of memory waste most of the lines that they touch.
    input_run, weights_run = tile.team_size * at_once, tile.columns if tile.staged_steps else tile.across
    lines = tile.rows * (1 + 6 / min(input_run, 8)) * max(source_taps // 3, 1)
    lines += tile.columns * CHANNELS * (1 + 7.2 / min(weights_run, 8))
    by_shared = target.unit_shared_bytes // max(tile.shared_words * word_bytes, 1)
    resident = max(min(_REGISTERS // (registers * tile.group_size), by_shared), 1)
    rounds = -(-groups // resident)
    stalls = 1.2 if resident == 1 < groups else 1  # nothing fills the waits of a group that is alone
    needs = (
        warps * instructions * stalls / 4,
        warps * trips * (0.45 * from_shared + 8.7 * loads),
        groups * lines * steps * step_words * word_bytes / 67,
        rounds * (0.85 * instructions + 625 * waits + 18 * tile.team_size + 330),
    )
    return sum(need**3 for need in needs) ** (1 / 3)
