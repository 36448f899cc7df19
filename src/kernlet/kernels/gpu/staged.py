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
        b, tile, product = self.b, self.tile, self.product
        assert product.step_words == CHANNELS
        self.slab, self.rows, self.columns = tile.slab, tile.rows, tile.columns

        def shared(position: Instr) -> Instr:
            return b.load(self.shared, position * CHANNELS, CHANNELS, aligned=CHANNELS)

        if tile.buffers == 2:
            half = (self.rows + 1 + CHANNELS * self.columns) * self.slab
            for position, value in list(self._fetch(0)):
                b.store(self.shared, position * CHANNELS, value, aligned=CHANNELS)
            b.barrier()
            slabs = sizes.ceil_div(product.steps, self.slab)
            with b.loop(0, slabs) as number:
                side = (number & 1) * half
                coming = list(self._fetch(b.min(number + 1, slabs - 1) * self.slab))
                with b.loop(0, self.slab, tile.team_size) as trip:
                    step = trip + self.member
                    self._add_step(
                        lambda row: shared(side + self._input_position(step, row)),
                        lambda word, column: shared(side + (step * CHANNELS + word) * self.columns + column),
                    )
                for position, value in coming:
                    b.store(self.shared, (half - side + position) * CHANNELS, value, aligned=CHANNELS)
                b.barrier()
            return
        # The next slab travels to registers while this one is multiplied.
        held = [(position, b.var(value)) for position, value in self._fetch(0)]
        with b.loop(0, product.steps, self.slab) as first:
            for position, variable in held:
                b.store(self.shared, position * CHANNELS, variable.get(), aligned=CHANNELS)
            b.barrier()
            with b.when(first + self.slab < product.steps):
                for (_, variable), (_, value) in zip(held, self._fetch(first + self.slab), strict=True):
                    variable.set(value)
            with b.loop(0, self.slab, tile.team_size) as trip:
                step = trip + self.member
                self._add_step(
                    lambda row: shared(self._input_position(step, row)),
                    lambda word, column: shared((step * CHANNELS + word) * self.columns + column),
                )
            b.barrier()

    def _input_position(self, step: Instr, row: Instr) -> Instr:
        """One spare row keeps the steps of a pixel in different banks."""
        return step * (self.rows + 1) + row + self.slab * CHANNELS * self.columns

    def _fetch(self, first: Operand) -> Iterator[tuple[Instr, Instr]]:
        """This work-item's vectors of the slab that starts at a step, with their shared positions."""
        steps = self.product.steps

        def live(step: Instr) -> Instr | None:
            return None if sizes.divides(self.slab, steps) else step + first < steps

        for row, step in self._shares(self.rows, self.slab):
            yield self._input_position(step, row), self._input(row, step + first, live(step))
        for word, column in self._shares(self.slab * CHANNELS, self.columns):
            weights = self._weights(word + self.b.value(first) * CHANNELS, column, live(word // CHANNELS))
            yield word * self.columns + column, weights

    def _shares(self, height: int, width: int) -> Iterator[tuple[Instr, Instr]]:
        """This work-item's places in a rectangle whose sides are powers of two."""
        item, group_size = self.b.id("item"), self.tile.group_size
        assert width <= group_size <= height * width
        for top in range(0, height, group_size // width):
            yield item // width + top, item % width
