"""Determinants of small matrices."""

from __future__ import annotations

from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.graph import primitives as p
from kernlet.graph.loops import Loop
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.indexing import index
from kernlet.ops.operands import stored, tensor
from kernlet.ops.promotion import real_floats
from kernlet.ops.registry import operator

_LARGEST = 256  # each step keeps a matrix


@operator(static=("x",))
def det(x: Value) -> Value:
    """The determinant of each matrix of x[..., N, N], by elimination with pivoting. N is at most 256."""
    numbers = real_floats(x)
    require(x.rank > 1 and sizes.equal(*x.shape[-2:]), "got the shape {}, expected square matrices", x.shape)
    count, side = sizes.product(x.shape[:-2]), x.shape[-1]
    if not sizes.at_most(side, _LARGEST):
        raise UnsupportedError(f"got matrices of size {side}, expected a fixed size of at most {_LARGEST}")
    if side == 0:
        return stored(p.full(x.shape[:-2], 1, numbers.dtype), tensor(x))
    loop = Loop(side, [p.reshape(numbers, (count, side, side)), p.full((count, 1, 1), 1, numbers.dtype)], [])
    (matrix, product), rows, step = loop.states, p.iota(side, 1, 3), sizes.STEP
    chosen = p.reduce(
        "argmax", p.where(rows < step, -1, p.apply("abs", p.slice_axis(matrix, 2, step, 1))), [1]
    )
    pivot_row = p.gather(matrix, [0, chosen, 2], (count, 1, side))
    pivot = p.slice_axis(pivot_row, 2, step, 1)
    loop.advance(1, product * p.where(chosen > step, -pivot, pivot))
    # The step's own row takes the pivot row's place. Rows up to the step are not read again.
    swapped = p.where(p.apply("equal", rows, chosen), p.slice_axis(matrix, 1, step, 1), matrix)
    factors = p.slice_axis(swapped, 2, step, 1) / p.where(p.apply("equal", pivot, 0), 1, pivot)
    loop.advance(0, swapped - factors * pivot_row)
    return stored(p.reshape(index(loop.finish()[1], -1), x.shape[:-2]), tensor(x))
