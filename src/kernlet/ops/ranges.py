"""Operators that make tensors out of counting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Expr, Size
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import axis_of, size, tensor
from kernlet.ops.padding import filling
from kernlet.ops.registry import operator
from kernlet.ops.shapes import shape_of


@operator()
def arange(start: Any, stop: Any = None, step: Any = 1, *, dtype: Any = None) -> Value:
    """The numbers from `start` up to but not including `stop`, `step` apart; alone, `start` is the stop."""
    start, stop = (0, start) if stop is None else (start, stop)
    given = (start, stop, step)
    finite = all(isinstance(n, Expr) or (isinstance(n, Real) and math.isfinite(n)) for n in given)
    require(finite and step != 0, "got {}, expected a finite start and stop, and a step other than 0", given)
    if all(isinstance(number, Integral | Expr) for number in given):
        start, stop, step = (size("a bound", number) for number in given)
        sign = 1 - 2 * sizes.less(step, 0)
        count = sizes.ceil_div(sign * (stop - start), sign * step)
        result = dt.parse("int64" if dtype is None else dtype)
        wide = dt.int64 if result.size == 8 or result.is_float else dt.int32
    else:
        require(
            not any(isinstance(n, Expr) for n in given), "got {}, expected whole numbers beside a size", given
        )
        count = math.ceil((stop - start) / step)
        result = dt.parse("float64" if dtype is None else dtype)
        wide = dt.float64 if result is dt.float64 else dt.float32
    return p.cast(p.cast(p.iota(sizes.maximum(count, 0)), wide) * step + start, result)


@operator()
def one_hot(indices: Value, depth: Size, axis: int = -1, *, dtype: Any = "float32") -> Value:
    """Adds an axis of `depth` zeros with a 1 at each index. An index outside 0 to depth - 1 gives no 1."""
    indices, depth = tensor(indices), size("depth", depth)
    require(indices.dtype.is_integer, "got {} indices, expected integers", indices.dtype)
    require(sizes.less(-1, depth), "got depth={}, expected 0 or more", depth)
    axis, common = axis_of(axis, indices.rank + 1), dt.int64 if indices.dtype.size == 8 else dt.int32
    spread = p.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    hot = p.apply("equal", p.cast(spread, common), p.cast(p.iota(depth, axis, spread.rank), common))
    return p.cast(hot, dt.parse(dtype))


@operator()
def full(shape: Sequence[Size] | Size, value: float, *, dtype: Any = "float32") -> Value:
    """A tensor in which every element is `value`."""
    return p.expand(filling(value, p.literal(0, dt.parse(dtype))), shape_of("shape", shape))
