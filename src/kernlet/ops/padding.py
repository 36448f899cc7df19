"""Operators that fill in a constant or a reflection: around a tensor, or in one triangle of it."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import Operand, choice, real, size, stored, tensor
from kernlet.ops.registry import operator
from kernlet.ops.shapes import moved, sliced

Span: TypeAlias = tuple[Size, Size]  # a first position, perhaps outside the axis, and a count

_LONG_ROW = 64


def pairs_of(padding: Any, count: int) -> list[tuple[Size, Size]]:
    """Before and after for `count` axes, from one amount for all, or an amount or a pair for each."""
    items = padding if isinstance(padding, Sequence) else [padding] * count
    pairs = [item if isinstance(item, Sequence) else (item, item) for item in items]
    message = "got padding={}, expected one number, or a number or (before, after) for each of {} axes"
    require(len(pairs) == count and all(len(pair) == 2 for pair in pairs), message, padding, count)
    return [(size("padding", before), size("padding", after)) for before, after in pairs]


def filling(value: Operand, x: Value) -> Value:
    """What x would store for `value`: a scalar, or one number for each channel that has its own scale."""
    if isinstance(value, Value):
        require(
            sizes.equal(sizes.product(value.shape), 1), "got a value of shape {}, expected one", value.shape
        )
        if x.quant is None or (value.dtype is x.dtype and value.quant in (None, x.quant)):
            return p.cast(p.reshape(value, ()), x.dtype)
        value = p.reshape(real(value), ())
    else:
        require(isinstance(value, Real), "got value={!r}, expected a number", value)
        if x.quant is None:
            fits = x.dtype.is_float or x.dtype.lowest <= value <= x.dtype.highest
            require(bool(fits), "got value={} for {}, expected a number of that type", value, x.dtype)
            return p.constant(value, x.dtype)
        value = p.constant(value, dt.float32)
    if x.quant.axis is not None:
        value = p.expand(value, [n if axis == x.quant.axis % x.rank else 1 for axis, n in enumerate(x.shape)])
    return stored(value, x)


def _folded_back(position: Value, length: Size, mode: str) -> Value:
    """The position inside an axis that a position outside it copies. `gather` itself repeats the edge."""
    if mode == "edge":
        return position
    period = sizes.maximum({"wrap": length, "symmetric": 2 * length, "reflect": 2 * length - 2}[mode], 1)
    p.require_positions(period)
    rest = p.apply("fmod", position, period)
    rest = p.where(rest < 0, rest + period, rest)
    return rest if mode == "wrap" else p.apply("minimum", rest, period - (mode == "symmetric") - rest)


@operator()
def pad(x: Value, padding: Any, mode: str = "constant", value: Operand = 0) -> Value:
    """Extends each axis with a constant, or by "reflect", "symmetric", "edge" or "wrap".

    As in NumPy, `padding` is one amount, one (before, after), or one such pair for each axis. Negative
    amounts crop. For a quantized tensor, a Python `value` is a real number.
    """
    x, mode = tensor(x), choice("mode", mode, ("constant", "reflect", "symmetric", "edge", "wrap"))
    if isinstance(padding, Sequence) and len(padding) == 1:
        padding = [padding[0]] * x.rank
    elif isinstance(padding, Sequence) and padding and not any(isinstance(n, Sequence) for n in padding):
        padding = [padding] * x.rank
    pairs = pairs_of(padding, x.rank)
    for axis, (before, after) in enumerate(pairs):
        pairs[axis] = sizes.maximum(before, 0), sizes.maximum(after, 0)
        if pairs[axis] != (before, after):
            count = x.shape[axis] + sizes.minimum(before, 0) + sizes.minimum(after, 0)
            require(sizes.less(-1, count), "got padding={} for {}, expected less cropping", padding, x.shape)
            x = sliced(x, axis, sizes.maximum(-before, 0), count)
    changed = [axis for axis, pair in enumerate(pairs) if pair != (0, 0)]
    if not changed:
        return x
    if mode == "constant":
        fill = filling(value, x)
        if fill.rank == 0:
            return moved(p.pad(x, pairs, fill), x, changed)
        inside = p.pad(p.full(x.shape, True, dt.bool_), pairs, p.literal(False, dt.bool_))
        return moved(p.where(inside, p.pad(x, pairs, p.literal(0, x.dtype)), fill), x, changed)
    spans: list[Span] = [
        (-before, before + n + after) for n, (before, after) in zip(x.shape, pairs, strict=True)
    ]
    if not sizes.at_most(_LONG_ROW, x.shape[-1]):
        return moved(_extended(x, spans, mode), x, changed)
    # Only the margins of a row need their positions looked up one by one.
    (before, after), length = pairs[-1], x.shape[-1]
    pieces = [
        _extended(x, [*spans[:-1], own], mode) for own in [(-before, before), (0, length), (length, after)]
    ]
    return moved(p.concat(pieces, x.rank - 1), x, changed)


def _extended(x: Value, spans: Sequence[Span], mode: str) -> Value:
    indices: list[Value | int] = [
        axis
        if (start, count) == (0, length)
        else _folded_back(p.iota(count, axis, x.rank) + start, length, mode)
        for axis, ((start, count), length) in enumerate(zip(spans, x.shape, strict=True))
    ]
    return p.gather(x, indices, [count for _, count in spans])


def _triangle(x: Value, k: Operand, *, upper: bool) -> Value:
    x = tensor(x)
    require(x.rank >= 2, "got the shape {}, expected at least 2 axes", x.shape)
    k = k if isinstance(k, Value) else p.size_tensor(size("k", k))
    require(k.dtype.is_integer, "got k of type {}, expected a whole number", k.dtype)
    offset = p.cast(p.clip(p.cast(p.reshape(k, ()), dt.int64), dt.int32.lowest, dt.int32.highest), dt.int32)
    diagonal = p.iota(x.shape[-1], 1, 2) - p.iota(x.shape[-2], 0, 2)
    return moved(p.where(diagonal >= offset if upper else diagonal <= offset, x, filling(0, x)), x)


@operator()
def tril(x: Value, k: Operand = 0) -> Value:
    """Zeroes what lies above the k-th diagonal of the last two axes."""
    return _triangle(x, k, upper=False)


@operator()
def triu(x: Value, k: Operand = 0) -> Value:
    """Zeroes what lies below the k-th diagonal of the last two axes."""
    return _triangle(x, k, upper=True)
