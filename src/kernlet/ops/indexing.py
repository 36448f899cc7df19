"""Operators that pick elements by position."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Expr, Size
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require, subject
from kernlet.graph.value import VIEWS, Value
from kernlet.ops.operands import Operand, axes_of, axis_of, size, tensor, whole
from kernlet.ops.registry import operator
from kernlet.ops.shapes import expand_dims, flatten, moved, sliced, squeeze, taken

_ENDLESS = 2**31 - 1  # model files write "to the end" as the largest int32 or int64
_OUT_OF_RANGE = "got the index {} for an axis of size {}, expected at least minus that size, and less than it"


def from_start(position: Size, length: Size) -> Size:
    """Negative positions count from the end."""
    return position + sizes.less(position, 0) * length


def _span(start: Any, stop: Any, step: int, length: Size) -> tuple[Size, Size]:
    """The first position and the count of Python's `start:stop:step`."""
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def resolved(position: Any, default: Size) -> Size:
        if position is None:
            return default
        position = size("a slice's bound", position)
        if isinstance(length, Expr) and isinstance(position, int) and abs(position) >= _ENDLESS:
            return high if position > 0 else low
        return from_start(position, length)

    # Each end is clamped on one side only, which keeps the count simple; the other side makes it 0.
    if step > 0:
        first = sizes.maximum(resolved(start, low), low)
        distance = sizes.minimum(resolved(stop, high), high) - first
    else:
        first = sizes.minimum(resolved(start, high), high)
        distance = first - sizes.maximum(resolved(stop, low), low)
    count = sizes.maximum(sizes.ceil_div(distance, abs(step)), 0)
    return (0 if count == 0 else first), count


def _slice_axis(x: Value, axis: int, start: Any, stop: Any, step: Any) -> Value:
    step = 1 if step is None else whole("step", step)
    require(step != 0, "got a step of 0, expected a positive or negative one")
    first, count = _span(start, stop, step, x.shape[axis])
    return sliced(x, axis, first, count, step if count != 1 else 1)


def _require_within(position: Size, length: Size) -> None:
    require(sizes.less(position, length), _OUT_OF_RANGE, position, length)
    require(sizes.less(-length - 1, position), _OUT_OF_RANGE, position, length)


def _select(x: Value, axis: int, position: Size) -> Value:
    _require_within(position, x.shape[axis])
    return squeeze(sliced(x, axis, from_start(position, x.shape[axis]), 1), axis)


