"""Sorts each row in one task, keeping only its first few elements if no more are wanted.

Elements collect in a list. Whenever that is full it is sorted and cut to the wanted count, and from then on
only an element that beats the last one kept gets in. The top of a long row costs little more than a read.
"""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.graph.value import Value
from kernlet.ir.intrinsics import is_nan
from kernlet.ir.nodes import Buffer, Instr
from kernlet.ir.target import Target
from kernlet.kernels.cpu.band import thread_scratch
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Term


def _rank(x: Instr, descending: bool) -> Instr:
    """An int64 that ascends in the wanted order. Zeros are equal, and NaN is the largest number."""
    b = x.builder
    if x.dtype.is_float:
        signed = dt.integer(x.dtype.size, signed=True)
        bits = x.bitcast(signed)
        x = b.select(is_nan(x), signed.highest, b.select(bits < 0, -(bits & signed.highest), bits))
    rank = x.cast(dt.int64) ^ dt.int64.lowest if x.dtype is dt.uint64 else x.cast(dt.int64)
    return ~rank if descending else rank


def sort(target: Target, node: Value, out: Term, keys: Term) -> Built:
    (rows, length), count = node.inputs[0].shape, node.shape[1]
    room = sizes.minimum(length, 2 * count + 32)
    b = Emitter(target)
    # Pairs of a rank and a position. Merging goes back and forth between two halves, each with a spare pair.
    half = 2 * (room + 1)
    scratch, origin = thread_scratch(b, 2 * half, Term("load", dt.int64))
    pairs = b.buffer_of(scratch, dt.int64)
    with b.work_items(rows) as row:
        start, filled, limit = b.var(origin), b.var(b.value(0)), b.var(b.const(0, dt.int64))
        with b.loop(0, length) as position:
            rank = _rank(Point(b, [row, position]).evaluate(keys), node.attrs["descending"])
            is_last = position.eq(length - 1)
            is_wanted = (position < room) | (rank < limit.get())
            with b.when(is_wanted | is_last):
                b.store(pairs, start.get() + 2 * filled.get(), b.join([rank, position]))
                filled.set(filled.get() + is_wanted.cast(b.index))
                with b.when(filled.get().eq(room) | is_last):
                    _merge_sort(b, pairs, start, 2 * origin + half, filled.get())
                    filled.set(b.value(count))
                    limit.set(b.load(pairs, start.get() + (2 * count - 2)))
        with b.loop(0, count) as place:
            Point(b, [row, place]).store(out, b.load(pairs, start.get() + 2 * place + 1).cast(dt.int32))
    return b.built("sort", rows * (3 * length + 100 * count))


def _merge_sort(b: Emitter, pairs: Buffer, start: Instr, both_starts: Instr, count: Instr) -> None:
    """Stable, and without a branch on the data. The variable `start` ends at the half that has the result."""
    size, run = 2 * count, b.var(b.value(2))
    with b.loop(0, 32), b.when(run.get() < size):
        source, width = start.get(), run.get()
        with b.loop(0, size, 2 * width) as first:
            middle, end = b.min(first + width, size), b.min(first + 2 * width, size)
            left, right = b.var(first), b.var(middle)
            with b.loop(first, end, 2) as place:
                i, j = left.get(), right.get()
                is_less = b.load(pairs, source + j) < b.load(pairs, source + i)
                from_right = ((i >= middle) | ((j < end) & is_less)).cast(b.index)
                b.store(
                    pairs, both_starts - source + place, b.load(pairs, source + i + (j - i) * from_right, 2)
                )
                left.set(i + 2 - 2 * from_right)
                right.set(j + 2 * from_right)
        start.set(both_starts - source)
        run.set(2 * width)
