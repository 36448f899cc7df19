"""One pass of a merge sort. A work-item counts the elements that precede its own, and stores it there."""

from __future__ import annotations

from collections.abc import Callable

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph.value import Value
from kernlet.ir.intrinsics import is_nan
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Term


def count_leading(b: Emitter, length: Operand, longest: Size, holds: Callable[[Instr], Instr]) -> Instr:
    """How many of the positions below `length` meet a condition that holds for a prefix of them."""
    steps: Size  # at least the number of bits in `longest`
    if isinstance(longest, int):
        steps = longest.bit_length()
    else:
        further = sum(sizes.less((1 << bits) - 1, longest) for bits in range(3, 31, 4))
        steps = 3 * sizes.less(0, longest) + 4 * further
    count = b.var(b.value(0))
    with b.loop(0, steps) as step:
        trial = count.get() + (b.value(1) << (steps - 1 - step))
        count.set(b.select((trial <= length) & holds(b.min(trial, length) - 1), trial, count.get()))
    return count.get()


def _less(a: Instr, other: Instr) -> Instr:
    return (a < other) | (is_nan(other) & ~is_nan(a)) if a.dtype.is_float else a < other


def merge(target: Target, node: Value, out: Term, keys: Term, order: Term) -> Built:
    """`order` lists positions in sorted runs of `run`; the result lists them in sorted runs of `merged`."""
    rows, length = node.inputs[0].shape
    run, merged, count = node.attrs["run"], node.attrs["merged"], node.attrs["count"]
    kept = sizes.minimum(run, count)
    extents = (rows, sizes.ceil_div(length, run), kept)
    b = Emitter(target)

    def precedes(a: Instr, other: Instr) -> Instr:
        return _less(other, a) if node.attrs["descending"] else _less(a, other)

    with b.work_items(sizes.product(extents)) as item:
        row, own_run, offset = b.unravel(item, extents)
        own_start = own_run * run

        def entry(place: Instr) -> tuple[Instr, Instr]:
            position = Point(b, [row, place]).evaluate(order)
            return position, Point(b, [row, position.cast(b.index)]).evaluate(keys)

        with b.when(own_start + offset < length):
            position, key = entry(own_start + offset)
            first = own_start // merged * merged
            rank = b.var(offset)
            with b.loop(first, b.min(first + merged, length), run) as start:

                def comes_first(place: Instr) -> Instr:
                    _, other = entry(start + place)
                    return precedes(other, key) | ((start < own_start) & ~precedes(key, other))

                with b.when(start.ne(own_start)):
                    rank.set(rank.get() + count_leading(b, b.min(kept, length - start), kept, comes_first))
            with b.when(rank.get() < count):
                Point(b, [row, first + rank.get()]).store(out, position.cast(dt.int32))
    return b.built("sort", sizes.product(extents) * 100)
