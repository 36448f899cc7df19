"""Walks one axis in vectors, whatever its length."""

from __future__ import annotations

from collections.abc import Callable

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.emitter import Emitter, Point
from kernlet.kernels.terms import Term

_SHORT_LANES = 8  # for short rows of narrow elements, which only AVX-512 can mask

PointAt = Callable[[Instr, int, Instr | None], Point]  # from a coordinate, the lanes and their mask


def register_lanes(target: Target, *roots: Term) -> int:
    """How many of the widest elements fill a register."""
    varying = [term for term in terms.walk(*roots) if term.op != "literal"]
    return target.vector_bytes // max(max(term.dtype.size, 4 * term.dtype.is_half) for term in varying)


def lanes_for(target: Target, *roots: Term) -> int:
    """Enough to fill a register with the narrowest elements in memory, and to keep two pipelines busy."""
    lanes = register_lanes(target, *roots)
    narrowest = min(load.dtype.size for load in terms.loads(*roots))
    most = 4 if sum(map(terms.cost, roots)) < 24 else 2
    return max(min(target.vector_bytes // narrowest, most * lanes), min(2 * lanes, 64 // narrowest))


def first_lanes(b: Emitter, count: Operand, lanes: int) -> Instr:
    return b.iota(lanes, dt.int32) < b.min(count, lanes).cast(dt.int32)


def sweep(b: Emitter, count: Size | Instr, lanes: int, at: PointAt, term: Term, out: Term) -> None:
    """Stores `term` at the coordinates below `count`. Every element is read before it is overwritten."""

    def write(point: Point) -> None:
        point.store(out, point.evaluate(term))

    if isinstance(count, int):
        whole = count - count % lanes
        if whole:
            with b.loop(0, whole, lanes) as i:
                write(at(i, lanes, None))
        if count > whole:
            write(at(b.value(whole), count - whole, None))
        return
    if not isinstance(count, Instr) and sizes.divides(lanes, count):
        with b.loop(0, count, lanes) as i:
            write(at(i, lanes, None))
        return
    length = b.value(count)

    def masked() -> None:
        narrow = min(lanes, register_lanes(b.target, term, out))
        with b.loop(0, length, narrow) as i:
            write(at(i, narrow, first_lanes(b, length - i, narrow)))

    with b.when(length >= lanes):
        # The last vector overlaps the one before it: most processors mask only some types, and slowly.
        last = at(length - lanes, lanes, None)
        value = last.evaluate(term)
        with b.loop(0, length - lanes, lanes) as i:
            write(at(i, lanes, None))
        last.store(out, value)
    with b.otherwise():
        if (
            lanes > _SHORT_LANES
            and b.target.vector_bytes < 64
            and min(load.dtype.size for load in terms.loads(term, out)) < 4
        ):
            sweep(b, length, _SHORT_LANES, at, term, out)
        else:
            masked()
