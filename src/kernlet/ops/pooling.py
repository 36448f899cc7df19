"""Pooling over one, two or three spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.quant import Quant
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import number, wholes
from kernlet.ops.promotion import as_floats, from_floats
from kernlet.ops.registry import operator, spatial_operator
from kernlet.ops.shapes import moved
from kernlet.ops.windows import channels_last, in_layout, sliding, spans


class _Windows:
    """The windows of a pooling over the spatial axes of a channels-last tensor."""

    def __init__(
        self, x: Value, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> None:
        self.lengths = x.shape[1:-1]
        self.taps = wholes("kernel_size", size, len(self.lengths), 1)
        moves = sliding(self.lengths, self.taps, self.taps if stride is None else stride, padding, dilation)
        self.strides, self.dilations, self.padding = moves
        self.margins = self.padding  # with what a last, overhanging window needs
        if ceil_mode and not (isinstance(padding, str) and padding.startswith("same")):
            # One more window fits if the padding grows by stride - 1, but none may start in the padding.
            reaches = spans(self.taps, self.dilations)
            self.margins = [
                (before, sizes.minimum(after + step - 1, reach - 1))
                for (before, after), step, reach in zip(self.padding, self.strides, reaches, strict=True)
            ]

    def combine(self, function: str, x: Value) -> Value:
        if self.taps == self.lengths and set(self.dilations) == {1} and set(self.padding) == {(0, 0)}:
            return p.reduce(function, x, range(1, x.rank - 1))
        taps, strides, dilations = ((1, *numbers, 1) for numbers in (self.taps, self.strides, self.dilations))
        return p.window(function, x, taps, strides, dilations, [(0, 0), *self.margins, (0, 0)])

    def starts(self, result: Value, axis: int) -> Value:
        """Where each window starts on one spatial axis."""
        return (
            p.iota(result.shape[axis + 1], axis + 1, result.rank) * self.strides[axis] - self.padding[axis][0]
        )

    def counts(self, result: Value, with_padding: bool) -> Value:
        """How many of each window's taps lie in the tensor, or in it and its padding."""
        count = p.literal(1, dt.int32)
        for axis, (tap, dilation) in enumerate(zip(self.taps, self.dilations, strict=True)):
            before, after = self.padding[axis] if with_padding else (0, 0)
            if self.margins[axis] == (before, after):
                count = count * tap
                continue
            first, end = (
                p.clip((edge - self.starts(result, axis) + (dilation - 1)) / dilation, 0, tap)
                for edge in (-before, self.lengths[axis] + after)
            )
            count = count * (end - first)
        return p.apply("at_least", count, 1)

    def positions(self, winners: Value) -> Value:
        """From the number of a tap to the row-major position in its plane."""
        position = p.literal(0, dt.int32)
        for axis, (tap, dilation) in enumerate(zip(self.taps, self.dilations, strict=True)):
            own = p.apply("fmod", winners / sizes.product(self.taps[axis + 1 :]), tap)
            position = position * self.lengths[axis] + self.starts(winners, axis) + own * dilation
        return p.cast(position, dt.int64)


def _ordered(x: Value) -> Value:
    """Numbers that compare as x's do."""
    require(x.dtype is not dt.bool_, "got bool, expected numbers")
    return p.cast(x, dt.float32 if x.dtype.is_half else x.dtype)


def _largest(result: Value, x: Value) -> Value:
    return moved(p.cast(result, x.dtype), x, range(1, x.rank - 1))


def _raised(x: Value, power: float) -> Value:
    if power == 2:
        return x * x
    if power == 0.5:
        return p.apply("sqrt", x)
    return p.apply("abs", x) if power == 1 else p.apply("power", p.apply("abs", x), power)


def _norm_type(given: Any) -> float:
    power = number("norm_type", given)
    require(0 < power < float("inf"), "got norm_type={}, expected a positive finite number", power)
    return power


def max_pool(
    spatial: int | None,
    x: Value,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: Any = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
) -> Any:
    """`max_pool2d` over any number of spatial axes."""
    x = channels_last(x, layout, spatial)
    windows = _Windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    result = in_layout(_largest(windows.combine("max", _ordered(x)), x), layout)
    if not return_indices:
        return result
    return result, in_layout(windows.positions(windows.combine("argmax", _ordered(x))), layout)


