"""Contractions multiply words: one float or wide integer, or the two or four narrow integers that fill 32 bits."""

from __future__ import annotations

from typing import NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir import intrinsics
from kernlet.ir.nodes import Instr


class Words(NamedTuple):
    x_type: dt.DType
    w_type: dt.DType

    @property
    def depth(self) -> int:
        """Elements in a word."""
        return max(4 // self.x_type.size, 1)

    @property
    def dtype(self) -> dt.DType:
        """Of a word, and of the sum."""
        return dt.int32 if self.depth > 1 else self.x_type

    def multiply_add(self, total: Instr, x: Instr, w: Instr) -> Instr:
        if self.depth == 1:
            return total.builder.fma(x, w, total)
        return intrinsics.dot(total, x, w, self.x_type, self.w_type)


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
