"""Operators whose results build up element by element: running sums, and writing at given positions."""

from __future__ import annotations

from collections.abc import Sequence

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.quant import Quant
from kernlet.core.sizes import Shape, Size
from kernlet.graph import ordered
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.indexing import coordinates, positions
from kernlet.ops.operands import axis_of, choice, real, require_shape, stored, tensor
from kernlet.ops.padding import filling
from kernlet.ops.registry import operator
from kernlet.ops.shapes import flatten, flip, moved, reshape, shape_of
from kernlet.ops.windows import channels_last, in_layout

_REDUCTIONS = {
    "none": None,
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "min": "minimum",
    "max": "maximum",
}


@operator()
def cumulative_sum(
    x: Value,
    axis: int | None = None,
    *,
    dtype: object = None,
    include_initial: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
    quant: Quant | None = None,
) -> Value:
    """The running sum along an axis. As in NumPy, plain integers sum in 64 bits unless `dtype` is given.

    `include_initial` puts a 0 first; `exclusive` does so and drops the total. `reverse` runs from the end.
    """
    return _running("add", x, axis, dtype, include_initial, exclusive, reverse, quant)


@operator()
def cumulative_prod(
    x: Value,
    axis: int | None = None,
    *,
    dtype: object = None,
    include_initial: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
    quant: Quant | None = None,
) -> Value:
    """The running product along an axis, with the options of `cumulative_sum`. It starts from 1."""
    return _running("multiply", x, axis, dtype, include_initial, exclusive, reverse, quant)


def _running(
    function: str,
    x: Value,
    axis: int | None,
    dtype: object,
    include_initial: bool,
    exclusive: bool,
    reverse: bool,
    quant: Quant | None,
) -> Value:
    x = tensor(x)
    require(axis is not None or x.rank == 1, "got no axis for the shape {}, expected one", x.shape)
    axis = axis_of(0 if axis is None else axis, x.rank)
    if dtype is not None:
        x = p.cast(real(x), dt.parse(dtype))
        require(x.dtype is not dt.bool_, "got dtype=bool, expected a type of numbers")
    elif x.quant is None and not x.dtype.is_float:
        x = p.cast(x, dt.integer(8, signed=x.dtype.is_signed or x.dtype is dt.bool_))
    numbers, length = real(x), x.shape[axis]
    numbers = flip(numbers, axis) if reverse else numbers
    columns = (sizes.product(x.shape[:axis]), length, sizes.product(x.shape[axis + 1 :]))
    sums = p.reshape(ordered.scan(p.reshape(numbers, columns), function), x.shape)
    if include_initial or exclusive:
        start = p.literal(int(function == "multiply"), sums.dtype)
        sums = p.pad(sums, [(int(other == axis), 0) for other in range(x.rank)], start)
        sums = sums if include_initial else p.slice_axis(sums, axis, 0, length)
    return stored(flip(sums, axis) if reverse else sums, x, quant)


def _scattered(x: Value, places: Sequence[Value], listed: Shape, updates: Value, reduction: str) -> Value:
    """Updates the slices of x whose leading coordinates are `places`, which broadcast to `listed`."""
    function = _REDUCTIONS[choice("reduction", reduction, _REDUCTIONS)]
    alike = updates.dtype is x.dtype and (updates.quant is None) == (x.quant is None)
    require(alike, "got {} updates for {}, expected one type, quantized or not", updates.dtype, x.dtype)
    row, inside = p.literal(0, dt.int32), p.literal(True, dt.bool_)
    for place, length in zip(places, x.shape, strict=False):
        row, inside = row * length + place, inside & (place >= 0) & (place < length)
    count, width = sizes.product(listed), sizes.product(x.shape[len(places) :])
    rows = p.reshape(p.expand(p.where(inside, row, -1), listed), (count,))
    table = p.reshape(real(x), (sizes.product(x.shape[: len(places)]), width))
    return stored(
        p.reshape(ordered.scatter(table, rows, p.reshape(real(updates), (count, width)), function), x.shape),
        x,
    )


@operator(static=("indices",))
def scatter_nd(x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    """A copy of x with `updates` at the coordinates that the last axis of `indices` lists.

    `reduction` may be "add", "sub", "mul", "min" or "max", to combine with what is there. Updates apply in
    their order. An index that is out of range is an error.
    """
    x, indices, updates = tensor(x), tensor(indices), tensor(updates)
    places = coordinates(indices, x.shape)
    require_shape("updates", updates, (*indices.shape[:-1], *x.shape[len(places) :]))
    return _scattered(x, places, indices.shape[:-1], updates, reduction)


@operator()
def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "none"
) -> Value:
    """A copy of x with each update at its own position, but at its index along `axis`; see `scatter_nd`."""
    x, indices, updates = tensor(x), tensor(indices), tensor(updates)
    axis = axis_of(axis, x.rank)
    message = "got indices {} for the shape {}, expected as many axes, and none larger but axis {}"
    require(indices.rank == x.rank, message, indices.shape, x.shape, axis)
    for other in set(range(x.rank)) - {axis}:
        require(sizes.less(indices.shape[other], x.shape[other] + 1), message, indices.shape, x.shape, axis)
    require_shape("updates", updates, indices.shape)
    places = [p.iota(length, other, x.rank) for other, length in enumerate(indices.shape)]
    places[axis] = positions(indices, x.shape[axis])
    return _scattered(x, places, indices.shape, updates, reduction)


@operator()
def max_unpool(x: Value, indices: Value, size: Sequence[Size], *, layout: str = "NCHW") -> Value:
    """Planes of zeros of that `size`, with each element of x at the index that max pooling gave for it."""
    x, indices = channels_last(x, layout), channels_last(indices, layout, name="indices")
    require_shape("indices", indices, x.shape)
    shape = (x.shape[0], *shape_of("size", size), x.shape[-1])
    require(len(shape) == x.rank, "got size={}, expected {} numbers", size, x.rank - 2)
    x, indices = (flatten(one, 1, -2) for one in (x, indices))
    zeros = p.expand(filling(0, x), (shape[0], sizes.product(shape[1:-1]), shape[-1]))
    return in_layout(reshape(scatter_elements(moved(zeros, x, [1]), indices, x, 1), shape), layout)
