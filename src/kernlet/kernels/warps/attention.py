"""A matrix product, a function of each row of its result, and a product of that: one kernel.

A group takes a band of rows through all three, and keeps their scores in shared memory.
"""

from __future__ import annotations

from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.ir.nodes import Buffer, Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import elements, normalize, terms
from kernlet.kernels.emitter import Built, Emitter
from kernlet.kernels.terms import UNPACKED, Job, Storage, Term
from kernlet.kernels.warps import rows
from kernlet.kernels.warps.direct import Sums
from kernlet.kernels.warps.product import Product, below, clamped
from kernlet.kernels.warps.tiles import PIXELS, Tile

_WARPS = 4
_TEAM_SIZE = 16  # work-items for a row
_MOST_STEPS = 4  # whose operands are loaded at once


def _band(length: int, blocks: int) -> int:
    """Its bytes of shared memory, at most."""
    return 8 * length * blocks * PIXELS


def can_join(scores: Job, row_job: Job, mixing: Job) -> bool:
    """Whether both products go through the same short rows in the same order, matrix by matrix."""
    return (
        scores.anchor.tile == mixing.anchor.tile == UNPACKED
        and scores.shape[:-1] == mixing.shape[:-1]
        and rows.fits(normalize.reduce_job(row_job), _TEAM_SIZE)
    )


class _BandEmitter(Emitter):
    """Keeps a stretch of some storages, from the element `origin` on, in shared memory."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._held: dict[Storage, Buffer] = {}
        self.origin = self.value(0)

    def hold(self, place: Term, length: int) -> None:
        self._held[place.attr] = self.array(
            elements.memory_type(place.dtype), length + -length % 16, "shared"
        )

    def buffer_of(self, storage: Storage, dtype: dt.DType) -> Buffer:
        return self._held.get(storage) or super().buffer_of(storage, dtype)

    def _within(self, buffer: Buffer, index: Operand) -> Operand:
        return self.value(index) - self.origin if buffer in self._held.values() else index

    def load(self, buffer: Buffer, index: Operand, *args: Any, **options: Any) -> Instr:
        return super().load(buffer, self._within(buffer, index), *args, **options)

    def store(self, buffer: Buffer, index: Operand, *args: Any, **options: Any) -> None:
        super().store(buffer, self._within(buffer, index), *args, **options)


def kernel(job: Job, target: Target) -> Built:
    b, scores, mixing = _BandEmitter(target), Product(job.earlier[0]), Product(job)
    reduction = normalize.reduce_job(job.earlier[1])
    height, length = scores.pixels, sizes.guess(scores.channels)
    # A taller band reads the other operands fewer times, but makes fewer groups.
    plenty = sizes.guess(scores.images * sizes.ceil_div(height, PIXELS)) // (2 * target.compute_units)
    blocks = max(n for n in (1, 2, 4) if n == 1 or (n <= plenty and _band(length, n) <= target.shared_bytes))
    first, last = (
        Tile(blocks, 1, 1, _WARPS, steps=min(max(sizes.guess(product.steps), 1), _MOST_STEPS))
        for product in (scores, mixing)
    )
    bands = sizes.ceil_div(height, first.rows)
    b.kernel.group_size, b.kernel.tasks = first.group_size, scores.images * bands
    matrix, band = b.unravel(b.id("group"), (scores.images, bands))
    image = b.unravel(matrix, scores.image_shape)
    b.origin = (matrix * height + band * first.rows) * length
    for earlier in job.earlier:
        b.hold(earlier.out, first.rows * length)

    is_narrow = sizes.at_most(mixing.channels, last.columns)
    early = Sums(b, mixing, last, image, band, b.value(0)) if is_narrow else None
    with b.loop(0, sizes.ceil_div(length, first.columns)) as column:
        Sums(b, scores, first, image, band, column).finish()
    b.barrier()
    teams = first.group_size // _TEAM_SIZE
    with b.loop(0, first.rows, teams) as top:
        row = band * first.rows + top + b.id("item") // _TEAM_SIZE
        own = matrix * height + clamped(row, height, first.rows)
        rows.whole_row(b, reduction, _TEAM_SIZE, own, below(row, height, first.rows))
    b.barrier()
    with b.loop(0, 1 if is_narrow else sizes.ceil_div(mixing.channels, last.columns)) as column:
        (early or Sums(b, mixing, last, image, band, column)).finish()
    work = sizes.product(scores.job.shape) * (scores.steps + terms.cost(reduction.job.term))
    return b.built(f"attention {scores.job.shape} to {job.shape[-1]}", work)
