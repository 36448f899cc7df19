"""Vectors that run over the end of a row into the next, so that they stay aligned whatever its length."""

from __future__ import annotations

from collections.abc import Sequence

from kernlet.core import sizes
from kernlet.core.sizes import Shape
from kernlet.core.strided import Strided
from kernlet.ir.nodes import Instr, Operand
from kernlet.kernels import terms
from kernlet.kernels.emitter import Emitter, Point
from kernlet.kernels.terms import Term


def is_flat(view: Strided, shape: Shape) -> bool:
    """Whether it steps evenly through the row-major order of `shape`."""
    return len(terms.merge_axes(shape, range(len(shape)), [view.strides])) <= 1


class WrappingPoint(Point):
    """The elements from a row-major position on, a multiple of `lanes`. No row has fewer than that."""

    def __init__(self, b: Emitter, shape: Shape, first: Instr, lanes: int) -> None:
        rows, columns = sizes.product(shape[:-1]), shape[-1]
        row, column = b.unravel(first, (rows, columns))
        super().__init__(b, [*b.unravel(row, shape[:-1]), column], -1, lanes, aligned=lanes)
        self._shape = shape
        self._first = first
        self._next_row = [*b.unravel(b.min(row + 1, rows - 1), shape[:-1]), column - columns]
        self._wrapped = b.iota(lanes) >= b.value(columns) - column

    def _scalar(self, head: Sequence[Operand]) -> Point:
        """At these coordinates, and at this point's taps."""
        return Point(self.b, [*head, *self.coordinates[len(self._shape) :]], guard=self._guard)

    def position(self, view: Strided) -> Instr:
        rank = len(self._shape)
        if is_flat(view, self._shape):
            return self._scalar([*[0] * (rank - 1), self._first]).position(view)
        return self.b.select(
            self._wrapped, self._scalar(self._next_row).position(view), super().position(view)
        )

    def _alignment(self, view: Strided) -> int:
        # Only flat views are read as vectors, and the lengths of their rows do not matter.
        flat = view._replace(strides=(*[0] * len(self._shape), *view.strides[len(self._shape) :]))
        return super()._alignment(flat)

    def evaluate(self, term: Term) -> Instr:
        if term not in self.values and self.mask is None and self._is_one_per_row(term):
            rows = self._next_row, self.coordinates[: len(self._shape)]
            self.values[term] = self.b.select(
                self._wrapped, *(self._scalar(at).evaluate(term) for at in rows)
            )
        return super().evaluate(term)

    def _is_one_per_row(self, term: Term) -> bool:
        views = terms.views(term)
        return all(self.step(view) == 0 for view in views) and not all(
            is_flat(view, self._shape) for view in views
        )
