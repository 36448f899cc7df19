"""Exponentials, logarithms, and trigonometric and hyperbolic functions. Integers become floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from kernlet.core import dtypes as dt
from kernlet.core.quant import Quant
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ops.operands import Operand
from kernlet.ops.promotion import elementwise
from kernlet.ops.registry import operator

_LARGE = 2.0**28  # from here on, x^2 + 1 is x^2 even in float64


def _map(function: str | Callable[..., Value], *operands: Operand, quant: Quant | None) -> Value:
    on_numbers = partial(p.apply, function) if isinstance(function, str) else function
    return elementwise(on_numbers, *operands, quant=quant, floats=True)


def _other_leg(x: Value) -> Value:
    return p.apply("sqrt", (1 - x) * (1 + x))


def _sinh(x: Value) -> Value:
    # By the half angle, since exp(x) overflows before sinh(x) does.
    less_one = p.apply(
        "expm1", p.apply("at_most", p.apply("abs", x) * 0.5, 50 if x.dtype is dt.float32 else 400)
    )
    power = less_one + 1
    result = p.apply("copysign", (less_one + less_one / power) * 0.5 * (power + 1 / power), x)
    return p.where(p.apply("abs", x) < 2.0**-30, x, result)  # a GPU may flush half of a tiny number to 0


def _cosh(x: Value) -> Value:
    root = p.apply("exp", p.apply("abs", x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


def _log_of_sum(x: Value, less_one: Value) -> Value:
    """log(x + sqrt(x^2 +- 1)), given that sum less 1 for an x whose square does not overflow."""
    large = x > _LARGE
    return p.apply("log1p", p.where(large, x, less_one)) + p.where(large, math.log(2) - 1 / x, 0)


def _asinh(x: Value) -> Value:
    size, square = p.apply("abs", x), x * x
    return p.apply("copysign", _log_of_sum(size, size + square / (p.apply("sqrt", square + 1) + 1)), x)


def _acosh(x: Value) -> Value:
    return p.where(x < 1, math.nan, _log_of_sum(x, x - 1 + p.apply("sqrt", (x - 1) * (x + 1))))


def _atanh(x: Value) -> Value:
    size = p.apply("abs", x)
    return p.apply("copysign", p.apply("log1p", (size + size) / (1 - size)) * 0.5, x)


def _hypot(a: Value, b: Value) -> Value:
    a, b = p.apply("abs", a), p.apply("abs", b)
    larger, smaller = p.apply("maximum", a, b), p.apply("minimum", a, b)
    ratio = p.where(larger > 0, smaller / larger, 0)
    infinite = p.apply("equal", a, math.inf) | p.apply("equal", b, math.inf)
    return p.where(infinite, math.inf, larger * p.apply("sqrt", ratio * ratio + 1))


def _logaddexp(a: Value, b: Value) -> Value:
    gap = p.where(p.apply("equal", a, b), 0, p.apply("abs", a - b))  # equal infinities have no gap either
    return p.apply("maximum", a, b) + p.apply("log1p", p.apply("exp", -gap))


@operator()
def reciprocal(x: Value, *, quant: Quant | None = None) -> Value:
    """1 / x."""
    return _map(lambda v: 1 / v, x, quant=quant)


@operator()
def rsqrt(x: Value, *, quant: Quant | None = None) -> Value:
    """1 / sqrt(x)."""
    return _map(lambda v: 1 / p.apply("sqrt", v), x, quant=quant)


@operator()
def exp(x: Value, *, quant: Quant | None = None) -> Value:
    """e to the power x."""
    return _map("exp", x, quant=quant)


@operator()
def expm1(x: Value, *, quant: Quant | None = None) -> Value:
    """exp(x) - 1, accurate near 0."""
    return _map("expm1", x, quant=quant)


@operator()
def log(x: Value, *, quant: Quant | None = None) -> Value:
    """The natural logarithm."""
    return _map("log", x, quant=quant)


@operator()
def log1p(x: Value, *, quant: Quant | None = None) -> Value:
    """log(1 + x), accurate near 0."""
    return _map("log1p", x, quant=quant)


@operator()
def log2(x: Value, *, quant: Quant | None = None) -> Value:
    """The logarithm to base 2."""
    return _map("log2", x, quant=quant)


@operator()
def log10(x: Value, *, quant: Quant | None = None) -> Value:
    """The logarithm to base 10."""
    return _map(lambda v: p.apply("log", v) / math.log(10), x, quant=quant)


@operator()
def logaddexp(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """log(exp(a) + exp(b)), without overflow."""
    return _map(_logaddexp, a, b, quant=quant)


@operator()
def erf(x: Value, *, quant: Quant | None = None) -> Value:
    """The error function."""
    return _map("erf", x, quant=quant)


@operator()
def sin(x: Value, *, quant: Quant | None = None) -> Value:
    """The sine."""
    return _map("sin", x, quant=quant)


@operator()
def cos(x: Value, *, quant: Quant | None = None) -> Value:
    """The cosine."""
    return _map("cos", x, quant=quant)


@operator()
def tan(x: Value, *, quant: Quant | None = None) -> Value:
    """The tangent."""
    return _map(lambda v: p.apply("sin", v) / p.apply("cos", v), x, quant=quant)


@operator()
def asin(x: Value, *, quant: Quant | None = None) -> Value:
    """The inverse sine."""
    return _map(lambda v: p.apply("atan2", v, _other_leg(v)), x, quant=quant)


@operator()
def acos(x: Value, *, quant: Quant | None = None) -> Value:
    """The inverse cosine."""
    return _map(lambda v: p.apply("atan2", _other_leg(v), v), x, quant=quant)


@operator()
def atan(x: Value, *, quant: Quant | None = None) -> Value:
    """The inverse tangent."""
    return _map(lambda v: p.apply("atan2", v, 1), x, quant=quant)


@operator()
def atan2(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """The angle of the point (b, a), from -pi to pi."""
    return _map("atan2", a, b, quant=quant)


@operator()
def hypot(a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """sqrt(a^2 + b^2), without overflow."""
    return _map(_hypot, a, b, quant=quant)


@operator()
def sinh(x: Value, *, quant: Quant | None = None) -> Value:
    """The hyperbolic sine."""
    return _map(_sinh, x, quant=quant)


@operator()
def cosh(x: Value, *, quant: Quant | None = None) -> Value:
    """The hyperbolic cosine."""
    return _map(_cosh, x, quant=quant)


@operator()
def asinh(x: Value, *, quant: Quant | None = None) -> Value:
    """The inverse hyperbolic sine."""
    return _map(_asinh, x, quant=quant)


@operator()
def acosh(x: Value, *, quant: Quant | None = None) -> Value:
    """The inverse hyperbolic cosine."""
    return _map(_acosh, x, quant=quant)


@operator()
def atanh(x: Value, *, quant: Quant | None = None) -> Value:
    """The inverse hyperbolic tangent."""
    return _map(_atanh, x, quant=quant)