def avg_pool(
    spatial: int | None,
    x: Value,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: int | Sequence[int] = 1,
    layout: str = "NCHW",
    quant: Quant | None = None,
) -> Value:
    """`avg_pool2d` over any number of spatial axes."""
    x = channels_last(x, layout, spatial)
    windows = _Windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    total = windows.combine("sum", as_floats(x))
    mean = total / p.cast(windows.counts(total, count_include_pad), total.dtype)
    return _in_layout_like(mean, x, layout, quant)


def lp_pool(
    spatial: int | None,
    x: Value,
    norm_type: float,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *,
    dilation: int | Sequence[int] = 1,
    layout: str = "NCHW",
    quant: Quant | None = None,
) -> Value:
    """`lp_pool2d` over any number of spatial axes."""
    x, power = channels_last(x, layout, spatial), _norm_type(norm_type)
    total = _Windows(x, kernel_size, stride, padding, dilation, ceil_mode).combine(
        "sum", _raised(as_floats(x), power)
    )
    return _in_layout_like(_raised(total, 1 / power), x, layout, quant)


def _in_layout_like(result: Value, x: Value, layout: str, quant: Quant | None) -> Value:
    """Channels-last floats in the caller's layout, to which the axis of `quant` refers, and in x's type."""
    return from_floats(in_layout(result, layout), in_layout(x, layout), quant)


@operator()
def global_max_pool(x: Value, *, layout: str = "NCHW") -> Value:
    """The largest element of each channel. The spatial axes stay, with size 1."""
    x = channels_last(x, layout)
    return in_layout(_largest(p.reduce("max", _ordered(x), range(1, x.rank - 1)), x), layout)


@operator()
def global_avg_pool(x: Value, *, layout: str = "NCHW", quant: Quant | None = None) -> Value:
    """The mean of each channel. The spatial axes stay, with size 1."""
    x = channels_last(x, layout)
    total = p.reduce("sum", as_floats(x), range(1, x.rank - 1))
    return _in_layout_like(total / sizes.product(x.shape[1:-1]), x, layout, quant)


@operator()
def global_lp_pool(
    x: Value, norm_type: float = 2, *, layout: str = "NCHW", quant: Quant | None = None
) -> Value:
    """The p-norm of each channel. The spatial axes stay, with size 1."""
    x, power = channels_last(x, layout), _norm_type(norm_type)
    total = p.reduce("sum", _raised(as_floats(x), power), range(1, x.rank - 1))
    return _in_layout_like(_raised(total, 1 / power), x, layout, quant)


max_pool1d = spatial_operator(
    "max_pool1d", max_pool, 1, """The largest element of each window over x[N, C, W]; see `max_pool2d`."""
)
max_pool2d = spatial_operator(
    "max_pool2d",
    max_pool,
    2,
    """The largest element of each window over x[N, C, H, W]. Padding takes no part.

    The stride is the window's size unless given, and `padding` is as in `conv2d`. `ceil_mode` keeps a last
    window that overhangs. `return_indices` adds each winner's row-major position in its plane.
    """,
)
max_pool3d = spatial_operator(
    "max_pool3d",
    max_pool,
    3,
    """The largest element of each window over x[N, C, D, H, W]; see `max_pool2d`.""",
)
avg_pool1d = spatial_operator(
    "avg_pool1d", avg_pool, 1, """The mean of each window over x[N, C, W]; see `avg_pool2d`."""
)
avg_pool2d = spatial_operator(
    "avg_pool2d",
    avg_pool,
    2,
    """The mean of each window over x[N, C, H, W].

    The windows are as in `max_pool2d`. Padding counts as zeros if `count_include_pad`; the overhang of
    `ceil_mode` never counts. Plain integers round to the nearest.
    """,
)
avg_pool3d = spatial_operator(
    "avg_pool3d", avg_pool, 3, """The mean of each window over x[N, C, D, H, W]; see `avg_pool2d`."""
)
lp_pool1d = spatial_operator(
    "lp_pool1d",
    lp_pool,
    1,
    """The p-norm of each window over x[N, C, W]; the windows are as in `max_pool2d`.""",
)
lp_pool2d = spatial_operator(
    "lp_pool2d",
    lp_pool,
    2,
    """The p-norm of each window over x[N, C, H, W]; the windows are as in `max_pool2d`.""",
)
lp_pool3d = spatial_operator(
    "lp_pool3d",
    lp_pool,
    3,
    """The p-norm of each window over x[N, C, D, H, W]; the windows are as in `max_pool2d`.""",
)
