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
from kernlet.formats import contents
from kernlet.formats.onnx.binding import Context
from kernlet.graph import primitives as p
from kernlet.graph.ratios import Ratio, ratios
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import accumulation, arithmetic, attention, indexing, logic, padding, ranges, shapes, sorting
from kernlet.ops.operands import axes_of, axis_of, real

Given: TypeAlias = Value | Sequence[Any] | None
Reduction: TypeAlias = Literal["none", "add", "mul", "min", "max", "mean"]


def listed(given: Given, meaning: str) -> list[Any]:
    """The numbers and Sizes of an attribute or of an input that acts as one; none if it is left out."""
    return contents.numbers(given, meaning) if isinstance(given, Value) else list(given or ())


def measures(given: Given, meaning: str) -> list[Any]:
    """`listed`, for a converter that takes Sizes for all of them."""
    return contents.measures(given, meaning) if isinstance(given, Value) else list(given or ())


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
    return shapes.broadcast_to(fill, contents.lengths(shape, "a shape"))


def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only the 8-bit floats, which are refused as types."""
    may_be_sizes = x.dtype.is_float and to in (dt.int32, dt.int64) and not x.is_constant
    if may_be_sizes and (fractions := ratios(x)) is not None:
        return p.size_tensor(np.frompyfunc(Ratio.truncated, 1, 1)(fractions), to)
    return p.cast(x, to)


def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, to=like.dtype)


def bit_cast(x: Value, *, to: DType) -> Value:
    require(x.dtype.size == to.size, "got {} to read as {}, expected types of one size", x.dtype, to)
    return p.apply("bitcast", x, dtype=to) if x.dtype.is_float or to.is_float else p.cast(x, to)


def arange(start: Value, limit: Value, delta: Value, *, stash_type: Literal[1] = 1) -> Value:
    return contents.arange(start, limit, delta)


def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return ranges.one_hot(ranges.arange(k, k + rows), columns, dtype=dtype or x.dtype)


def one_hot(indices: Value, depth: Value, values: Value, *, axis: int, node: Context) -> Value:
    count, indices = contents.lengths(cast(depth, to=dt.int64), "a depth")[0], p.cast(indices, dt.int64)
    if node.version >= 11:
        indices = p.where(indices < 0, indices + count, indices)
    off, on = shapes.unstack(p.reshape(values, (2,)))
    return logic.where(ranges.one_hot(indices, count, axis, dtype="bool"), on, off)


def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return shapes.reshape(x, contents.new_shape(x, shape, zero_copies=not allowzero))


def flatten(x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return p.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


def expand(x: Value, shape: Value) -> Value:
    return p.expand(
        x, p.broadcast_shape(x.shape, shapes.shape_of("shape", contents.lengths(shape, "a shape")))
    )


def tile(x: Value, repeats: Value) -> Value:
    counts = contents.lengths(repeats, "repeats")
    require(len(counts) == x.rank, "got the repeats {} for {}, expected one for each axis", counts, x.shape)
    return shapes.tile(x, counts)


def split(x: Value, split: Given = None, *, axis: int, num_outputs: int | None = None, node: Context) -> Any:
    sections: Any = (
        contents.lengths(split, "sections") if isinstance(split, Value) else split
    ) or node.outputs
    if num_outputs is not None:
        require(split is None and num_outputs > 0, "got num_outputs={}, expected it alone", num_outputs)
        require(num_outputs == node.outputs, "got {} outputs, expected {}", node.outputs, num_outputs)
        sections = [sizes.ceil_div(x.shape[axis_of(axis, x.rank)], num_outputs)] * (num_outputs - 1) + [-1]
    return shapes.split(x, sections, axis)


def slice_(x: Value, starts: Given, ends: Given, axes: Given = None, steps: Given = None) -> Value:
    first = measures(starts, "a start")
    chosen = axes_of(listed(axes, "an axis") or range(len(first)), x.rank)
    strides = listed(steps, "a step") or [1] * len(first)
    # Unlike Python, ONNX starts a backward slice at 0 if its start lies before the axis.
    first = [
        sizes.maximum(start, -x.shape[axis]) if step < 0 and start != -1 else start
        for start, axis, step in zip(first, chosen, strides, strict=True)
    ]
    return indexing.slice(x, first, measures(ends, "an end"), strides, chosen)


def pad(
    x: Value,
    pads: Given,
    value: Value | float | None = None,
    axes: Given = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Value:
    amounts, chosen = measures(pads, "padding"), axes_of(listed(axes, "an axis") or None, x.rank)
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
    return _scattered(
        lambda x, new, how: accumulation.scatter_elements(x, indices, new, axis, how), x, updates, reduction
    )


def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    return _scattered(
        lambda x, new, how: accumulation.scatter_nd(x, indices, new, how), x, updates, reduction
    )


def _scattered(
    scatter: Callable[[Value, Value, str], Value], x: Value, updates: Value, reduction: str
) -> Value:
    if reduction != "mean":
        return scatter(x, updates, reduction)
    require(x.dtype is not dt.bool_, "got bool for a mean, expected numbers")
    wide = real(x).dtype if x.dtype.is_float else dt.integer(8, x.dtype.is_signed)
    total = scatter(p.cast(x, wide), p.cast(updates, wide), "add")
    count = scatter(p.full(x.shape, 1, wide), p.full(updates.shape, 1, wide), "add")
    return p.cast(total / count if wide.is_float else arithmetic.floor_divide(total, count), x.dtype)


def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Value:
    return attention.update_cache(cache, update, starts, axis, circular=mode == "circular")


def top_k(x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    """Any order will do where `sorted` is 0."""
    count = contents.lengths(k, "k")[0] if isinstance(k, Value) else k
    return sorting.top_k(x, count, axis, largest=bool(largest))
