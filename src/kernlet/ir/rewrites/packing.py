"""Scalars as the little-endian 32-bit words that hold them in memory, and back."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from kernlet.core import dtypes as dt
from kernlet.ir.builder import number
from kernlet.ir.nodes import Instr


def pack(values: Sequence[Instr]) -> Instr:
    """A uint32 vector. Narrow values that do not fill a word lie at its low end."""
    b, dtype = values[0].builder, values[0].dtype
    bits = [value.bitcast(dt.integer(dtype.size, signed=False)) for value in values]
    if dtype.size == 8:
        return b.join([(value >> shift).cast(dt.uint32) for value in bits for shift in (0, 32)])
    fields = [value.cast(dt.uint32) << (lane * dtype.bits % 32) for lane, value in enumerate(bits)]
    per_word = 4 // dtype.size
    starts = range(0, len(fields), per_word)
    return b.join([functools.reduce(operator.or_, fields[start : start + per_word]) for start in starts])


def rounded_pair(word: Instr) -> tuple[Instr, Instr] | None:
    """The roundings to half precision that `pack` made it of, which one instruction can do and join."""
    if word.op != "or" or word.args[1].op != "shl":
        return None
    low, (high, shift) = word.args[0], word.args[1].args
    is_pair = (
        low.op == high.op and low.op in ("round_to_float16", "round_to_bfloat16") and number(shift) == 16
    )
    return (low, high) if is_pair else None


def unpacked_half(field: Instr) -> tuple[Instr, int]:
    """A word whose lower (0) or upper (1) 16 bits are those of the field."""
    if field.op == "and" and number(field.args[1]) == 0xFFFF:
        field = field.args[0]
    return (field.args[0], 1) if field.op == "shr" and number(field.args[1]) == 16 else (field, 0)


def unpack(words: Instr, dtype: dt.DType) -> list[Instr]:
    """All the scalars that a uint32 vector holds."""
    parts = [words[lane] for lane in range(words.lanes)]
    if dtype.size == 8:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [(low.cast(dt.uint64) | high.cast(dt.uint64) << 32).bitcast(dtype) for low, high in pairs]
    if dtype.size == 4:
        return [word.bitcast(dtype) for word in parts]
    return [(word >> shift).cast(dtype) for word in parts for shift in range(0, 32, dtype.bits)]
