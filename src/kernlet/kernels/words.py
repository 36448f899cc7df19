"""Contractions multiply words: one float or wide integer, or as many narrow numbers as a lane takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir import intrinsics
from kernlet.ir.nodes import Instr
from kernlet.ir.target import Target


class Words(NamedTuple):
    x_type: dt.DType
    w_type: dt.DType
    size: int = 4  # bytes that narrow elements fill: 2 for widening instructions, 8 for those on 2x2 matrices
    summed: int = 0  # words of bytes whose products are first added in 16 bits, as the weights must allow

    @staticmethod
    def on(target: Target, x_type: dt.DType, w_type: dt.DType) -> Words:
        widens = x_type is dt.int16 and "multiply_add_int16" in target.intrinsics
        return Words(x_type, w_type, 2 if widens else 4)

    @property
    def depth(self) -> int:
        """Elements in a word."""
        return max(self.size // self.x_type.size, 1)

    @property
    def dtype(self) -> dt.DType:
        """Of a word."""
        return dt.integer(self.size, signed=True) if self.x_type.size < 4 else self.x_type

    @property
    def sum_type(self) -> dt.DType:
        return dt.sum_type(self.x_type)

    @property
    def rows(self) -> int:
        """Pixels, and words of x, that one instruction takes."""
        return 2 if self.size == 8 else 1

    def multiply_add(self, total: Instr, x: Instr, w: Instr) -> Instr:
        if self.x_type.size >= 4:
            return total.builder.fma(x, w, total)
        if self.size == 2:
            return intrinsics.multiply_add_int16(total, x, w)
        product = intrinsics.matrix if self.rows > 1 else intrinsics.dot
        return product(total, x, w, self.x_type, self.w_type)

    def add_products(self, total: Instr, xs: Sequence[Instr], ws: Sequence[Instr]) -> Instr:
        """`multiply_add` for one word, or for up to `summed`."""
        if not self.summed:
            return self.multiply_add(total, *xs, *ws)
        first, *others = (retyped(sums, dt.int16) for sums in map(intrinsics.pair_sums, xs, ws))
        pairs, ones = retyped(sum(others, first), dt.int32), total.builder.const(0x10001, dt.int32)
        return intrinsics.dot(total, pairs, ones, dt.int16, dt.int16)


def retyped(x: Instr, dtype: dt.DType) -> Instr:
    """The same bits in wider or narrower lanes. Only on a CPU."""
    return x.builder.pure("bitcast", dtype, x.lanes * x.dtype.size // dtype.size, (x,))


def split_axis(x: Value, axis: int, inner: Size) -> Value:
    """Pads an axis with zeros to a multiple of `inner`, and makes it two."""
    axis %= x.rank
    outer = sizes.ceil_div(x.shape[axis], inner)
    padding = [(0, outer * inner - size if i == axis else 0) for i, size in enumerate(x.shape)]
    padded = p.pad(x, padding, p.literal(0, x.dtype))
    return p.reshape(padded, (*x.shape[:axis], outer, inner, *x.shape[axis + 1 :]))


def permute_last(x: Value, order: tuple[int, ...]) -> Value:
    leading = x.rank - len(order)
    return p.transpose(x, (*range(leading), *(leading + axis for axis in order)))
