"""Holds 64-bit integers in two uint32 halves.

It comes last: `AccessWords` has left no 64-bit memory access, and `DivideExactly` no signed division.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from kernlet.core import dtypes as dt
from kernlet.ir.nodes import Instr
from kernlet.ir.rewrites.replay import Rewrite


class Halves(NamedTuple):
    low: Instr
    high: Instr


def _is_long(value: Instr) -> bool:
    return value.dtype is dt.int64 or value.dtype is dt.uint64


class SplitLongIntegers(Rewrite):
    def concerns(self, instr: Instr) -> bool:
        return _is_long(instr) or any(map(_is_long, instr.args))

    def constant(self, instr: Instr) -> Instr | Halves:
        if not _is_long(instr):
            return super().constant(instr)
        return Halves(self.b.const(instr.attr, dt.uint32), self.b.const(instr.attr >> 32, dt.uint32))

    def replace(self, instr: Instr, *args: Any) -> Instr | Halves:
        x, y = args[0], args[-1]
        signed = instr.args[0].dtype.is_signed
        match instr.op:
            case "and" | "or" | "xor" | "not" | "var" | "get" | "set":
                return Halves(*(self.copy(instr, *half, dtype=dt.uint32) for half in zip(*args, strict=True)))
            case "add":
                return _add(x, y)
            case "sub":
                return _subtract(x, y)
            case "neg":
                return _negate(x)
            case "mul":
                return _multiply(x, y)
            case "div" | "rem":
                return _divide(x, y)[instr.op == "rem"]
            case "shl":
                return _shift_left(x, y.low)
            case "shr":
                return _shift_right(x, y.low, signed)
            case "eq" | "ne":
                return _equal(x, y) if instr.op == "eq" else ~_equal(x, y)
            case "lt" | "le":
                return _less(x, y, signed) if instr.op == "lt" else ~_less(y, x, signed)
            case "min" | "max":
                return _select(_less(x, y, signed), *((x, y) if instr.op == "min" else (y, x)))
            case "select":
                return _select(*args)
            case "cast" | "bitcast":
                return _cast(x, instr.args[0].dtype, instr.dtype)
        raise AssertionError(f"{instr} has no form in 32-bit halves")


def _select(condition: Instr, x: Halves, y: Halves) -> Halves:
    b = condition.builder
    return Halves(b.select(condition, x.low, y.low), b.select(condition, x.high, y.high))


def _extend(value: Instr) -> Halves:
    high = value >> 31 if value.dtype.is_signed else value.builder.const(0, dt.uint32)
    return Halves(value.cast(dt.uint32), high.cast(dt.uint32))


def _equal(x: Halves, y: Halves) -> Instr:
    return x.low.eq(y.low) & x.high.eq(y.high)


def _less(x: Halves, y: Halves, signed: bool) -> Instr:
    dtype = dt.integer(4, signed)
    return (x.high.cast(dtype) < y.high.cast(dtype)) | (x.high.eq(y.high) & (x.low < y.low))


def _add(x: Halves, y: Halves) -> Halves:
    low = x.low + y.low
    return Halves(low, x.high + y.high + (low < x.low).cast(dt.uint32))


def _subtract(x: Halves, y: Halves) -> Halves:
    return Halves(x.low - y.low, x.high - y.high - (x.low < y.low).cast(dt.uint32))


def _negate(x: Halves) -> Halves:
    return Halves(-x.low, ~x.high + x.low.eq(0).cast(dt.uint32))


def _multiply(x: Halves, y: Halves) -> Halves:
    x0, x1, y0, y1 = x.low & 0xFFFF, x.low >> 16, y.low & 0xFFFF, y.low >> 16
    first = x1 * y0 + (x0 * y0 >> 16)
    second = x0 * y1 + (first & 0xFFFF)
    carried = x1 * y1 + (first >> 16) + (second >> 16)
    return Halves(x.low * y.low, carried + x.low * y.high + x.high * y.low)


def _divide(x: Halves, y: Halves) -> tuple[Halves, Halves]:
    """The unsigned quotient and remainder, without a loop, since some drivers ration loop steps.

    Each round takes away a float estimate that is too small by less than 2**-18 of itself, so after four
    at most one divisor is left.
    """

    def roughly(value: Halves) -> Instr:
        return value.high.cast(dt.float32) * 2.0**32 + value.low.cast(dt.float32)

    reciprocal = (1 - 2.0**-19) / roughly(y)
    quotient = _extend(x.low.builder.const(0, dt.uint32))
    for _ in range(4):
        estimate = _from_float(roughly(x) * reciprocal)
        quotient, x = _add(quotient, estimate), _subtract(x, _multiply(estimate, y))
    done = _less(x, y, signed=False)
    return _add(quotient, _extend(~done)), _select(done, x, _subtract(x, y))


def _shift_left(x: Halves, count: Instr) -> Halves:
    within = count & 31
    low = x.low << within
    carried = (x.low >> 1) >> (31 - within)  # in two steps, as a shift by 32 is undefined
    return _select(count < 32, Halves(low, x.high << within | carried), Halves(low & 0, low))


def _shift_right(x: Halves, count: Instr, signed: bool) -> Halves:
    within, dtype = count & 31, dt.integer(4, signed)
    high = x.high.cast(dtype) >> within.cast(dtype)
    carried = (x.high << 1) << (31 - within)
    return _select(count < 32, Halves(x.low >> within | carried, high.cast(dt.uint32)), _extend(high))


def _cast(x: Any, source: dt.DType, dtype: dt.DType) -> Instr | Halves:
    if source.is_float:
        magnitude = _from_float(x.builder.unary("abs", x))
        return _select(x < 0, _negate(magnitude), magnitude) if dtype.is_signed else magnitude
    if source.size < 8:
        return _extend(x)
    if not dtype.is_float:
        return x if dtype.size == 8 else x.low.cast(dtype)
    if not source.is_signed:
        return _to_float(x)
    negative = x.high.cast(dt.int32) < 0
    rounded = _to_float(_select(negative, _negate(x), x))
    return negative.builder.select(negative, -rounded, rounded)


def _from_float(x: Instr) -> Halves:
    """Truncates a float32 that is not negative."""
    high = x.builder.unary("floor", x * 2.0**-32)
    return Halves((x - high * 2.0**32).cast(dt.uint32), high.cast(dt.uint32))


def _to_float(x: Halves) -> Instr:
    """Rounds once: the top 31 or 32 bits are converted, the last of them set if any below it is."""
    b = x.low.builder
    high_length = (x.high.cast(dt.float32).bitcast(dt.int32) >> 23) - 126
    dropped = b.clamp(high_length, 0, 32).cast(dt.uint32)
    top = _shift_right(x, dropped, signed=False)
    inexact = ~_equal(_shift_left(top, dropped), x)
    return (top.low | inexact.cast(dt.uint32)).cast(dt.float32) * ((dropped + 127) << 23).bitcast(dt.float32)
