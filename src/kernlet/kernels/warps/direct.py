"""A warp sums a few pixels by a few channels, from operands that it reads straight from global memory.

Where that alone would leave the device idle, a team of warps shares each sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.ir import warps
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.warps import QUAD, WARP
from kernlet.kernels import terms
from kernlet.kernels.emitter import Emitter, Point
from kernlet.kernels.gpu.operands import as_product, below, both, clamped, lanes_below
from kernlet.kernels.warps.product import Product
from kernlet.kernels.warps.tiles import FILTERS, PIXELS, Tile

_MOST_SUMS_BESIDE_OPERANDS = 64  # of a work-item; with more, it reads what the epilogue needs at the end


class _Result(NamedTuple):
    """A work-item's vector of channels of one pixel."""

    point: Point
    exists: Instr | None


class Sums:
    """A column of tiles. Making it starts the loads that need not wait, and `finish` does a tile."""

    def __init__(
        self, b: Emitter, product: Product, tile: Tile, image: Sequence[Instr], column: Instr
    ) -> None:
        self.b = b
        self.product = product
        self.tile = tile
        self.image = image
        self.first_pair = column * (tile.columns // 2)
        warp, lane = b.unravel(b.id("item"), (tile.group_size // WARP, WARP))
        self.quad, self.member = b.unravel(lane, (WARP // QUAD, QUAD))
        self.share, self.down, self.across = b.unravel(warp, (tile.team_size, tile.down, tile.across))
        if tile.shared_bytes:
            self.shared = b.array(dt.int32, tile.shared_bytes // 4, "shared")
        self._start()

    def _start(self) -> None:
        self._at_once = self.tile.team_size * self.tile.steps
        if sizes.at_most(self.product.steps, self._at_once):
            self._early_weights = self._weights(self.b.value(0))

    def finish(self, row: Instr) -> None:
        b, tile = self.b, self.tile
        self.first_pixel, zero = row * tile.rows, b.const(0, self.product.sum_type, 4)
        self.totals = [[b.var(zero) for _ in range(tile.pixels)] for _ in range(tile.filters)]
        is_small = 4 * tile.pixels * tile.filters <= _MOST_SUMS_BESIDE_OPERANDS
        self.results = self._results() if is_small and not tile.stages else []
        self._sum()
        totals = self._own_totals() if tile.team_size == 1 else self._merged_totals()
        job, results = self.product.job, self.results or self._results()
        values = []
        for (point, _), total in zip(results, totals, strict=True):
            point.values |= as_product(job.term, total)
            values.append(point.evaluate(job.term))
        for (point, exists), value in zip(results, values, strict=True):
            point.mask = both(point.mask, exists)
            point.store(job.out, value)

    # Among the group's pixels and pairs of filters

    def pixel(self, block: Operand, row: Operand) -> Instr:
        return (self.down * self.tile.pixels + block) * PIXELS + row

    def pair(self, run: Operand, within: int = 0) -> Instr:
        """A work-item's blocks of filters come in runs, whose channels are consecutive."""
        first = self.across * self.tile.filters + self.b.value(run) * self.tile.run
        return first * (FILTERS // 2) + self.quad * self.tile.run + within

    # Sums

    def _steps(self, first: Instr) -> list[tuple[Instr, Instr | None]]:
        team_size, count = self.tile.team_size, self.product.steps
        steps = [first + self.share + n * team_size for n in range(self.tile.steps)]
        last_round = (count - 1) % self._at_once + 1 if isinstance(count, int) else 0
        return [
            (step, None if (n + 1) * team_size <= last_round else step < count)
            for n, step in enumerate(steps)
        ]

    def _weights(self, first: Instr) -> list[list[Instr]]:
        product, tile = self.product, self.tile
        pairs = [self.first_pair + self.pair(*divmod(n, tile.run)) for n in range(tile.filters)]
        pairs = [clamped(pair, product.pairs, tile.columns // 2) for pair in pairs]
        return [
            [product.weights(self.b, self.image, pair, step, self.member, live) for pair in pairs]
            for step, live in self._steps(first)
        ]

    def _inputs(self, step: Instr, live: Instr | None) -> list[Instr]:
        b, product, tile = self.b, self.product, self.tile
        pixels = [self.first_pixel + self.pixel(block, self.quad) for block in range(tile.pixels)]
        places = (product.place(self.image, clamped(pixel, product.pixels, tile.rows)) for pixel in pixels)
        return [product.input(b, place, step, self.member, live) for place in places]

    def _sum(self) -> None:
        steps = self.product.steps
        with self.b.loop(0, steps, self._at_once) as first:
            weights = self._early_weights if sizes.at_most(steps, self._at_once) else self._weights(first)
            inputs = [self._inputs(*step) for step in self._steps(first)]
            for w, x in zip(weights, inputs, strict=True):
                self.add(w, x)

    def add(self, w: Sequence[Instr], x: Sequence[Instr]) -> None:
        spec = self.product.spec
        totals = [[total.get() for total in row] for row in self.totals]
        totals = warps.multiply_add(totals, w, x, spec.weights.dtype, spec.x.dtype)
        for variable, total in zip(chain(*self.totals), chain(*totals), strict=True):
            variable.set(total)

    # Results. A warp's are numbered by block of pixels, pixel of the work-item's two, and run of channels.

    def _parts(self) -> list[tuple[Instr, Instr | None]]:
        """The numbers of the results that this warp finishes, and whether they exist."""
        count, team_size = self.tile.parts, self.tile.team_size
        numbers = [self.share + first for first in range(0, count, team_size)]
        return [(clamped(n, count, team_size), below(n, count, team_size)) for n in numbers]

    def _results(self) -> list[_Result]:
        """With their loads under way."""
        b, product, tile, term = self.b, self.product, self.tile, self.product.job.term
        lanes, results = 2 * tile.run, []
        vectors = sizes.ceil_div(product.channels, lanes)
        is_unguarded = all(part.op not in ("guard", "window") for part in terms.walk(term))
        for number, exists in self._parts():
            block, side, run = b.unravel(number, (tile.pixels, 2, tile.filters // tile.run))
            pixel = self.first_pixel + self.pixel(block, self.member * 2 + side)
            vector = (self.first_pair + self.pair(run)) // tile.run
            exists = both(exists, product.has(pixel, tile.rows))
            exists = both(exists, below(vector, vectors, tile.columns // lanes))
            channel = clamped(vector, vectors, tile.columns // lanes) * lanes
            place = [*product.place(self.image, clamped(pixel, product.pixels, tile.rows)), channel]
            point = Point(
                b, place, -1, lanes, lanes_below(b, channel, lanes, product.channels), aligned=lanes
            )
            for load in terms.loads(term) if is_unguarded else ():
                if load.is_plain_load:
                    point.evaluate(load)
            results.append(_Result(point, exists))
        return results

    def _own_totals(self) -> list[Instr]:
        tile, totals = self.tile, [[total.get() for total in row] for row in self.totals]
        return [
            self.b.join([row[block][side::2] for row in totals[first : first + tile.run]])
            for block in range(tile.pixels)
            for side in (0, 1)
            for first in range(0, tile.filters, tile.run)
        ]

    def _merged_totals(self) -> list[Instr]:
        b, tile, lanes = self.b, self.tile, 2 * self.tile.run
        item, width = b.id("item"), tile.group_size // tile.team_size
        for part, total in enumerate(self._own_totals()):
            b.store(
                self.shared, (item + part * tile.group_size) * lanes, total.bitcast(dt.int32), aligned=lanes
            )
        b.barrier()
        totals = []
        for number, _ in self._parts():
            first = number * tile.group_size + item % width
            starts = ((first + share * width) * lanes for share in range(tile.team_size))
            total, *others = (b.load(self.shared, at, lanes, aligned=lanes) for at in starts)
            dtype = self.product.sum_type
            totals.append(sum((other.bitcast(dtype) for other in others), total.bitcast(dtype)))
        return totals
