"""Operators that rearrange, join and repeat. They move stored numbers, so quantization carries over."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core import limits, sizes
from kernlet.core.errors import UnsupportedError
from kernlet.core.quant import Quant
from kernlet.core.sizes import Expr, Shape, Size
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import axes_of, axis_of, real, size, stored, tensor, whole
from kernlet.ops.registry import operator


def channel_axis(x: Value) -> int | None:
    """The axis along which the scales of x lie, if it has more than one."""
    return None if x.quant is None or x.quant.axis is None else x.quant.axis % x.rank


def moved(result: Value, x: Value, changed: Collection[int] = (), shift: int = 0) -> Value:
    """Gives `result` the quantization of x. Positions moved along the `changed` axes; others `shift`."""
    axis = channel_axis(x)
    if x.quant is None or axis is None:
        return p.with_quant(result, x.quant)
    if axis in changed:
        raise UnsupportedError(f"got one scale for each position on axis {axis}, expected that axis to stay")
    return p.with_quant(result, Quant(x.quant.scale, x.quant.zero_point, axis + shift))


def sliced(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """`p.slice_axis`, keeping the quantization."""
    result = p.slice_axis(x, axis, start, count, step)
    if x.quant and axis == channel_axis(x) and isinstance(start, int) and isinstance(count, int) and count:
        scales, zeros = (values[start::step][:count] for values in (x.quant.scale, x.quant.zero_point))
        return p.with_quant(result, Quant(scales, zeros, axis))
    return moved(result, x, [axis])


def for_each_batch(name: str, given: Value, shape: Shape, batch_axis: int) -> Value:
    """An integer for each position on one axis, as int32s that broadcast to `shape`."""
    given, batch = tensor(given), shape[batch_axis]
    fits = given.dtype.is_integer and given.rank == 1 and sizes.equal(given.shape[0], batch)
    require(fits, "got {} of {}{}, expected {} integers", name, given.dtype, given.shape, batch)
    return p.reshape(p.cast(given, dt.int32), [batch if i == batch_axis else 1 for i in range(len(shape))])


def shape_of(name: str, shape: Any, least: int = 0) -> Shape:
    """A shape argument; a single size stands for one axis."""
    result = tuple(size(name, item) for item in (shape if isinstance(shape, Sequence) else [shape]))
    for item in result:
        require(sizes.less(least - 1, item), "got {}={}, expected none below {}", name, result, least)
    return result


@operator()
def reshape(x: Value, shape: Sequence[Size] | Size) -> Value:
    """The same elements in another shape. One size may be -1, for whatever is left."""
    x, shape = tensor(x), shape_of("shape", shape, least=-1)
    if -1 in shape:
        require(shape.count(-1) == 1, "got the shape {}, expected at most one -1", shape)
        others = -sizes.product(shape)
        require(others != 0, "got the shape {}, expected no -1 beside a 0", shape)
        shape = tuple(sizes.product(x.shape) // others if item == -1 else item for item in shape)
    result, old = p.reshape(x, shape), channel_axis(x)
    if old is None:
        return moved(result, x)
    for new, length in enumerate(shape):
        ends = [(shape[:new], x.shape[:old]), (shape[new + 1 :], x.shape[old + 1 :])]
        aligned = any(sizes.product(here) == sizes.product(there) for here, there in ends)
        if aligned and length == x.shape[old]:
            return moved(result, x, shift=new - old)
    return moved(result, x, [old])


@operator()
def flatten(x: Value, start_axis: int = 0, end_axis: int = -1) -> Value:
    """Merges the axes from `start_axis` to `end_axis`, both included."""
    x = tensor(x)
    start, end = (axis_of(axis, max(x.rank, 1)) for axis in (start_axis, end_axis))
    require(start <= end, "got the axes {} to {}, expected the first not to be later", start_axis, end_axis)
    return reshape(x, (*x.shape[:start], sizes.product(x.shape[start : end + 1]), *x.shape[end + 1 :]))


@operator()
def squeeze(x: Value, axis: int | Sequence[int] | None = None) -> Value:
    """Removes axes of size 1: those given, or all of them."""
    x = tensor(x)
    if axis is None:
        axis = [position for position, length in enumerate(x.shape) if length == 1]
        for length in x.shape:
            if isinstance(length, Expr):
                message = "got {} with a 1 where the size varies, expected axis= to say which axes to remove"
                require(1 - sizes.equal(length, 1), message, x.shape)
    axes = axes_of(axis, x.rank)
    for one in axes:
        require(sizes.equal(x.shape[one], 1), "got axis {} of {}, expected an axis of size 1", one, x.shape)
    return reshape(x, [length for position, length in enumerate(x.shape) if position not in axes])


@operator()
def expand_dims(x: Value, axis: int | Sequence[int] = 0) -> Value:
    """Inserts axes of size 1 at the given positions of the result."""
    x = tensor(x)
    axis = axis if isinstance(axis, Sequence) else [axis]
    rank, old = x.rank + len(axis), iter(x.shape)
    axes = axes_of(axis, rank)
    return reshape(x, [1 if position in axes else next(old) for position in range(rank)])


@operator()
def permute_dims(x: Value, axes: Sequence[int]) -> Value:
    """Reorders the axes: axis i of the result is axis `axes[i]` of x."""
    x = tensor(x)
    order, old = axes_of(axes, x.rank), channel_axis(x)
    require(len(order) == x.rank, "got the axes {} for {}, expected each axis once", axes, x.shape)
    return moved(p.transpose(x, order), x, shift=0 if old is None else order.index(old) - old)


@operator()
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    """Reorders the axes as `permute_dims` does; without `axes`, reverses them."""
    return permute_dims(x, range(tensor(x).rank)[::-1] if axes is None else axes)


@operator()
def broadcast_to(x: Value, shape: Sequence[Size] | Size) -> Value:
    """Repeats axes of size 1, and adds leading axes, to reach a shape."""
    x = tensor(x)
    result = p.expand(x, shape_of("shape", shape))
    return moved(result, x, shift=result.rank - x.rank)


def _parts(tensors: Sequence[Value]) -> list[Value]:
    require(len(tensors) > 0, "got no tensors, expected at least one")
    parts = [tensor(part) for part in tensors]
    kinds = sorted({f"{'quantized ' if part.quant else ''}{part.dtype}" for part in parts})
    require(len(kinds) == 1, "got tensors of {}, expected one type", " and ".join(kinds))
    return parts


@operator()
def concat(tensors: Sequence[Value], axis: int | None = 0, *, quant: Quant | None = None) -> Value:
    """Joins tensors along an existing axis; with `axis=None`, flattened."""
    parts = _parts(tensors)
    if axis is None:
        parts, axis = [flatten(part) for part in parts], 0
    first, axis = parts[0], axis_of(axis, parts[0].rank)
    quant = quant or first.quant
    if isinstance(quant, Quant) and quant.axis is not None:
        return stored(p.concat([real(part) for part in parts], axis), first, quant)
    parts = [part if part.quant == quant else stored(real(part), first, quant) for part in parts]
    return p.with_quant(p.concat(parts, axis), quant)


@operator()
def stack(tensors: Sequence[Value], axis: int = 0, *, quant: Quant | None = None) -> Value:
    """Joins tensors of one shape along a new axis."""
    return concat([expand_dims(part, whole("axis", axis)) for part in _parts(tensors)], axis, quant=quant)


@operator()
def split(x: Value, sections: int | Sequence[Size], axis: int = 0) -> tuple[Value, ...]:
    """Cuts an axis into a number of equal parts, or into parts of the listed sizes (one may be -1)."""
    x = tensor(x)
    axis = axis_of(axis, x.rank)
    length = x.shape[axis]
    if isinstance(sections, Sequence):
        counts = shape_of("sections", sections, least=-1)
        require(counts.count(-1) <= 1, "got the sections {}, expected at most one -1", counts)
        counts = shape_of("sections", [length - sum(counts) - 1 if n == -1 else n for n in counts])
    else:
        limits.require_at_most(whole("sections", sections, 1), limits.MAX_PARTS, "parts")
        counts = (length // sections,) * sections
    message = "got sections={} for an axis of size {}, expected parts that add up to it"
    require(sizes.equal(sum(counts), length), message, sections, length)
    starts = itertools.accumulate(counts, initial=0)
    return tuple(sliced(x, axis, start, count) for count, start in zip(counts, starts, strict=False))


@operator(static=("x",))
def unstack(x: Value, axis: int = 0) -> tuple[Value, ...]:
    """One tensor for each position along an axis, without that axis."""
    x = tensor(x)
    axis = axis_of(axis, x.rank)
    count = x.shape[axis]
    if not isinstance(count, int):
        raise UnsupportedError(f"got an axis of size {count}, expected a size known before run time")
    limits.require_at_most(count, limits.MAX_PARTS, "parts")
    return tuple(squeeze(sliced(x, axis, position, 1), axis) for position in range(count))


@operator()
def flip(x: Value, axis: int | Sequence[int] | None = None) -> Value:
    """Reverses the order of elements along the given axes, or all of them."""
    x = tensor(x)
    for one in axes_of(axis, x.rank):
        x = sliced(x, one, x.shape[one] - 1, x.shape[one], -1)
    return x


def repeated(x: Value, counts: Sequence[Size], *, each_element: bool) -> Value:
    """Repeats along every axis: each element in turn, or the whole axis."""
    order = 1 if each_element else -1
    spread = p.reshape(x, [part for length in x.shape for part in (length, 1)[::order]])
    pairs = list(zip(x.shape, counts, strict=True))
    spread = p.expand(spread, [part for pair in pairs for part in pair[::order]])
    changed = [axis for axis, count in enumerate(counts) if count != 1]
    return moved(p.reshape(spread, [length * count for length, count in pairs]), x, changed)


@operator()
def tile(x: Value, repetitions: Sequence[Size] | Size) -> Value:
    """Repeats the whole tensor, a given number of times along each axis."""
    x, counts = tensor(x), shape_of("repetitions", repetitions)
    x = expand_dims(x, range(len(counts) - x.rank))
    return repeated(x, (1,) * (x.rank - len(counts)) + counts, each_element=False)


@operator()
def repeat(x: Value, repeats: Size | Sequence[int], axis: int | None = None) -> Value:
    """Repeats each element along an axis, all equally often or each by its own count."""
    x, counts = tensor(x), shape_of("repeats", repeats)
    x, axis = (flatten(x), 0) if axis is None else (x, axis_of(axis, x.rank))
    if len(counts) == 1:
        return repeated(x, [counts[0] if other == axis else 1 for other in range(x.rank)], each_element=True)
    message = "got {} counts for an axis of size {}, expected one, or one for each position"
    require(sizes.equal(len(counts), x.shape[axis]), message, len(counts), x.shape[axis])
    positions = [position for position, count in enumerate(counts) for _ in range(whole("repeats", count))]
    return taken(x, p.constant(positions, dt.int32), axis)


def taken(x: Value, positions: Value, axis: int) -> Value:
    """The entries of one axis at int32 `positions`, whose axes take its place. They are clamped."""
    after = x.rank - axis - 1
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    along = p.reshape(positions, (*positions.shape, *(1,) * after))
    result = p.gather(x, [*range(axis), along, *range(len(shape) - after, len(shape))], shape)
    return moved(result, x, [axis], shift=positions.rank - 1 if (channel_axis(x) or 0) > axis else 0)
