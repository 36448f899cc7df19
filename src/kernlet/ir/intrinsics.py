"""Operations that some machines have as one instruction, each with a portable expansion.

A back end that lists one in `Target.intrinsics` meets it as an Instr of that name.
"""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.ir.nodes import Instr


def _native(name: str, dtype: dt.DType, *args: Instr) -> Instr | None:
    b = args[0].builder
    return b.pure(name, dtype, args[0].lanes, args) if name in b.target.intrinsics else None


def dot_name(left: dt.DType, right: dt.DType) -> str:
    return f"dot_{left}_{right}"


def matrix_name(left: dt.DType, right: dt.DType) -> str:
    return f"matrix_{left}_{right}"


def dot(total: Instr, left: Instr, right: Instr, left_type: dt.DType, right_type: dt.DType) -> Instr:
    """Adds to each lane the dot product of two int32 words that pack 8- or 16-bit numbers.

    Integers sum exactly in int32. Halves sum in float32, in any order, and subnormal ones may count as 0.
    """
    b = total.builder
    left, right = b.unify(left, right, lanes=total.lanes)
    total = b.value(total, lanes=left.lanes)
    if (native := _native(dot_name(left_type, right_type), total.dtype, total, left, right)) is not None:
        return native

    def field(word: Instr, dtype: dt.DType, start: int) -> Instr:
        if dtype.is_half:
            return widen_half((word >> start).cast(dt.uint16), dtype)
        if dtype.is_signed:
            return (word << (32 - dtype.bits - start)) >> (32 - dtype.bits)
        return (word >> start) & dtype.highest

    for start in range(0, 32, left_type.bits):
        total = b.fma(field(left, left_type, start), field(right, right_type, start), total)
    return total


def pair_sums(left: Instr, right: Instr) -> Instr:
    """Of words of uint8 and of int8, a word of two int16: the sums of neighbouring products, if they fit."""
    left, right = right.builder.unify(left, right)
    if (native := _native("pair_sums", dt.int32, left, right)) is not None:
        return native
    zero = right.builder.const(0, dt.int32, right.lanes)
    low, high = (dot(zero, left & mask, right, dt.uint8, dt.int8) for mask in (0xFFFF, -0x10000))
    return low & 0xFFFF | high << 16


def multiply_add_int16(total: Instr, left: Instr, right: Instr) -> Instr:
    """Adds to each int32 lane the product of two int16."""
    left, right = total.builder.unify(left, right, lanes=total.lanes)
    native = _native("multiply_add_int16", dt.int32, total, left, right)
    return total + left.cast(dt.int32) * right.cast(dt.int32) if native is None else native


def matrix(total: Instr, rows: Instr, columns: Instr, left_type: dt.DType, right_type: dt.DType) -> Instr:
    """Adds to a 2x2 matrix, in four lanes, the dot products of two int64 words with two others."""
    b = total.builder
    if (native := _native(matrix_name(left_type, right_type), total.dtype, total, rows, columns)) is not None:
        return native
    for start in (0, 32):
        left, right = ((words >> start).cast(dt.int32) for words in (rows, columns))
        total = dot(total, b.shuffle([left], (0, 0, 1, 1)), b.join([right, right]), left_type, right_type)
    return total


