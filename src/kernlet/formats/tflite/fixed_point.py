"""8-bit sums and averages with LiteRT's own rounding.

A single step's difference early in a quantized network grows into several at its end. Contractions already
round as LiteRT does, so with this a classifier's scores are LiteRT's, and the same on every device.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core.quant import Quant
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ops.activations import Activation, activate
from kernlet.ops.operands import quantized, real

_MULTIPLIER_BITS = 21
_JUST_OVER_A_HALF = 0.50005  # covers the rounding of a float32 mean of bytes


def signed_sum(
    a: Value, b: Value, sign: int, activation: Activation | None, quant: Quant | None
) -> Value | None:
    """a + sign * b, where the activation only clamps. None if LiteRT would not use this form either."""
    if not (a.quant and b.quant and quant) or a.dtype is not b.dtype or a.dtype.size != 1:
        return None
    if any(one.axis is not None for one in (a.quant, b.quant, quant)):
        return None
    ratios = np.array([a.quant.scale, b.quant.scale], np.float32) / np.float32(quant.scale)
    if ratios.min() < 2**-10 or ratios.max() >= 2**8:
        return None
    shift = _MULTIPLIER_BITS - math.frexp(ratios.max())[1]
    first, second = round(float(ratios[0]) * 2**shift), sign * round(float(ratios[1]) * 2**shift)
    offset = (1 << shift - 1) - first * a.quant.zero_point - second * b.quant.zero_point

    def number(value: int) -> Value:
        return p.constant(value, dt.int32)

    total = p.cast(a, dt.int32) * number(first) + number(offset) + p.cast(b, dt.int32) * number(second)
    steps = p.apply("shift_right", total, shift) + number(quant.zero_point)
    if activation is not None:
        ends = (activate(p.constant(end, dt.float32), activation) for end in (-np.inf, np.inf))
        steps = p.clip(steps, *(p.cast(quantized(end, quant, a.dtype), dt.int32) for end in ends))
    return p.with_quant(p.apply("narrow_saturating", steps, dtype=a.dtype), quant)


def average(pool: Callable[[Value], Value], x: Value, quant: Quant | None) -> Value:
    """LiteRT averages the stored integers and rounds ties, which are common here, away from zero."""
    if x.quant is None or x.quant != quant or x.dtype.size != 1:
        return pool(real(x))
    mean = pool(p.cast(x, dt.float32))
    return p.with_quant(p.cast(mean + p.apply("copysign", _JUST_OVER_A_HALF, mean), x.dtype), quant)
