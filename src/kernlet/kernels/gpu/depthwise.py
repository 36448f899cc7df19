"""Depthwise convolution. A work-item computes one vector of channels of one pixel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir.nodes import Instr, Operand
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.gpu import budget
from kernlet.kernels.gpu.operands import CHANNELS, as_product, input_point, result_point, weights_vector
from kernlet.kernels.terms import Contraction, Job
from kernlet.kernels.words import split_axis

_MOST_UNROLLED_TAPS = 9


def pack_weights(node: Value, target: Target) -> Value:
    """To [..., taps, vectors of channels, channels of a vector]."""
    w = node.inputs[1]
    return split_axis(p.reshape(w, (*w.shape[:-4], w.shape[-4] * w.shape[-3], w.shape[-1])), -1, CHANNELS)


def is_unrolled(spec: Contraction) -> bool:
    return spec.taps[0] * spec.taps[1] <= _MOST_UNROLLED_TAPS


def sums(
    b: Emitter,
    spec: Contraction,
    pixel: Sequence[Instr],
    vector: Instr,
    lanes: int,
    guard: Instr | None = None,
) -> Instr:
    """The products of one pixel, for that vector of `lanes` channels."""
    rows, columns = spec.taps
    dtype, vectors = dt.sum_type(spec.x.dtype), sizes.ceil_div(spec.x_shape[-1], lanes)
    total = b.var(b.const(0, dtype, lanes))

    def add(tap: Sequence[Operand]) -> None:
        point, inside = input_point(b, spec, pixel, tap, vector * lanes, lanes, guard)
        x = point.vector(spec.x)
        x = x if inside is None else b.select(inside, x, Point(b, []).evaluate(spec.fill))
        number = (b.value(tap[0]) * columns + tap[1]) * vectors + vector
        w = weights_vector(b, spec, pixel[:-2], number, lanes, guard)
        total.set(b.fma(x.cast(dtype), w.cast(dtype), total.get()))

    if is_unrolled(spec):
        for tap in itertools.product(range(rows), range(columns)):
            add(tap)
    elif columns <= _MOST_UNROLLED_TAPS:
        with b.loop(0, rows) as row:
            for column in range(columns):
                add((row, column))
    else:
        with b.loop(0, rows * columns) as number:
            add(b.unravel(number, spec.taps))
    return total.get()


def build(job: Job, target: Target) -> Built:
    b = Emitter(target)
    spec: Contraction = job.anchor
    taps = spec.taps[0] * spec.taps[1]
    budget.require_steps(target, taps * (1 + budget.window_steps(spec.x)) + budget.window_steps(job.term))
    extents = [*job.shape[:-1], sizes.ceil_div(job.shape[-1], CHANNELS)]
    with b.work_items(sizes.product(extents)) as item:
        *pixel, vector = b.unravel(item, extents)
        point = result_point(b, job.shape, pixel, vector * CHANNELS, CHANNELS)
        point.values |= as_product(job.term, sums(b, spec, pixel, vector, CHANNELS))
        point.store(job.out, point.evaluate(job.term))
    work = sizes.product(job.shape) * (taps + terms.cost(job.term))
    return b.built(f"depthwise {spec.taps} by {spec.strides} to {job.shape}", work)
