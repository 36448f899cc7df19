"""Large products: a group copies slabs of both operands to shared memory, and multiplies from there."""

from __future__ import annotations

from collections.abc import Iterator

from kernlet.core import sizes
from kernlet.ir.nodes import Instr, Operand
from kernlet.kernels.gpu.dense import Nest
from kernlet.kernels.gpu.operands import CHANNELS


class StagedNest(Nest):
    """Shared memory holds vectors: the weights as [word, column], then the input as [step, row]."""

    def _sum(self) -> None:
        b, tile, steps = self.b, self.tile, self.product.steps
        assert self.product.step_words == CHANNELS
        slabs = sizes.ceil_div(steps, tile.slab)
        # The next slab travels to registers while this one is multiplied.
        held = [(position, b.var(value)) for position, value in self._fetch(0)]
        with b.loop(0, slabs) as number:
            side = (number & tile.sides - 1) * tile.slab_vectors
            for position, variable in held:
                b.store(self.shared, (side + position) * CHANNELS, variable.get(), aligned=CHANNELS)
            # Ahead of the barrier, or the driver moves these loads to where they are needed.
            if tile.sides == 2:  # without branches and loops, so that the driver can interleave all of it
                self._hold(held, b.min(number + 1, slabs - 1))
                b.barrier()
                for step in range(tile.slab):
                    self._add_shared(side, b.value(step))
            else:
                with b.when(number + 1 < slabs):
                    self._hold(held, number + 1)
                b.barrier()
                with b.loop(0, tile.slab, tile.team_size) as first:
                    self._add_shared(side, first + self.member)
                b.barrier()

    def _hold(self, held: list[tuple[Instr, Instr]], slab: Instr) -> None:
        for (_, variable), (_, value) in zip(held, self._fetch(slab * self.tile.slab), strict=True):
            variable.set(value)

    def _add_shared(self, side: Instr, step: Instr) -> None:
        def load(position: Instr) -> Instr:
            return self.b.load(self.shared, (side + position) * CHANNELS, CHANNELS, aligned=CHANNELS)

        self._add_step(
            lambda row: load(self._input_position(step, row)),
            lambda word, column: load((step * CHANNELS + word) * self.tile.columns + column),
        )

    def _input_position(self, step: Instr, row: Instr) -> Instr:
        """One spare row keeps the steps of a pixel in different banks."""
        return step * (self.tile.rows + 1) + row + self.tile.slab * CHANNELS * self.tile.columns

    def _fetch(self, first: Operand) -> Iterator[tuple[Instr, Instr]]:
        """This work-item's vectors of the slab that starts at a step, with their shared positions."""
        steps = self.product.steps

        def live(step: Instr) -> Instr | None:
            is_whole = isinstance(steps, int) and steps % self.tile.slab == 0  # an open depth may be 0
            return None if is_whole else step + first < steps

        for row, step in self._shares(self.tile.rows, self.tile.slab):
            yield self._input_position(step, row), self._input(row, step + first, live(step))
        for word, column in self._shares(self.tile.slab * CHANNELS, self.tile.columns):
            weights = self._weights(word + self.b.value(first) * CHANNELS, column, live(word // CHANNELS))
            yield word * self.tile.columns + column, weights

    def _shares(self, height: int, width: int) -> Iterator[tuple[Instr, Instr]]:
        """This work-item's places in a rectangle whose sides are powers of two."""
        item, group_size = self.b.id("item"), self.tile.group_size
        assert width <= group_size <= height * width
        for top in range(0, height, group_size // width):
            yield item // width + top, item % width
