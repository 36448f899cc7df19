"""Converters for operators that make, rearrange and pick elements.

Many of their parameters were attributes in early opsets and are inputs in later ones; `Given` is either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.dtypes import DType
from kernlet.core.errors import UnsupportedError
from kernlet.formats import reading
from kernlet.formats.onnx.binding import Context
from kernlet.formats.onnx.tensors import Tensors
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.ratios import Ratio, ratios
from kernlet.graph.tracing import require
from kernlet.graph.value import VIEWS, Value
from kernlet.ops import accumulation, indexing, logic, padding, ranges, shapes, sorting
from kernlet.ops.operands import axes_of, axis_of, real

Given: TypeAlias = Value | Sequence[Any] | None
Reduction: TypeAlias = Literal["none", "add", "mul", "min", "max"]


def listed(given: Given, meaning: str) -> list[Any]:
    """The numbers and Sizes of an attribute or of an input that acts as one; none if it is left out."""
    return reading.numbers(given, meaning) if isinstance(given, Value) else list(given or ())


def constant(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    given = [x for x in (value, sparse_value) if x is not None]
    given += [p.constant(x, dt.float32) for x in (value_float, value_floats) if x is not None]
    given += [p.constant(x, dt.int64) for x in (value_int, value_ints) if x is not None]
    require(len(given) == 1, "got {} values, expected one", len(given))
    return given[0]


def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    fill = p.constant(0, dt.float32) if value is None else p.reshape(value, ())
    return shapes.broadcast_to(fill, listed(shape, "a shape"))


def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only the 8-bit floats, which are refused as types."""
    may_be_sizes = x.dtype.is_float and to in (dt.int32, dt.int64) and not x.is_constant
    if may_be_sizes and (fractions := ratios(x)) is not None:
        return p.size_tensor(np.frompyfunc(Ratio.truncated, 1, 1)(fractions), to)
    return p.cast(x, to)


def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, to=like.dtype)


def arange(start: Value, limit: Value, delta: Value, *, stash_type: Literal[1] = 1) -> Value:
    bounds = [p.reshape(x, ()) for x in (start, limit, delta)]
    if not start.dtype.is_float or all(x.is_constant for x in bounds):
        return ranges.arange(*(reading.scalar(real(x), "a bound") for x in bounds), dtype=start.dtype)
    first, last, step = map(real, bounds)
    if (negated_count := ratios((first - last) / step)) is None:
        raise UnsupportedError("a bound computed from the contents of an input")
    steps = p.cast(p.iota(sizes.maximum(-negated_count.item().floor(), 0)), first.dtype)
    return p.cast(steps * step + first, start.dtype)


def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return ranges.one_hot(ranges.arange(k, k + rows), columns, dtype=dtype or x.dtype)


def one_hot(indices: Value, depth: Value, values: Value, *, axis: int, node: Context) -> Value:
    count, indices = reading.scalar(cast(depth, to=dt.int64), "a depth"), p.cast(indices, dt.int64)
    if node.version >= 11:
        indices = p.where(indices < 0, indices + count, indices)
    off, on = shapes.unstack(p.reshape(values, (2,)))
    return logic.where(ranges.one_hot(indices, count, axis, dtype="bool"), on, off)


def non_zero(x: Value) -> Value:
    """Of constants, and of a repeated one, which is how older exporters spell a range."""
    if x.rank and (numbers := fold.known_numbers(x)) is not None:
        return p.constant(np.nonzero(numbers), dt.int64)
    source = x
    while source.op in VIEWS or (source.attrs.get("function") == "cast" and not source.is_constant):
        source = source.inputs[0]
    if x.rank == 1 and (numbers := fold.known_numbers(source)) is not None and (numbers == 1).all():
        return shapes.expand_dims(ranges.arange(x.shape[0]))
    raise UnsupportedError("a result whose size depends on the contents of an input")


def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = listed(shape, "a shape")
    return shapes.reshape(x, [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(wanted)])


