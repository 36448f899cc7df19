"""What the contractions share: reading the padded input, and finishing a vector of results."""

from __future__ import annotations

from collections.abc import Sequence

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.ir.nodes import Instr, Operand
from kernlet.kernels import terms
from kernlet.kernels.emitter import Emitter, Point
from kernlet.kernels.terms import Contraction, Job

CHANNELS = 4  # of the result, in one vector


def lanes_below(b: Emitter, first: Operand, lanes: int, limit: Size) -> Instr | None:
    """The mask of a vector that starts at a multiple of `lanes`. None if all such vectors are whole."""
    return None if sizes.divides(lanes, limit) else b.value(first) + b.iota(lanes) < limit


def input_point(
    b: Emitter,
    spec: Contraction,
    pixel: Sequence[Operand],
    tap: Sequence[Operand],
    channel: Operand,
    lanes: int,
) -> tuple[Point, Instr | None]:
    """Where a pixel of the result reads at a tap, and whether that is inside the input if it may not be."""
    place, inside = list(pixel), None
    for axis in (-2, -1):
        before, after = spec.padding[axis]
        at = b.value(pixel[axis]) * spec.strides[axis] + b.value(tap[axis]) * spec.dilations[axis] - before
        place[axis] = at
        if (before, after) != (0, 0):
            within = at.cast(dt.uint32) < b.value(spec.x_shape[axis - 1], dt.uint32)
            inside = within if inside is None else inside & within
    mask = lanes_below(b, channel, lanes, spec.x_shape[-1])
    return Point(b, [*place, channel], -1, lanes, mask, aligned=lanes, guard=inside), inside


def input_vector(spec: Contraction, point: Point, inside: Instr | None) -> Instr:
    """Padding reads as the fill, and lanes past the last channel as zero."""
    b, value = point.b, point.vector(spec.x)
    value = value if inside is None else b.select(inside, value, Point(b, []).evaluate(spec.fill))
    return value if point.mask is None else b.select(point.mask, value, 0)


def finish(b: Emitter, job: Job, pixel: Sequence[Operand], channel: Operand, total: Instr) -> None:
    """Applies the epilogue to a vector of sums, and stores it."""
    given = {term: total for term in terms.walk(job.term) if term.op == "product"}
    mask = lanes_below(b, channel, total.lanes, job.shape[-1])
    point = Point(b, [*pixel, channel], -1, total.lanes, mask, given, aligned=total.lanes)
    point.store(job.out, point.evaluate(job.term))
