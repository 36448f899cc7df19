"""Comparisons, logic and operations on bits."""

from __future__ import annotations

import math
from functools import partial

from kernlet.core import dtypes as dt
from kernlet.core.quant import Quant
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import Operand, real, tensor
from kernlet.ops.promotion import as_numbers, elementwise, result_of
from kernlet.ops.registry import operator


def truth(x: Operand) -> Value:
    """Where x is not 0."""
    return p.cast(real(tensor(x)), dt.bool_)


def _compare(function: str, a: Operand, b: Operand) -> Value:
    """Integers compare exactly, whatever their types."""
    common = result_of(a, b)
    if common.quant is None and common.dtype.is_integer:  # uint8 < 300 is a fair question
        low, high = common.dtype.lowest, common.dtype.highest
        a, b = (tensor(x) if isinstance(x, int) and not low <= x <= high else x for x in (a, b))
        common = result_of(a, b)
    if common.dtype is dt.float64 and all(isinstance(x, Value) and x.dtype.is_integer for x in (a, b)):
        return _compare_with_uint64(function, tensor(a), tensor(b))
    return p.apply(function, as_numbers(a, common), as_numbers(b, common))


def _compare_with_uint64(function: str, a: Value, b: Value) -> Value:
    """The other one is signed, so no type holds both."""
    unsigned = p.apply(function, p.cast(a, dt.uint64), p.cast(b, dt.uint64))
    negative = (a if a.dtype.is_signed else b) < 0
    return unsigned | negative if a.dtype.is_signed and function != "equal" else unsigned & ~negative


def _on_bits(function: str, *operands: Operand) -> Value:
    common = result_of(*operands)
    plain = common.quant is None and not common.dtype.is_float
    require(plain, "got {}{}, expected plain integers", "quantized " if common.quant else "", common.dtype)
    require(common.dtype.is_integer or "shift" not in function, "got bools, expected integers")
    return elementwise(partial(p.apply, function), *operands)


def _magnitude(x: Value) -> Value:
    """As a float. Integers are all finite, which is all that matters here."""
    numbers = real(tensor(x))
    return p.apply("abs", numbers) if numbers.dtype.is_float else p.full(numbers.shape, 0, dt.float32)


@operator()
def where(condition: Operand, a: Operand, b: Operand, *, quant: Quant | None = None) -> Value:
    """a where the condition holds, else b."""
    return elementwise(partial(p.where, truth(condition)), a, b, quant=quant)


@operator()
def equal(a: Operand, b: Operand) -> Value:
    """a == b."""
    return _compare("equal", a, b)


@operator()
def not_equal(a: Operand, b: Operand) -> Value:
    """a != b."""
    return ~_compare("equal", a, b)


@operator()
def less(a: Operand, b: Operand) -> Value:
    """a < b."""
    return _compare("less", a, b)


@operator()
def less_equal(a: Operand, b: Operand) -> Value:
    """a <= b."""
    return _compare("less_equal", a, b)


@operator()
def greater(a: Operand, b: Operand) -> Value:
    """a > b."""
    return _compare("less", b, a)


@operator()
def greater_equal(a: Operand, b: Operand) -> Value:
    """a >= b."""
    return _compare("less_equal", b, a)


@operator()
def isnan(x: Value) -> Value:
    """Where x is NaN."""
    return p.apply("is_nan", _magnitude(x))


@operator()
def isinf(x: Value) -> Value:
    """Where x is infinite."""
    return p.apply("equal", _magnitude(x), math.inf)


@operator()
def isfinite(x: Value) -> Value:
    """Where x is neither infinite nor NaN."""
    return _magnitude(x) < math.inf


@operator()
def signbit(x: Value) -> Value:
    """Where the sign bit of x is set, as it is in -0.0."""
    return p.apply("copysign", 1, p.cast(real(tensor(x)), dt.float32)) < 0


@operator()
def logical_and(a: Operand, b: Operand) -> Value:
    """Where both are true, or not 0."""
    return truth(a) & truth(b)


@operator()
def logical_or(a: Operand, b: Operand) -> Value:
    """Where either is true, or not 0."""
    return truth(a) | truth(b)


@operator()
def logical_xor(a: Operand, b: Operand) -> Value:
    """Where just one is true, or not 0."""
    return truth(a) ^ truth(b)


@operator()
def logical_not(x: Value) -> Value:
    """Where x is false, or 0."""
    return ~truth(x)


@operator()
def bitwise_and(a: Operand, b: Operand) -> Value:
    """a & b."""
    return _on_bits("and", a, b)


@operator()
def bitwise_or(a: Operand, b: Operand) -> Value:
    """a | b."""
    return _on_bits("or", a, b)


@operator()
def bitwise_xor(a: Operand, b: Operand) -> Value:
    """a ^ b."""
    return _on_bits("xor", a, b)


@operator()
def bitwise_invert(x: Value) -> Value:
    """~x."""
    return _on_bits("not", x)


@operator()
def bitwise_left_shift(a: Operand, b: Operand) -> Value:
    """a << b. A count past the width gives 0."""
    return _on_bits("shift_left", a, b)


@operator()
def bitwise_right_shift(a: Operand, b: Operand) -> Value:
    """a >> b, keeping the sign."""
    return _on_bits("shift_right", a, b)
