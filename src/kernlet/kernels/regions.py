"""Combines samples of an image over grids whose sizes are data. A work-item takes a few channels of one."""

from __future__ import annotations

import functools
import itertools

from kernlet.core import sizes
from kernlet.graph.value import Value
from kernlet.ir.nodes import Instr
from kernlet.ir.target import Target
from kernlet.kernels.cpu.sweep import first_lanes
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.gpu.budget import require_steps
from kernlet.kernels.reducers import Reducer
from kernlet.kernels.terms import Term

_UNROLLED = 16  # samples in one loop step, where a device limits those


def regions(target: Target, node: Value, out: Term, x: Term, images: Term, *grids: Term) -> Built:
    """`grids` are the starts, steps and counts along the rows, and then along the columns."""
    (_, *lengths, channels), (most_rows, most_columns) = node.inputs[0].shape, node.attrs["most"]
    b = Emitter(target)
    is_short = sizes.at_most(most_rows * (most_columns + 2), target.max_loop_steps)
    unrolled = 1 if is_short or target.max_loop_steps == Target.max_loop_steps else _UNROLLED
    require_steps(target, most_rows * (sizes.ceil_div(most_columns, unrolled) + 2))
    lanes = 1 if target.work_groups else 4 * target.vector_bytes // node.dtype.size
    lanes = min(lanes, 1 << max(channels - 1, 0).bit_length()) if isinstance(channels, int) else lanes
    reducer, extents = (
        Reducer(b, node.attrs["function"], node.dtype),
        (*node.shape[:3], sizes.ceil_div(channels, lanes)),
    )
    with b.work_items(sizes.product(extents)) as item:
        region, *cell, block = b.unravel(item, extents)
        mask = None if sizes.divides(lanes, channels) else first_lanes(b, channels - block * lanes, lanes)
        image = Point(b, [region]).evaluate(images).cast(b.index)
        starts, steps, counts = (
            [Point(b, [region, cell[axis]]).evaluate(grids[3 * axis + part]) for axis in (0, 1)]
            for part in range(3)
        )

        def taps(axis: int, number: Instr) -> list[tuple[Instr, Instr | None]]:
            """Positions on one axis, with their weights."""
            at, last = starts[axis] + number.cast(node.dtype) * steps[axis], b.value(lengths[axis] - 1)
            within = b.min(b.max(at, 0), last.cast(node.dtype))  # also of a NaN
            low = b.min(within.cast(b.index), last)
            if not node.attrs["interpolates"]:
                return [(low, None)]
            share, inside = within - low.cast(node.dtype), (at >= -1) & (at <= (last + 1).cast(node.dtype))
            return [(low, b.select(inside, 1 - share, 0)), (b.min(low + 1, last), b.select(inside, share, 0))]

        def sample(row: Instr, column: Instr) -> tuple[Instr, ...]:
            corners = []
            for (y, y_weight), (at, weight) in itertools.product(taps(0, row), taps(1, column)):
                value = Point(b, [image, y, at, block * lanes], -1, lanes, mask).vector(x)
                corners.append((value if weight is None else value * (weight * y_weight),))
            return functools.reduce(reducer.merge, corners)

        total, width = reducer.variables(reducer.start(lanes)), counts[1].cast(b.index)
        with b.loop(0, counts[0].cast(b.index)) as row, b.loop(0, width, unrolled) as column:
            reducer.update(total, sample(row, column))
            for ahead in range(1, unrolled):
                with b.when(column + ahead < width):
                    reducer.update(total, sample(row, column + ahead))
        Point(b, [region, *cell, block * lanes], -1, lanes, mask).store(out, total[0].get())
    return b.built("regions", sizes.product(extents) * 100)