def flatten(x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return p.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


def expand(x: Value, shape: Value) -> Value:
    return p.expand(x, p.broadcast_shape(x.shape, shapes.shape_of("shape", listed(shape, "a shape"))))


def tile(x: Value, repeats: Value) -> Value:
    counts = listed(repeats, "repeats")
    require(len(counts) == x.rank, "got the repeats {} for {}, expected one for each axis", counts, x.shape)
    return shapes.tile(x, counts)


def split(x: Value, split: Given = None, *, axis: int, num_outputs: int | None = None, node: Context) -> Any:
    sections: Any = listed(split, "sections") or node.outputs
    if num_outputs is not None:
        require(split is None and num_outputs > 0, "got num_outputs={}, expected it alone", num_outputs)
        require(num_outputs == node.outputs, "got {} outputs, expected {}", node.outputs, num_outputs)
        sections = [sizes.ceil_div(x.shape[axis_of(axis, x.rank)], num_outputs)] * (num_outputs - 1) + [-1]
    return shapes.split(x, sections, axis)


def slice_(x: Value, starts: Given, ends: Given, axes: Given = None, steps: Given = None) -> Value:
    first = listed(starts, "a start")
    chosen = axes_of(listed(axes, "an axis") or range(len(first)), x.rank)
    strides = listed(steps, "a step") or [1] * len(first)
    # Unlike Python, ONNX starts a backward slice at 0 if its start lies before the axis.
    first = [
        sizes.maximum(start, -x.shape[axis]) if step < 0 and start != -1 else start
        for start, axis, step in zip(first, chosen, strides, strict=True)
    ]
    return indexing.slice(x, first, listed(ends, "an end"), strides, chosen)


def pad(
    x: Value,
    pads: Given,
    value: Value | float | None = None,
    axes: Given = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Value:
    amounts, chosen = listed(pads, "padding"), axes_of(listed(axes, "an axis") or None, x.rank)
    require(len(amounts) == 2 * len(chosen), "got pads={}, expected two for each of {}", amounts, chosen)
    pairs = {axis: (amounts[i], amounts[i + len(chosen)]) for i, axis in enumerate(chosen)}
    fill = 0 if value is None or (isinstance(value, Value) and 0 in value.shape) else value
    margins = [pairs.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode != "constant":
        return padding.pad(x, margins, mode)
    # Cropping comes second, since it may reach into what the other end adds.
    added = padding.pad(x, [[sizes.maximum(n, 0) for n in pair] for pair in margins], value=fill)
    return padding.pad(added, [[sizes.minimum(n, 0) for n in pair] for pair in margins])


def in_blocks(function: Callable[..., Value]) -> Callable[..., Value]:
    def convert(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
        return function(x, blocksize, mode=mode)

    return convert


def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    stops = [None if other == axis else size for other, size in enumerate(indices.shape)]
    return indexing.take_along_axis(indexing.slice(x, [None] * indices.rank, stops), indices, axis)


def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: Reduction = "none"
) -> Value:
    return accumulation.scatter_elements(x, indices, updates, axis, reduction)


def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    return accumulation.scatter_nd(x, indices, updates, reduction)


def top_k(x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    """Any order will do where `sorted` is 0."""
    count = reading.scalar(k, "k") if isinstance(k, Value) else k
    return sorting.top_k(x, count, axis, largest=bool(largest))


# Sequences of a length that is known here, as exporters write for `unbind` and `chunk`.


def split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Tensors:
    if split is not None and split.rank:
        return Tensors(shapes.split(x, listed(split, "sections"), axis))
    length, piece = x.shape[axis_of(axis, x.rank)], 1 if split is None else reading.scalar(split, "a size")
    require(sizes.less(0, piece), "got pieces of size {}, expected at least 1", piece)
    if not isinstance(count := sizes.quotient(length, piece) or sizes.ceil_div(length, piece), int):
        raise UnsupportedError("a sequence whose length is known only at run time")
    parts = shapes.split(x, [piece] * (count - 1) + [-1], axis) if count else ()
    return Tensors(parts if keepdims or split is not None else [shapes.squeeze(one, axis) for one in parts])


def _position(position: Value | None, default: int, count: int) -> int:
    index = default if position is None else reading.scalar(position, "a position")
    require(
        -count <= index <= default, "got position {} among {} tensors, expected one of them", index, count
    )
    return index + count if index < 0 else index


def sequence_at(items: Tensors, position: Value) -> Value:
    return items[_position(position, len(items) - 1, len(items))]


def sequence_insert(items: Tensors, x: Value, position: Value | None = None) -> Tensors:
    index = _position(position, len(items), len(items))
    return Tensors((*items[:index], x, *items[index:]))


def concat_from_sequence(items: Tensors, *, axis: int, new_axis: int) -> Value:
    return (shapes.stack if new_axis else shapes.concat)(items, axis)
