"""Math functions on float32 and float64, written in IR so that all back ends agree.

They are within a few units in the last place, treat zeros, infinities and NaN as C does, and never rely
on `fma` being fused: where a product must be exact, its factors are short enough.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.ir import series
from kernlet.ir.intrinsics import is_nan
from kernlet.ir.nodes import Instr


class _Format(NamedTuple):
    signed: dt.DType  # integers of the same width
    unsigned: dt.DType
    fraction: int  # bits
    bias: int
    exp_low: float  # below it exp is 0
    exp_high: float  # above it exp is infinite


_FORMATS = {
    dt.float32: _Format(dt.int32, dt.uint32, 23, 127, -104.0, 89.0),
    dt.float64: _Format(dt.int64, dt.uint64, 52, 1023, -746.0, 710.0),
}

# Building blocks


def _polynomial(x: Instr, curve: series.Curve, degree32: int, degree64: int) -> Instr:
    return horner(x, series.fit(curve, degree32 if x.dtype is dt.float32 else degree64))


def horner(x: Instr, coefficients: Sequence[float]) -> Instr:
    """The polynomial with these coefficients, lowest first."""
    *lower, highest = coefficients
    result = x.builder.const(highest, x.dtype)
    for coefficient in reversed(lower):
        result = x.builder.fma(result, x, coefficient)
    return result


def _bits(x: Instr) -> Instr:
    return x.bitcast(_FORMATS[x.dtype].signed)


def _abs(x: Instr) -> Instr:
    return x.builder.unary("abs", x)


def _is_finite(x: Instr) -> Instr:
    form = _FORMATS[x.dtype]
    # Not through abs, which on NVIDIA's GPUs keeps the sign of a float64 NaN.
    return (_bits(x) & form.signed.highest) < (2 * form.bias + 1) << form.fraction


def _flip_sign(x: Instr, sign: Instr) -> Instr:
    """-x where the integer `sign` is negative, else x."""
    return (_bits(x) ^ (sign & sign.dtype.lowest)).bitcast(x.dtype)


def _head(x: Instr) -> Instr:
    """The upper half of the digits. Its product with a head, or with what a head leaves, is exact."""
    return (_bits(x) & -(1 << (_FORMATS[x.dtype].fraction // 2 + 1))).bitcast(x.dtype)


def _ln2_parts(x: Instr) -> tuple[float, float]:
    return series.ln2_parts(_FORMATS[x.dtype].fraction // 2 + 1)


def _plus_bias(whole: Instr, bias: int) -> Instr:
    """An integer whose low bits are whole + bias. Unlike a cast, this is harmless on NaN."""
    return _bits(whole + (1.5 * 2 ** _FORMATS[whole.dtype].fraction + bias))


def _two_to(whole: Instr, more: int = 0) -> Instr:
    form = _FORMATS[whole.dtype]
    return (_plus_bias(whole, form.bias + more) << form.fraction).bitcast(whole.dtype)


def _times_two_to(x: Instr, whole: Instr) -> Instr:
    """In two steps, so that the result may be subnormal or overflow."""
    form = _FORMATS[x.dtype]
    both = _plus_bias(whole, 2 * form.bias)
    first = both >> 1
    return x * (first << form.fraction).bitcast(x.dtype) * ((both - first) << form.fraction).bitcast(x.dtype)


def _whole_mantissa(x: Instr) -> tuple[Instr, Instr]:
    """Unsigned m and signed e such that |x| = m * 2^e."""
    form = _FORMATS[x.dtype]
    bits = _bits(_abs(x))
    steps = x.builder.max(bits >> form.fraction, 1) - 1
    return (bits - (steps << form.fraction)).cast(form.unsigned), steps + (1 - form.bias - form.fraction)


def _highest_lane(x: Instr) -> Instr:
    return functools.reduce(x.builder.max, [x[lane] for lane in range(x.lanes)])


def copysign(x: Instr, sign: Instr) -> Instr:
    return _flip_sign(_abs(x), _bits(sign))


# Exponentials


def _exp_parts(
    x: Instr, head: Instr | None = None, tail: Instr | None = None, n: Instr | None = None
) -> tuple[Instr, Instr]:
    """A whole n and a small q such that exp(x) = (1 + q) * 2^n. head + tail may give x with more digits."""
    b = x.builder
    ln2_head, ln2_tail = _ln2_parts(x)
    n = b.unary("rint", x * math.log2(math.e)) if n is None else n
    r = b.fma(n, -ln2_head, x if head is None else head)
    r = b.fma(n, -ln2_tail, r) if tail is None else r + b.fma(n, -ln2_tail, tail)
    return n, b.fma(r * r, _polynomial(r, series.EXP, 4, 10), r)


def exp(x: Instr) -> Instr:
    form = _FORMATS[x.dtype]
    n, q = _exp_parts(x.builder.clamp(x, form.exp_low, form.exp_high))
    return _times_two_to(q + 1, n)


def exp_of_negative(x: Instr) -> Instr:
    """`exp` for x up to 0, which cannot overflow. The last factor makes the subnormal results."""
    b, form = x.builder, _FORMATS[x.dtype]
    x = b.max(form.exp_low, x)
    if b.target.work_groups:  # a shader compiler may cancel what is added and subtracted again
        n = b.unary("rint", x * math.log2(math.e))
        scale = _two_to(n, 64)
    else:
        rounder = 1.5 * 2**form.fraction + form.bias + 64
        biased = b.fma(x, math.log2(math.e), rounder)
        n, scale = biased - rounder, (_bits(biased) << form.fraction).bitcast(x.dtype)
    return b.fma(scale, _exp_parts(x, n=n)[1], scale) * 2.0**-64


def _moderate_expm1(x: Instr) -> Instr:
    """For |x| up to 80."""
    n, q = _exp_parts(x)
    scale = _two_to(n)
    return x.builder.fma(scale, q, scale - 1)


def expm1(x: Instr) -> Instr:
    b = x.builder
    bounded = b.clamp(x, -40, _FORMATS[x.dtype].exp_high)
    n, q = _exp_parts(bounded)
    return b.select(x.eq(0), x, b.select(x > 40, _times_two_to(q + 1, n), _moderate_expm1(bounded)))


def tanh(x: Instr) -> Instr:
    t = _moderate_expm1(x.builder.min(20, _abs(x)) * 2)
    return _flip_sign(t / (t + 2), _bits(x))


def erf(x: Instr) -> Instr:
    size = x.builder.min(4 if x.dtype is dt.float32 else 6, _abs(x))  # from there on it rounds to 1
    return copysign(_moderate_expm1(size * _polynomial(size, series.ERF, 7, 21)), x)


# Logarithms


def _normal_log_parts(x: Instr) -> tuple[Instr, Instr]:
    """A whole e and an f between -0.3 and 0.42 such that a positive normal x is (1 + f) * 2^e."""
    form = _FORMATS[x.dtype]
    root_half = int(x.dtype.numpy.type(math.sqrt(0.5)).view(form.signed.numpy))
    e = (_bits(x) - root_half) >> form.fraction
    return e.cast(dt.int32).cast(x.dtype), (_bits(x) - (e << form.fraction)).bitcast(x.dtype) - 1


def _log_parts(x: Instr) -> tuple[Instr, Instr]:
    """The same for subnormal x too."""
    b, form = x.builder, _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    e, f = _normal_log_parts(b.select(subnormal, x * 2.0**form.fraction, x))
    return b.select(subnormal, e - form.fraction, e), f


def _log_from_parts(x: Instr, e: Instr, f: Instr, *, binary: bool = False) -> Instr:
    b = x.builder
    rest = b.fma(f * f, _polynomial(f, series.LOG, 7, 20), f)
    result = b.fma(rest, math.log2(math.e), e) if binary else b.fma(e, math.log(2), rest)
    result = b.select(_is_finite(x), result, x)
    return b.select(x < 0, math.nan, b.select(x.eq(0), -math.inf, result))


def log(x: Instr) -> Instr:
    return _log_from_parts(x, *_log_parts(x))


def log2(x: Instr) -> Instr:
    """Exact for powers of two."""
    return _log_from_parts(x, *_log_parts(x), binary=True)


def log1p(x: Instr) -> Instr:
    b = x.builder
    e, f = _normal_log_parts(x + 1)
    return b.select(x.eq(0), x, _log_from_parts(x + 1, e, b.select(e.eq(0), x, f)))


# Powers


def positive_power(x: Instr, y: Instr) -> Instr:
    """x^y for an x that is normal and positive, infinite or NaN, and a finite y other than 0.

    A third of the work of `power`. The error grows with |y| and |log(result)|, to 1e-5 at the ends of
    float32's range, and there are no subnormal results.
    """
    b, bias = x.builder, _FORMATS[x.dtype].bias
    if x.dtype is dt.float32 and "positive_power" in b.target.intrinsics:
        x, y = b.unify(x, y)
        return b.pure("positive_power", x.dtype, x.lanes, (x, y))
    e, f = _normal_log_parts(x)
    log2 = b.select(x < math.inf, b.fma(f, _polynomial(f, series.LOG2, 7, 20), e), x)
    exponent = b.clamp(log2 * y, -bias, bias + 1)
    n = b.unary("rint", exponent)
    r = exponent - n
    return b.fma(r, _polynomial(r, series.EXP2, 4, 11), 1) * _two_to(n)


def _long_log(x: Instr) -> tuple[Instr, Instr]:
    """log(x) as a head and the rest, which together have about 7 bits more than the type."""
    b = x.builder
    ln2_head, ln2_tail = _ln2_parts(x)
    e, f = _log_parts(x)
    inverse = 1 / (f + 2)
    s_head = _head(f * inverse)  # 1 + f = (1 + s) / (1 - s)
    s_tail = (f - s_head * 2 - s_head * _head(f) - s_head * (f - _head(f))) * inverse
    s = s_head + s_tail
    small = b.fma(s * s * s, _polynomial(s * s, series.ATANH, 3, 7), b.fma(e, ln2_tail, s_tail * 2))
    head = _head(e * ln2_head + s_head * 2 + small)
    return head, e * ln2_head - head + s_head * 2 + small


def _float_power(x: Instr, y: Instr) -> Instr:
    b, form = x.builder, _FORMATS[x.dtype]
    size = _abs(x)
    y = b.clamp(y, -(2.0**70), 2.0**70)  # as good as infinite, and its products stay finite
    log_head, log_tail = _long_log(size)
    head, tail = _head(y) * log_head, b.fma(y - _head(y), log_head, y * log_tail)
    total = b.clamp(head + tail, form.exp_low, form.exp_high)
    inside = total.eq(head + tail)
    n, q = _exp_parts(total, b.select(inside, head, total), b.select(inside, tail, 0))
    limit = b.select(size.eq(0) ^ (y < 0), b.const(0, x.dtype), math.inf)
    regular = _is_finite(x) & size.ne(0)
    result = b.select(regular, _times_two_to(q + 1, n), limit)

    whole = b.unary("floor", y).eq(y)
    odd = whole & b.unary("floor", y * 0.5).ne(y * 0.5)
    result = b.select(odd, _flip_sign(result, _bits(x)), result)
    result = b.select(is_nan(x) | is_nan(y) | (regular & (x < 0) & ~whole), math.nan, result)
    return b.select(x.eq(1) | y.eq(0), 1, result)


def _integer_power(x: Instr, y: Instr) -> Instr:
    """Wraps. A negative power truncates, so it is 0 unless x is 1 or -1."""
    b = x.builder
    exponent = y.cast(dt.integer(y.dtype.size, signed=False))
    result, square, rest = b.var(b.const(1, x.dtype, x.lanes)), b.var(x), b.var(exponent)
    with b.loop(0, b.select(_highest_lane(exponent) < 32, 5, y.dtype.bits)):
        product, factor, bits = result.get(), square.get(), rest.get()
        result.set(b.select((bits & 1).ne(0), product * factor, product))
        square.set(factor * factor)
        rest.set(bits >> 1)
    return b.select((y < 0) & x.ne(1) & x.ne(-1), 0, result.get())


def power(x: Instr, y: Instr) -> Instr:
    return _float_power(x, y) if x.dtype.is_float else _integer_power(*x.builder.unify(x, y))


def fmod(x: Instr, y: Instr) -> Instr:
    """Exact, by long division of the mantissas. It takes longer for larger quotients."""
    b = x.builder
    x, y = b.unify(x, y)
    (dividend, x_exponent), (divisor, y_exponent) = _whole_mantissa(x), _whole_mantissa(y)
    invalid = divisor.eq(0) | ~_is_finite(x) | is_nan(y)
    divisor = b.max(divisor, 1)
    distance = b.select(invalid, 0, b.max(x_exponent - y_exponent, 0)).cast(divisor.dtype)
    room = x.dtype.bits - _FORMATS[x.dtype].fraction - 1
    rest, to_go = b.var(b.binary("rem", dividend, divisor)), b.var(distance)
    with b.loop(0, _highest_lane(distance).cast(b.index), room):
        step = b.min(to_go.get(), room)
        rest.set(b.binary("rem", rest.get() << step, divisor))
        to_go.set(to_go.get() - step)
    size = _times_two_to(rest.get().cast(x.dtype), y_exponent.cast(x.dtype))
    return b.select(invalid, math.nan, b.select(x_exponent < y_exponent, x, _flip_sign(size, _bits(x))))


# Trigonometry


def _high_word(a: Instr, b: Instr) -> Instr:
    """Of the product of two unsigned words."""
    half = a.dtype.bits // 2
    mask = (1 << half) - 1
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    other = (a & mask) * (b >> half) + (middle & mask)
    return (a >> half) * (b >> half) + (middle >> half) + (other >> half)


def _turns(x: Instr) -> tuple[Instr, Instr]:
    """The first two words after the point of |x| / (2 pi), for |x| from 0.5 on.

    The exponent selects three words of 1 / (2 pi): earlier ones give whole turns, later ones too little.
    """
    b, form, width = x.builder, _FORMATS[x.dtype], x.dtype.bits
    mantissa, exponent = _whole_mantissa(x)
    position = b.max(exponent + width, 0).cast(form.unsigned)  # the table starts one word before the point
    first, shift = position >> (width.bit_length() - 1), position & (width - 1)
    starts = (form.bias - form.fraction) // width + 2
    digits = (starts + 2) * width
    table = (1 << (2 * digits + 31)) // series.scaled_pi(digits + 32)

    def word(offset: int) -> Instr:
        result = b.const(0, form.unsigned)
        for start in range(starts):
            result = b.select(first.eq(start), table >> (digits - (start + offset) * width), result)
        return result

    high, middle, low = ((word(i) << shift) | (word(i + 1) >> 1 >> (width - 1 - shift)) for i in range(3))
    second = mantissa * middle + _high_word(mantissa, low)
    carry = (second < mantissa * middle).cast(form.unsigned)
    return mantissa * high + _high_word(mantissa, middle) + carry, second


def _sine(x: Instr, quarters: int) -> Instr:
    """sin(|x| + quarters * pi / 2)."""
    b, form, width = x.builder, _FORMATS[x.dtype], x.dtype.bits
    first, second = _turns(x)
    offset = (first << 2).cast(form.signed) >> 2  # from the nearest quarter turn
    sign = offset >> (width - 1)
    distance = b.fma(
        (second ^ sign.cast(form.unsigned)).cast(x.dtype), 2.0**-width, (offset ^ sign).cast(x.dtype)
    )
    small = _abs(x) < math.pi / 4
    r = b.select(small, _abs(x), _flip_sign(distance * (math.tau * 2.0**-width), sign))
    quadrant = b.select(small, 0, first.cast(form.signed) - offset) + (quarters << (width - 2))
    sine = b.fma(r * r * r, _polynomial(r * r, series.SIN, 2, 6), r)
    cosine = b.fma(r * r, _polynomial(r * r, series.COS, 3, 6), 1)
    result = _flip_sign(b.select(quadrant << 1 < 0, cosine, sine), quadrant)
    return b.select(_is_finite(x), result, math.nan)


def sin(x: Instr) -> Instr:
    return _flip_sign(_sine(x, 0), _bits(x))


def cos(x: Instr) -> Instr:
    return _sine(x, 1)


def atan2(y: Instr, x: Instr) -> Instr:
    b = y.builder
    rise, run = _abs(y), _abs(x)
    # Two zeros and two infinities have an angle too.
    t = b.select(rise.eq(run), (rise > 0).cast(y.dtype), b.min(rise, run) / b.max(rise, run))
    angle = b.fma(t * t * t, _polynomial(t * t, series.ATAN, 7, 19), t)
    angle = b.select(run < rise, math.pi / 2 - angle, angle)
    angle = b.select(_bits(x) < 0, math.pi - angle, angle)
    return b.select(is_nan(x) | is_nan(y), math.nan, _flip_sign(angle, _bits(y)))


# Targets without float64


def ratio_bits(dividend: Instr, divisor: Instr) -> Instr:
    """The uint64 bits of the float64 nearest to an int64 over a positive one. A divisor of 0 gives NaN."""
    b = dividend.builder
    dividend, divisor = b.unify(dividend, divisor)

    def normalized(number: Instr) -> tuple[Instr, Instr]:
        """Shifted until it reaches bit 62, and by how much."""
        number, shifted = number.cast(dt.uint64), b.const(0, dt.uint64)
        for step in (32, 16, 8, 4, 2, 1):
            fits = number < 1 << (63 - step)
            number, shifted = b.select(fits, number << step, number), b.select(fits, shifted + step, shifted)
        return number, shifted

    (top, top_shift), (bottom, bottom_shift) = normalized(b.max(dividend, -dividend)), normalized(divisor)
    below = (top < bottom).cast(dt.uint64)
    rest, quotient = b.var(top << below), b.var(b.const(0, dt.uint64, top.lanes))
    with b.loop(0, 54):  # a mantissa and one more bit to round by
        left = rest.get()
        quotient.set((quotient.get() << 1) | (left >= bottom).cast(dt.uint64))
        rest.set(b.select(left >= bottom, left - bottom, left) << 1)
    digits = quotient.get()
    mantissa = (digits + (((digits >> 1) & 1) | rest.get().ne(0).cast(dt.uint64))) >> 1
    bits = ((bottom_shift - top_shift - below + 1022) << 52) + mantissa
    bits = b.select(dividend.eq(0), 0, bits | (dividend.cast(dt.uint64) & (1 << 63)))
    return b.select(divisor.eq(0), 0x7FF8 << 48, bits)