@operator()
def slice(
    x: Value,
    starts: Sequence[Size | None],
    stops: Sequence[Size | None],
    steps: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Value:
    """Takes `start:stop:step`, by Python's rules, on each of `axes` (the leading ones by default)."""
    x = tensor(x)
    lists = [starts, stops, *(given for given in (steps, axes) if given is not None)]
    alike = all(isinstance(given, Sequence) and len(given) == len(starts) for given in lists)
    require(alike, "got {}, expected equally long lists of starts, stops, steps and axes", lists)
    for entry, axis in enumerate(axes_of(range(len(starts)) if axes is None else axes, x.rank)):
        x = _slice_axis(x, axis, starts[entry], stops[entry], 1 if steps is None else steps[entry])
    return x


def index(x: Value, key: Any) -> Value:
    """`x[key]`, for whole numbers, slices, None and an ellipsis."""
    with subject("index"):
        items = list(key) if isinstance(key, tuple) else [key]
        ellipses = sum(item is ... for item in items)
        skipped = x.rank - sum(item is not None and item is not ... for item in items)
        message = "got {!r} for the shape {}, expected at most one index for each axis, and one ellipsis"
        require(ellipses <= 1 and skipped >= 0, message, key, x.shape)
        axis = 0
        for item in items:
            if item is ...:
                axis += skipped
            elif item is None:
                x, axis = expand_dims(x, axis), axis + 1
            elif isinstance(item, builtins.slice):
                x, axis = _slice_axis(x, axis, item.start, item.stop, item.step), axis + 1
            else:
                basic = isinstance(item, Expr) or (
                    hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0
                )
                message = (
                    "got {!r}, expected whole numbers, slices, None or ...; `take` reads lists of indices"
                )
                require(basic and not isinstance(item, bool), message, item)
                x = _select(x, axis, size("index", item))
        return x


def _indices(indices: Operand) -> Value:
    indices = tensor(indices)
    plain = indices.dtype.is_integer and indices.quant is None
    require(plain, "got {} indices, expected plain integers", indices.dtype)
    return indices


def _are_picked_from_valid_ones(indices: Value, length: Size) -> bool:
    """As a transformer's positions are, which it cuts from a constant."""
    while indices.op in (*VIEWS, "gather") and not indices.is_constant:
        indices = indices.inputs[0]
    numbers = fold.known_numbers(indices)
    return (
        numbers is not None
        and numbers.min(initial=0) >= 0
        and sizes.at_most(int(numbers.max(initial=0)) + 1, length)
    )


def positions(indices: Operand, length: Size) -> Value:
    """Indices as int32 positions from the start of an axis. One outside it raises, now or in the call."""
    indices = _indices(indices)
    p.require_positions(length)
    numbers = fold.known_numbers(indices)
    if numbers is not None and numbers.size:
        _require_within(int(numbers.min()), length)
        _require_within(int(numbers.max()), length)
    narrow = p.cast(indices, dt.int32)
    if numbers is None and not _are_picked_from_valid_ones(indices, length):
        wide = p.cast(indices, dt.int64) if indices.dtype.size == 8 else narrow
        is_outside = (wide < (-length if indices.dtype.is_signed else 0)) | (wide >= length)
        wanted = f"{-length} to {length - 1}" if isinstance(length, int) else "one within its axis"
        narrow = p.checked(narrow, is_outside, f"got an index out of range, expected {wanted}")
    if not indices.dtype.is_signed or (numbers is not None and numbers.min(initial=0) >= 0):
        return narrow
    return p.where(narrow < 0, narrow + length, narrow)


def coordinates(indices: Operand, shape: Sequence[Size]) -> list[Value]:
    """The positions on each leading axis of `shape` that the last axis of `indices` lists."""
    indices = _indices(indices)
    depth = indices.shape[-1] if indices.rank else None
    message = (
        "got indices of shape {} into {}, expected a last axis of fixed size, at most the number of axes"
    )
    require(isinstance(depth, int) and depth <= len(shape), message, indices.shape, tuple(shape))
    return [positions(index(indices, (..., axis)), shape[axis]) for axis in range(whole("depth", depth))]


def _batch_axes(x: Value, indices: Value, batch_dims: Any, most: int) -> int:
    count = whole("batch_dims", batch_dims, 0)
    require(count <= most, "got batch_dims={}, expected at most {}", count, most)
    for axis in range(count):
        message = "got the shapes {} and {}, expected the first {} sizes to agree"
        require(sizes.equal(x.shape[axis], indices.shape[axis]), message, x.shape, indices.shape, count)
    return count


@operator()
def take(x: Value, indices: Operand, axis: int | None = None) -> Value:
    """The entries at `indices` along an axis, or of the flattened tensor.

    Negative indices count from the end. One that is out of range is an error.
    """
    x, indices = tensor(x), _indices(indices)
    x, axis = (flatten(x), 0) if axis is None else (x, axis_of(axis, x.rank))
    if indices.rank == 0 and (known := fold.known(indices)) is not None:
        return _select(x, axis, known.item())
    return taken(x, positions(indices, x.shape[axis]), axis)


@operator()
def gather(x: Value, indices: Operand, axis: int = 0, batch_dims: int = 0) -> Value:
    """Like `take`, but the first `batch_dims` axes of x and of the indices go in step."""
    x, indices = tensor(x), _indices(indices)
    axis = axis_of(axis, x.rank)
    batch = _batch_axes(x, indices, batch_dims, min(axis, indices.rank))
    if batch == 0:
        return take(x, indices, axis)
    picked, after = indices.shape[batch:], x.shape[axis + 1 :]
    shape = (*x.shape[:axis], *picked, *after)
    spread = (*x.shape[:batch], *(1,) * (axis - batch), *picked, *(1,) * len(after))
    along = p.reshape(positions(indices, x.shape[axis]), spread)
    result = p.gather(x, [*range(axis), along, *range(axis + len(picked), len(shape))], shape)
    return moved(result, x, range(axis, x.rank))


@operator()
def take_along_axis(x: Value, indices: Value, axis: int = -1) -> Value:
    """For each index, the element of x at that position along an axis; the other axes broadcast."""
    x, indices = tensor(x), _indices(indices)
    axis = axis_of(axis, x.rank)
    require(indices.rank == x.rank, "got the shapes {} and {}, expected equal ranks", x.shape, indices.shape)
    shape = p.broadcast_shape((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    source = p.expand(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    along = positions(indices, x.shape[axis])
    return moved(p.gather(source, [*range(axis), along, *range(axis + 1, x.rank)], shape), x, [axis])


@operator(static=("indices",))
def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    """The elements or slices of x whose coordinates the last axis of `indices` lists."""
    x, indices = tensor(x), _indices(indices)
    batch = _batch_axes(x, indices, batch_dims, max(min(x.rank, indices.rank) - 1, 0))
    listed = coordinates(indices, x.shape[batch:])
    after = x.shape[batch + len(listed) :]
    shape = (*indices.shape[:-1], *after)
    along = [p.reshape(one, (*one.shape, *(1,) * len(after))) for one in listed]
    result = p.gather(x, [*range(batch), *along, *range(indices.rank - 1, len(shape))], shape)
    return moved(result, x, range(batch, x.rank))
