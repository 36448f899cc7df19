"""How a contraction's results and sums are shared out among work-items."""

from __future__ import annotations

from typing import NamedTuple

from kernlet.ir.target import Target
from kernlet.kernels.gpu import budget
from kernlet.kernels.gpu.operands import CHANNELS


class Problem(NamedTuple):
    images: int  # each with weights of its own
    pixels: int
    vectors: int  # of channels
    steps: int  # of each sum
    step_words: int
    word_bytes: int


class Tile(NamedTuple):
    """A work-item sums `pixels` by `vectors`. A group is `down` by `across` teams, whose members share sums."""

    pixels: int
    vectors: int
    down: int
    across: int
    team_size: int = 1
    staged_steps: int = 0  # that a member takes from shared memory at a time; 0 reads the operands directly

    @property
    def group_size(self) -> int:
        return self.down * self.across * self.team_size

    def shared_words(self, step_words: int) -> int:
        lines = self.pixels * self.down + 1 + self.vectors * self.across * CHANNELS
        sums = self.group_size * self.pixels * self.vectors * CHANNELS if self.team_size > 1 else 0
        return max(lines * self.team_size * self.staged_steps * step_words, sums)


def choose(problem: Problem, target: Target) -> Tile:
    """The largest tile that keeps the device busy, with the help of teams."""
    images, pixels, vectors, steps, _, word_bytes = problem
    wanted = budget.busy_items(target) // 4
    group_size = budget.power_below(min(256, target.max_group_size))
    for height, width in ((4, 2), (4, 1), (2, 1), (1, 1)):
        if height > pixels or width > vectors or (width > 1 and target.compute_units < 16):
            continue
        tiles = images * -(-pixels // height) * -(-vectors // width)
        fits = group_size * height * width * CHANNELS * word_bytes <= target.shared_bytes
        team_size = budget.power_below(min(2 * wanted // tiles, steps // 2, group_size // 4 if fits else 1))
        if tiles * team_size >= wanted:
            break
    across = budget.power_below(min(8, group_size // team_size, vectors // width))
    return Tile(height, width, group_size // team_size // across, across, team_size)
