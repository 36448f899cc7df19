"""Reductions of 8- and 16-bit elements, which leave a GPU only a few instructions for each."""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.ir import intrinsics
from kernlet.ir.nodes import Instr
from kernlet.kernels.terms import Term

ORDER_BITS = 15  # of a key, below its rank


def source_of(body: Term) -> Term:
    """What it casts, or itself."""
    return body.args[0] if body.op == "apply" and body.attr == "cast" else body


def sums_in_words(body: Term, lanes: int) -> bool:
    source = source_of(body)
    is_narrow = source.is_plain_load and source.dtype.is_integer and source.dtype.size < 4
    return is_narrow and body.dtype is dt.int32 and lanes >= 4


def word_sums(values: Instr, skipped: Instr) -> Instr:
    """The sum of each word of narrow integers, without the first lanes."""
    b, dtype = values.builder, values.dtype
    words = intrinsics.pack(values)
    ones = b.const(sum(1 << bit for bit in range(0, 32, dtype.bits)), dt.int32)
    bits = skipped * dtype.bits - b.iota(words.lanes) * 32
    if intrinsics.dot_name(dtype, dtype) in b.target.intrinsics:
        factors = b.select(bits < 32, ones << b.clamp(bits, 0, 31), 0)
        return intrinsics.dot(b.const(0, dt.int32), words, factors, dtype, dtype)
    words = b.select(bits < 32, words & b.const(-1, dt.int32) << b.clamp(bits, 0, 31), 0)
    if dtype is not dt.uint8:
        return intrinsics.dot(b.const(0, dt.int32), words, ones, dtype, dtype)
    pairs = (words & 0xFF00FF) + (words >> 8 & 0xFF00FF)
    return pairs * 0x10001 >> 16


def lanes_by_dots(values: Instr, counts: Instr | None) -> Instr:
    """Narrow integers as int32, or 0 unless they count: a dot product widens and masks a lane at once."""
    b, dtype, lanes = values.builder, values.dtype, range(values.lanes)
    words = b.shuffle([intrinsics.pack(values)], [lane * dtype.size // 4 for lane in lanes])
    factors = b.const([1 << lane * dtype.bits % 32 for lane in lanes], dt.int32)
    factors = factors if counts is None else b.select(counts, factors, 0)
    return intrinsics.dot(b.const(0, dt.int32), words, factors, dtype, dtype)


def ranked(body: Term) -> Term | None:
    """The narrow numbers whose order is the body's."""
    source = source_of(body)
    if source.dtype.is_half and body.dtype is dt.float32:
        return source
    return body if body.dtype.is_integer and body.dtype.size < 4 else None


def keys(values: Instr, dtype: dt.DType, op: str, order: Instr) -> Instr:
    """Numbers that are largest for the best value, and among equal ones for the first in `order`."""
    b = values.builder
    if dtype.is_half:
        bits = values.cast(dt.int32)
        magnitude = bits & 0x7FFF
        is_better = bits < 0x8000 if op == "max" else bits >= 0x8000
        rank = b.select(is_better, 0x8000 + magnitude, 0x8000 - magnitude)
        rank = b.select(magnitude > (0x7C00 if dtype is dt.float16 else 0x7F80), 0xFFFF, rank)
    else:
        rank = values.cast(dt.int32) - dtype.lowest if op == "max" else dtype.highest - values.cast(dt.int32)
    return rank * (1 << ORDER_BITS) + ((1 << ORDER_BITS) - 1 - order)


def from_keys(best: Instr, dtype: dt.DType, op: str) -> tuple[Instr, Instr]:
    """Numbers of `dtype` that compare as the values did, and the orders."""
    rank, order = best >> ORDER_BITS, ~best & (1 << ORDER_BITS) - 1
    lowest, highest = (dtype.lowest, dtype.highest) if dtype.is_integer else (0, 0)
    return (rank + lowest if op == "max" else highest - rank).cast(dtype), order
