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
from kernlet.kernels.reducers import Reducer
from kernlet.kernels.terms import Term

_FIRST_RUN = 8


def _rank(x: Instr, descending: bool) -> Instr:
    """An int32 or int64 that ascends in the wanted order. Zeros are equal, and NaN is the largest number."""
    b, signed = x.builder, dt.integer(max(x.dtype.size, 4), signed=True)
    if x.dtype.is_float:
        bits = x.bitcast(signed)
        x = b.select(is_nan(x), signed.highest, b.select(bits < 0, -(bits & signed.highest), bits))
    rank = x.cast(signed) ^ signed.lowest if x.dtype in (dt.uint32, dt.uint64) else x.cast(signed)
    return ~rank if descending else rank


def sort(target: Target, node: Value, out: Term, keys: Term) -> Built:
    (rows, length), count = node.inputs[0].shape, node.shape[1]
    room = sizes.minimum(length, 2 * count + 12)
    b = Emitter(target)
    # Pairs of a rank and a position. Merging goes back and forth between two halves, between spare pairs.
    half, lanes = 2 * (room + _FIRST_RUN), target.vector_bytes // 2
    scratch, origin = thread_scratch(b, 2 * half + 2, Term("load", dt.int64))
    pairs, origin = b.buffer_of(scratch, dt.int64), origin + 2
    with b.work_items(rows) as row:
        start, filled, limit = b.var(origin), b.var(b.value(0)), b.var(b.const(0, dt.int64))

        def rank_at(position: Instr, lanes: int = 1) -> Instr:
            return _rank(Point(b, [row, position], -1, lanes).vector(keys), node.attrs["descending"])

        def take(position: Instr) -> None:
            rank, is_last = rank_at(position).cast(dt.int64), position.eq(length - 1)
            is_wanted = (position < room) | (rank < limit.get())
            b.store(pairs, start.get() + 2 * filled.get(), b.join([rank, position]))
            filled.set(filled.get() + is_wanted.cast(b.index))
            with b.when(filled.get().eq(room) | is_last):
                _merge_sort(b, pairs, start, 2 * origin + half, filled.get())
                filled.set(b.value(count))
                limit.set(b.load(pairs, start.get() + (2 * count - 2)))

        with b.loop(0, length, lanes) as first:
            may_enter = b.var(b.const(True, dt.bool_))
            with b.when((first >= room) & (first + lanes < length)):
                ranks = rank_at(first, lanes)
                (best,) = Reducer(b, "min", ranks.dtype).narrowed((ranks,))
                may_enter.set(best.cast(dt.int64) < limit.get())
            with b.when(may_enter.get()), b.loop(first, b.min(first + lanes, length)) as position:
                take(position)
        with b.loop(0, count) as place:
            Point(b, [row, place]).store(out, b.load(pairs, start.get() + 2 * place + 1).cast(dt.int32))
    return b.built("sort", rows * (length + 100 * count))


def _merge_sort(b: Emitter, pairs: Buffer, start: Instr, both_starts: Instr, count: Instr) -> None:
    """Stable, and without a branch on the data. The variable `start` ends at the half that has the result."""
    size, run = 2 * count, b.var(b.value(2 * _FIRST_RUN))
    _sort_first_runs(b, pairs, start.get(), size)
    with b.loop(0, 32), b.when(run.get() < size):
        source, target, width = start.get(), both_starts - start.get(), run.get()
        with b.loop(0, size, 2 * width) as first:
            middle, end = b.min(first + width, size), b.min(first + 2 * width, size)
            left, right, last_left, last_right = map(b.var, (first, middle, middle - 2, end - 2))

            def is_less(j: Instr, i: Instr) -> Instr:
                return b.load(pairs, source + j) < b.load(pairs, source + i)

            # Each step waits for the one before, so two chains of them run at once, from both ends.
            with b.loop(0, (end - first) >> 1, 2) as done:
                i, j = left.get(), right.get()
                from_right = ((i >= middle) | ((j < end) & is_less(j, i))).cast(b.index)
                b.store(pairs, target + first + done, b.load(pairs, source + i + (j - i) * from_right, 2))
                left.set(i + 2 - 2 * from_right)
                right.set(j + 2 * from_right)
                i, j = last_left.get(), last_right.get()
                from_left = ((j < middle) | ((i >= first) & is_less(j, i))).cast(b.index)
                b.store(pairs, target + end - done - 2, b.load(pairs, source + j + (i - j) * from_left, 2))
                last_left.set(i - 2 * from_left)
                last_right.set(j - 2 + 2 * from_left)
        start.set(target)
        run.set(2 * width)


def _sort_first_runs(b: Emitter, pairs: Buffer, start: Instr, size: Instr) -> None:
    """Each element counts those that precede it in its run. The highest rank fills up the last run."""
    for spare in range(0, 2 * _FIRST_RUN, 2):
        b.store(pairs, start + size + spare, b.const(dt.int64.highest, dt.int64))
    order = b.iota(_FIRST_RUN, dt.int64)
    with b.loop(start, start + size, 2 * _FIRST_RUN) as first:
        run = [b.load(pairs, first + 2 * i, 2) for i in range(_FIRST_RUN)]
        ranks, places = b.join([pair[0] for pair in run]), b.const(0, dt.int64, _FIRST_RUN)
        for i, pair in enumerate(run):
            places = places + b.select(order > i, pair[0] <= ranks, pair[0] < ranks).cast(dt.int64)
        for i, pair in enumerate(run):
            b.store(pairs, first + 2 * places[i], pair)
