"""Sorting. It is stable, and NaN counts as larger than any number."""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph import ordered
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import axis_of, real, size, tensor
from kernlet.ops.registry import operator
from kernlet.ops.shapes import channel_axis, moved


def _order(x: Value, axis: int, count: Size, descending: bool) -> Value:
    """The int32 positions of the first `count` elements along an axis, once sorted."""
    keys = real(x) if x.dtype.is_half or channel_axis(x) == axis else x
    keys = p.cast(keys, dt.uint8) if keys.dtype is dt.bool_ else keys
    keys = p.transpose(keys, [*range(axis), *range(axis + 1, x.rank), axis])
    *others, length = keys.shape
    order = ordered.sort(p.reshape(keys, (sizes.product(others), length)), count, descending)
    return p.transpose(
        p.reshape(order, (*others, count)), [*range(axis), x.rank - 1, *range(axis, x.rank - 1)]
    )


def _in_order(x: Value, order: Value, axis: int) -> Value:
    return moved(p.gather(x, [*range(axis), order, *range(axis + 1, x.rank)], order.shape), x, [axis])


@operator()
def argsort(x: Value, axis: int = -1, *, descending: bool = False) -> Value:
    """The int64 indices that would sort an axis. Equal elements keep their order."""
    x = tensor(x)
    axis = axis_of(axis, x.rank)
    return p.cast(_order(x, axis, x.shape[axis], descending), dt.int64)


@operator()
def sort(x: Value, axis: int = -1, *, descending: bool = False) -> Value:
    """The elements in order along an axis. NaN counts as the largest."""
    x = tensor(x)
    axis = axis_of(axis, x.rank)
    return _in_order(x, _order(x, axis, x.shape[axis], descending), axis)


@operator()
def top_k(x: Value, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """The k largest (or smallest) elements along an axis, best first, and their int64 indices.

    Of equal elements, the earlier one wins.
    """
    x, k = tensor(x), size("k", k)
    axis = axis_of(axis, x.rank)
    within = sizes.less(-1, k) * sizes.less(k, x.shape[axis] + 1)
    require(within, "got k={} for an axis of size {}, expected 0 up to that size", k, x.shape[axis])
    order = _order(x, axis, k, largest)
    return _in_order(x, order, axis), p.cast(order, dt.int64)
