"""Large products: a group copies slabs of both operands to shared memory, and multiplies from there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.ir.nodes import Instr
from kernlet.kernels.gpu.dense import Nest
from kernlet.kernels.gpu.operands import CHANNELS, clamped


class _Piece(NamedTuple):
    position: Instr  # in shared memory
    step: Instr  # of its slab
    vector: Instr
    is_spare: Instr  # whether another work-item has it too


def _transposed(vectors: Sequence[Instr]) -> list[Instr]:
    return [vectors[0].builder.join([vector[lane] for vector in vectors]) for lane in range(len(vectors))]


class StagedNest(Nest):
    """Shared memory holds vectors: the weights as [word, column], then the input as [step, row].

    A tile that `transposes` keeps one word of four pixels in a vector of the input, to save registers.
    """

    def _sum(self) -> None:
        """Without teams, the steps after the last whole slab are read directly."""
        b, tile, steps = self.b, self.tile, self.product.steps
        assert self.product.step_words == CHANNELS
        self._steps = steps // tile.slab * tile.slab if tile.team_size == 1 else steps
        slabs = sizes.ceil_div(self._steps, tile.slab)
        # The next slab travels to registers while this one is multiplied.
        held = [piece._replace(vector=b.var(piece.vector)) for piece in self._fetch(None)]
        with b.loop(0, slabs) as number:
            side = (number & tile.sides - 1) * tile.slab_vectors
            self._publish(held, side, number * tile.slab)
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
        if self._steps != steps:
            with b.loop(self._steps, steps) as last:
                self._add_direct(last, None)

    def _hold(self, held: list[_Piece], slab: Instr) -> None:
        for old, new in zip(held, self._fetch(slab * self.tile.slab), strict=True):
            old.vector.set(new.vector)

    def _publish(self, held: list[_Piece], side: Instr, first: Instr) -> None:
        """Steps past the end become 0 only here, since a masked load can make a work-item wait for it."""
        b, steps = self.b, self._steps
        for position, step, variable, is_spare in held:
            at = (side + position) * CHANNELS
            with b.when(~is_spare):
                b.store(self.shared, at, variable.get(), aligned=CHANNELS)
            if not sizes.divides(self.tile.slab, steps):
                with b.when((step + first >= steps) & ~is_spare):
                    b.store(self.shared, at, b.const(0, variable.dtype, CHANNELS), aligned=CHANNELS)

    def _add_shared(self, side: Instr, step: Instr) -> None:
        def load(position: Instr) -> Instr:
            return self.b.load(self.shared, (side + position) * CHANNELS, CHANNELS, aligned=CHANNELS)

        rows = [load(self._input_position(step, self._row(pixel))) for pixel in range(self.tile.pixels)]
        if self.tile.transposes:
            rows = [
                row for at in range(0, len(rows), CHANNELS) for row in _transposed(rows[at : at + CHANNELS])
            ]
        self._add_step(rows, lambda word, column: load((step * CHANNELS + word) * self.tile.columns + column))

    def _input_position(self, step: Instr, row: Instr) -> Instr:
        """One spare row keeps the steps of a pixel in different banks."""
        return step * (self.tile.rows + 1) + row + self.tile.slab * CHANNELS * self.tile.columns

    def _fetch(self, first: Instr | None) -> Iterator[_Piece]:
        """This work-item's part of the slab that starts at a step, or of the first slab."""
        b, tile, steps = self.b, self.tile, self._steps
        live = b.size(steps) > 0 if first is None and not sizes.at_most(1, steps) else None
        start, never = b.value(0) if first is None else first, b.const(False, dt.bool_)

        def existing(step: Instr) -> Instr:
            return clamped(start + step, steps, tile.slab)

        together = CHANNELS if tile.transposes else 1
        count = tile.rows // together
        is_spare = b.id("item") >= count * tile.slab if count * tile.slab < tile.group_size else never
        for number, step in self._shares(count, tile.slab):
            top = number + number // tile.down * (tile.down * (together - 1))
            rows = [top + pixel * tile.down for pixel in range(together)]
            vectors = [self._input(row, existing(step), live) for row in rows]
            for row, vector in zip(rows, _transposed(vectors) if tile.transposes else vectors, strict=True):
                yield _Piece(self._input_position(step, row), step, vector, is_spare)
        for word, column in self._shares(tile.slab * CHANNELS, tile.columns):
            step = word // CHANNELS
            is_whole = sizes.divides(tile.slab, steps)
            at = start * CHANNELS + word if is_whole else b.min(start * CHANNELS + word, steps * CHANNELS - 1)
            yield _Piece(word * tile.columns + column, step, self._weights(at, column, live), never)

    def _shares(self, height: int, width: int) -> Iterator[tuple[Instr, Instr]]:
        """This work-item's places in a rectangle whose sides are powers of two. A small one repeats."""
        item, group_size = self.b.id("item"), self.tile.group_size
        assert width <= group_size
        row = item // width if group_size <= height * width else item // width % height
        for top in range(0, height, group_size // width):
            yield row + top, item % width
