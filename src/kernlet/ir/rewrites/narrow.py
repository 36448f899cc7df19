"""Holds 8- and 16-bit integers in 32 bits, extended by their sign. Follows `SplitVectors`.

Narrow types remain only in loads and stores, and in the casts beside those.
"""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.ir.nodes import Instr
from kernlet.ir.rewrites.replay import Rewrite

_MAY_OVERFLOW = ("add", "sub", "mul", "neg", "not", "shl")
_SATURATING = {"add_saturating": "add", "subtract_saturating": "sub"}


def _is_narrow(dtype: dt.DType) -> bool:
    return dtype.is_integer and dtype.size < 4


def _holder(dtype: dt.DType) -> dt.DType:
    return dt.integer(4, dtype.is_signed) if _is_narrow(dtype) else dtype


def _wrap(value: Instr, dtype: dt.DType) -> Instr:
    spare = 32 - dtype.bits
    return (value << spare) >> spare if dtype.is_signed else value & dtype.highest


class WidenNarrowIntegers(Rewrite):
    def concerns(self, instr: Instr) -> bool:
        return _is_narrow(instr.dtype)

    def constant(self, instr: Instr) -> Instr:
        return self.b.const(instr.attr, _holder(instr.dtype), instr.lanes)

    def replace(self, instr: Instr, *args: Instr) -> Instr:
        op, dtype, holder = instr.op, instr.dtype, _holder(instr.dtype)
        if op == "load":
            return self.copy(instr, *args).cast(holder)
        if op == "store":
            return self.copy(instr, args[0], args[1].cast(dtype))
        if op in _SATURATING:
            exact = self.b.binary(_SATURATING[op], *(arg.cast(dt.int32) for arg in args))
            return self.b.clamp(exact, dtype.lowest, dtype.highest).cast(holder)
        if op in ("cast", "bitcast"):
            source = instr.args[0].dtype
            fits = source.is_float or (dtype.lowest <= source.lowest and source.highest <= dtype.highest)
            return args[0].cast(holder) if fits else _wrap(args[0].cast(holder), dtype)
        result = self.copy(instr, *args, dtype=holder)
        return _wrap(result, dtype) if op in _MAY_OVERFLOW else result
