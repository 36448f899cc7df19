"""Windows that move by one tap from lane to lane, so that the lanes share what they read."""

from __future__ import annotations

import functools

from kernlet.ir.nodes import Instr
from kernlet.kernels import terms
from kernlet.kernels.emitter import Point
from kernlet.kernels.reducers import Reducer, State
from kernlet.kernels.terms import Term

_MOST_TAPS = 9


def sliding_tap(window: Term, rank: int, axis: int) -> int | None:
    """The axis of the window on which a step is the same as one along `axis`."""
    function, extents = window.attr
    views = terms.views(window)
    for tap, extent in enumerate(extents):
        slides = all(view.strides[rank + tap] == view.strides[axis] for view in views)
        if slides and extent <= _MOST_TAPS and not function.startswith("arg"):
            return tap
    return None


class SlidingPoint(Point):
    def _evaluate_window(self, term: Term) -> Instr:
        tap = sliding_tap(term, len(self.coordinates), self.axis)
        if tap is None or self.lanes == 1 or self.mask is not None:
            return super()._evaluate_window(term)
        (function, extents), (body,) = term.attr, term.args
        reducer, wide = Reducer(self.b, function, body.dtype), self._inner()
        wide.lanes += extents[tap] - 1
        others = [1 if axis == tap else extent for axis, extent in enumerate(extents)]
        lines = wide._over_taps(reducer, body, others, unroll=True)
        shifted: list[State] = [(lines[shift : shift + self.lanes],) for shift in range(extents[tap])]
        return functools.reduce(reducer.merge, shifted)[0]
