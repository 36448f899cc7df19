"""Scattering. Each worker owns a part of the result, and looks for the updates that are meant for it."""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.strided import Strided
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels import elements, terms
from kernlet.kernels.cpu.sweep import lanes_for, sweep
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.sort import count_leading
from kernlet.kernels.terms import Term

_UNROLLED = 32  # updates in one loop step, where a device limits those
_WIDE_ROW = 8  # elements; sharing out narrower rows costs more in wrongly guessed branches than it gains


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


def combine(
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


def in_turn(target: Target, node: Value, out: Term, x: Term, targets: Term, updates: Term) -> Built:
    """On a CPU: a task copies its share of the rows, then goes through all the updates."""
    (rows, width), (count,) = node.shape, node.inputs[1].shape
    shares = sizes.select(sizes.less(width, _WIDE_ROW) * sizes.less(rows, 16 * count), 1, sizes.THREADS)
    b = Emitter(target)

    def paired(term: Term, axis: int) -> Term:
        """Over a row of the result, a row of the updates, and a column."""

        def change(view: Strided) -> Strided:
            steps = [view.strides[0] if other == axis else 0 for other in (0, 1)]
            return Strided((rows, count, width), (*steps, view.strides[1]), view.offset)

        return terms.viewed(term, node.shape, change)

    place, update = paired(out, 0), paired(updates, 1)
    if node.attrs["function"] is not None:
        update = Term("apply", node.dtype, (place, update), node.attrs["function"])
    with b.work_items(shares) as share:
        first, end = share * rows // shares, (share + 1) * rows // shares
        lanes = lanes_for(target, x, out)
        if width == 1:
            sweep(b, end - first, lanes, lambda i, *rest: Point(b, [first + i, 0], 0, *rest), x, out)
        else:
            with b.loop(first, end) as row:
                sweep(b, width, lanes, lambda i, *rest: Point(b, [row, i], 1, *rest), x, out)
        with b.loop(0, count) as number:
            row = Point(b, [number]).evaluate(targets).cast(b.index)
            with b.when((row >= first) & (row < end)):
                lanes = lanes_for(target, update, place)
                sweep(b, width, lanes, lambda i, *rest: Point(b, [row, number, i], 2, *rest), update, place)
    return b.built("scatter", (rows + count) * width // 4 + 4 * count)
