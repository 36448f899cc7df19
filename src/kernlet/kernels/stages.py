"""Reductions in two stages: workers reduce shares of the axis, and a second kernel merges their results."""

from __future__ import annotations

from dataclasses import replace

from kernlet.backends.device import ARENA
from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.core.strided import Strided
from kernlet.ir.nodes import Instr
from kernlet.ir.target import Target
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.normalize import Reduction
from kernlet.kernels.reducers import Reducer, State
from kernlet.kernels.terms import Storage, Term


class Partials:
    """Scratch memory for one fold. Its axes are the kept ones, then the share."""

    def __init__(self, reduction: Reduction, shares: Size) -> None:
        self.reduction = reduction
        self.shares = shares
        self.needed = sizes.less(1, shares)  # with one share, the first stage writes the result itself
        fold = reduction.folds[0]
        shape = (*reduction.kept, shares)
        view = Strided.of(shape, (*sizes.dense_strides(reduction.kept), sizes.product(reduction.kept)))
        self.parts = [
            Term(
                "load", dtype, attr=Storage(ARENA, self.needed * sizes.product(shape) * dtype.size), view=view
            )
            for dtype in (fold.args[0].dtype, dt.int32)[: 1 + fold.attr.startswith("arg")]
        ]

    def store(self, point: Point, state: State) -> None:
        for part, value in zip(self.parts, state, strict=True):
            point.store(part, value)

    def second_stage(self, target: Target) -> Built:
        job, kept, (fold,) = self.reduction.job, self.reduction.kept, self.reduction.folds
        b = Emitter(target)
        reducer = Reducer(b, fold.attr, fold.args[0].dtype)
        with b.work_items(sizes.product(kept)) as item:
            coordinates = b.unravel(item, kept)

            def partial(share: Instr) -> State:
                return tuple(Point(b, [*coordinates, share]).evaluate(part) for part in self.parts)

            total = reducer.over(0, self.shares, 1, partial, 1, self.shares, in_order=False)
            point = Point(b, coordinates, given={fold: total[-1]})
            point.store(job.out, point.evaluate(job.term))
        built = b.built("merge", sizes.product(kept) * self.shares * 4)
        return built._replace(kernel=replace(b.kernel, tasks=b.kernel.tasks * self.needed))