def pack(x: Instr) -> Instr:
    """The int32 words that hold these 8- or 16-bit lanes in memory. Only on a GPU."""
    return x.builder.pure("pack", dt.int32, x.lanes * x.dtype.size // 4, (x,))


def shift_pair(low: Instr, high: Instr, count: Instr) -> Instr:
    """The 32 bits from bit `count` on of two uint32 words, the low one first. The count is below 32."""
    if (native := _native("shift_pair", dt.uint32, low, high, count)) is not None:
        return native
    return low >> count | (high << 1) << (31 - count)


def larger(x: Instr, y: Instr) -> Instr:
    """The `max` of two int32 that are not negative, which needs no guard against NVIDIA's lost signs."""
    native = _native("larger", dt.int32, x, y)
    return x.builder.max(x, y) if native is None else native


def settled(x: Instr) -> Instr:
    """x, computed before any later load. Else a compiler may hoist so many loads that its registers spill."""
    b = x.builder
    return (
        b.emit("settled", x.dtype, x.lanes, (x,))
        if "settled" in b.target.intrinsics and x.dtype.size == 4
        else x
    )


def is_nan(x: Instr) -> Instr:
    if (native := _native("is_nan", dt.bool_, x)) is not None:
        return native
    # By the bits, since a shader compiler may assume that x == x.
    integer = dt.integer(x.dtype.size, signed=True)
    infinity = 0x7F800000 if x.dtype is dt.float32 else 0x7FF << 52
    return (x.bitcast(integer) & integer.highest) > infinity


def extreme_or_nan(op: str, a: Instr, other: Instr) -> Instr | None:
    """The min or max of float32, NaN if either is, and either zero for both. None unless that is native."""
    return _native(f"{op}_or_nan", dt.float32, *a.builder.unify(a, other)) if a.dtype is dt.float32 else None


def rough_quotient(a: Instr, divisor: Instr) -> Instr:
    """Of float32, within two ulps, for a divisor that is normal and has a normal reciprocal."""
    native = _native("rough_quotient", dt.float32, a, divisor)
    return a / divisor if native is None else native


def round_to_int(x: Instr) -> Instr:
    """The nearest int32, ties to even, of a float32 that is in range."""
    native = _native("round_to_int", dt.int32, x)
    return x.builder.unary("rint", x).cast(dt.int32) if native is None else native


def narrow(x: Instr, dtype: dt.DType) -> Instr:
    """An int32 that is known to fit the 8- or 16-bit `dtype`: x86 packs those faster than it truncates."""
    native = _native("narrow", dtype, x)
    return x.cast(dtype) if native is None else native


def narrow_saturating(x: Instr, dtype: dt.DType) -> Instr:
    """An int32 to the nearest value of an 8- or 16-bit type."""
    native = _native("narrow_saturating", dtype, x)
    return x.builder.clamp(x, dtype.lowest, dtype.highest).cast(dtype) if native is None else native


def add_saturating(x: Instr, y: Instr) -> Instr:
    b = x.builder
    x, y = b.unify(x, y)
    if (native := _native("add_saturating", x.dtype, x, y)) is not None:
        return native
    if not x.dtype.is_signed:
        return x + b.min(y, ~x)
    return x + b.clamp(y, x.dtype.lowest - b.min(x, 0), x.dtype.highest - b.max(x, 0))


def subtract_saturating(x: Instr, y: Instr) -> Instr:
    b = x.builder
    x, y = b.unify(x, y)
    if (native := _native("subtract_saturating", x.dtype, x, y)) is not None:
        return native
    if not x.dtype.is_signed:
        return x - b.min(x, y)
    return x - b.clamp(y, b.max(x, -1) - x.dtype.highest, b.min(x, -1) - x.dtype.lowest)


def widen_half(bits: Instr, half: dt.DType) -> Instr:
    """The float32 that the uint16 bits of a float16 or bfloat16 stand for."""
    if (native := _native(f"widen_{half}", dt.float32, bits)) is not None:
        return native
    b = bits.builder
    word = bits.cast(dt.int32)
    if half is dt.bfloat16:
        return (word << 16).bitcast(dt.float32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + b.select(magnitude >= 0x7C00, b.const(224 << 23, dt.int32), 112 << 23)
    subnormal = (magnitude.cast(dt.float32) * 2.0**-24).bitcast(dt.int32)
    return (b.select(magnitude < 0x400, subnormal, normal) | ((word & 0x8000) << 16)).bitcast(dt.float32)


def round_operand(x: Instr, half: dt.DType) -> Instr:
    """`round_to_half`, except that a subnormal number may become 0, as it would in a `dot`."""
    native = _native(f"round_operand_{half}", dt.uint16, x)
    return round_to_half(x, half) if native is None else native


def round_to_half(x: Instr, half: dt.DType) -> Instr:
    """The uint16 bits of the float16 or bfloat16 nearest to a float32, ties to even."""
    if (native := _native(f"round_to_{half}", dt.uint16, x)) is not None:
        return native
    b = x.builder
    word = x.bitcast(dt.int32)
    magnitude = word & 0x7FFFFFFF
    if half is dt.bfloat16:
        rounded, nan = (magnitude + 0x7FFF + ((magnitude >> 16) & 1)) >> 16, 0x7FC0
    else:
        normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
        is_small = magnitude < (113 << 23)
        subnormal = round_to_int(b.select(is_small, magnitude, 0).bitcast(dt.float32) * 2.0**24)
        rounded, nan = b.select(is_small, subnormal, b.min(normal, 0x7C00)), 0x7E00
    return (b.select(magnitude > 0x7F800000, nan, rounded) | ((word >> 16) & 0x8000)).cast(dt.uint16)
