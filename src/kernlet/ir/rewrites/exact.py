"""Pins down arithmetic that shading languages leave loose. These rewrites follow `WidenNarrowIntegers`."""

from __future__ import annotations

import math

from kernlet.core import dtypes as dt
from kernlet.ir.builder import number
from kernlet.ir.intrinsics import is_nan
from kernlet.ir.nodes import Instr
from kernlet.ir.rewrites.replay import COMPARISONS, Rewrite
from kernlet.ir.target import Target


class DivideExactly(Rewrite):
    """For targets whose integer division is undefined below zero, and float division a few ulps off."""

    def concerns(self, instr: Instr) -> bool:
        return instr.op in ("div", "rem") and (instr.dtype.is_signed or instr.dtype is dt.float32)

    def replace(self, instr: Instr, *args: Instr) -> Instr:
        x, y = args
        if instr.dtype.is_float:
            return self._rounded_quotient(x, y)
        b, unsigned = self.b, dt.integer(x.dtype.size, signed=False)
        magnitudes = [b.select(value < 0, 0 - value, value).cast(unsigned) for value in args]
        result = b.binary(instr.op, *magnitudes).cast(x.dtype)
        return b.select((x ^ y if instr.op == "div" else x) < 0, -result, result)

    def _rounded_quotient(self, x: Instr, y: Instr) -> Instr:
        """Corrects an estimate by its residual, in integers, since the target's fma need not be fused."""
        b = self.b
        if number(y) is not None and abs(math.frexp(y.attr)[0]) == 0.5:
            return x / y
        x_bits, y_bits = x.bitcast(dt.int32), y.bitcast(dt.int32)
        x_exponent, y_exponent = (x_bits >> 23) & 255, (y_bits >> 23) & 255
        dividend, divisor = (x_bits & 0x7FFFFF) | 0x800000, (y_bits & 0x7FFFFF) | 0x800000
        doubled = (dividend < divisor).cast(dt.int32)
        dividend = dividend << doubled  # now the quotient is in [1, 2)

        reciprocal = 1.0 / divisor.cast(dt.float32)
        significand = (dividend.cast(dt.float32) * (reciprocal * 2.0**23)).cast(dt.int32)
        residual = (dividend << 23) - significand * divisor  # both terms wrap, but their difference is small
        steps = b.unary("floor", residual.cast(dt.float32) * reciprocal).cast(dt.int32)
        round_up = (residual - steps * divisor) * 2 > divisor  # a quotient is never a tie
        significand = significand + steps + round_up.cast(dt.int32)

        exponent = x_exponent - y_exponent + 127 - doubled
        bits = ((exponent - 1) << 23) + significand | (x_bits ^ y_bits) & dt.int32.lowest
        all_normal = _is_normal(x_exponent) & _is_normal(y_exponent) & _is_normal(exponent)
        return b.select(all_normal, bits.bitcast(dt.float32), x / y)


class DivideFloatsExactly(DivideExactly):
    def concerns(self, instr: Instr) -> bool:
        return instr.op == "div" and instr.dtype is dt.float32


def _is_normal(exponent: Instr) -> Instr:
    return (exponent - 1).cast(dt.uint32) < 254


class CompareNaNByBits(Rewrite):
    """Shader compilers need not expect a NaN: NVIDIA's turns !(a < b) into a >= b, even if `precise`."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._numbers: set[Instr] = set()  # that are never NaN

    def concerns(self, instr: Instr) -> bool:
        return (instr.op in COMPARISONS or instr.op in ("min", "max")) and instr.args[0].dtype.is_float

    def replace(self, instr: Instr, *args: Instr) -> Instr:
        x, y = args
        unordered = self._is_nan(x) | self._is_nan(y)
        if instr.op in ("min", "max"):
            result = self.b.select((x < y if instr.op == "min" else x > y) & ~unordered, x, y)
            if number(self._is_nan(y)) is False:
                self._numbers.add(result)
            return result
        compared = self.copy(instr, x, y)
        return compared | unordered if instr.op == "ne" else compared & ~unordered

    def _is_nan(self, x: Instr) -> Instr:
        if number(x) is not None:
            return self.b.const(math.isnan(x.attr), dt.bool_)
        return self.b.const(False, dt.bool_) if x in self._numbers or _is_finite(x) else is_nan(x)


def _is_finite(x: Instr) -> bool:
    """Whether it is plainly an integer, a modest constant, or the sum of two of those."""
    if x.op in ("add", "sub"):
        return all(arg.op != "add" and arg.op != "sub" and _is_finite(arg) for arg in x.args)
    return (x.op == "cast" and not x.args[0].dtype.is_float) or (x.op == "const" and abs(x.attr) < 2**64)
