"""Scattering as a gather: each element of the result looks up the updates that are meant for it."""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels import elements
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.sort import count_leading
from kernlet.kernels.terms import Term

_UNROLLED = 32  # updates in one loop step, where a device limits those


def search(target: Target, node: Value, out: Term, ascending: Term) -> Built:
    """For each number, how many elements are below it."""
    (numbers,), (length,) = node.shape, node.inputs[0].shape
    b = Emitter(target)
    with b.work_items(numbers) as item:
        below = count_leading(
            b, length, length, lambda at: Point(b, [at]).evaluate(ascending) < item.cast(dt.int32)
        )
        Point(b, [item]).store(out, below.cast(dt.int32))
    return b.built("search", numbers * 50)


def scatter(
    target: Target, node: Value, out: Term, x: Term, updates: Term, order: Term, bounds: Term
) -> Built:
    """Row r takes in the updates that `order` lists from bounds[r] up to bounds[r + 1]."""
    (count,), limit = node.inputs[2].shape, target.max_loop_steps
    unrolled = 1 if limit == Target.max_loop_steps or sizes.at_most(count, limit // 2) else _UNROLLED
    message = "got {} updates to combine, expected at most {} on this device"
    require(sizes.less(count, (limit - 1) * unrolled + 1), message, count, (limit - 1) * unrolled)
    b = Emitter(target)
    with b.work_items(sizes.product(node.shape)) as item:
        row, column = b.unravel(item, node.shape)
        first, end = (Point(b, [row + side]).evaluate(bounds).cast(b.index) for side in (0, 1))
        total = b.var(Point(b, [row, column]).evaluate(x))
        with b.loop(first, end, unrolled) as place:
            for ahead in range(unrolled):
                with b.when(place + ahead < end):
                    source = Point(b, [place + ahead]).evaluate(order).cast(b.index)
                    operands = (total.get(), Point(b, [source, column]).evaluate(updates))
                    total.set(
                        elements.evaluate(node.attrs["function"], operands, [node.dtype] * 2, node.dtype)
                    )
        Point(b, [row, column]).store(out, total.get())
    return b.built("scatter", (node.shape[0] + count) * node.shape[1] * 8)
