"""Resizing, one axis at a time.

Coordinates are computed in float32, in the order in which other runtimes compute them, because that decides
which of two equally near neighbours wins. With fixed sizes they fold into tables.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.core.quant import Quant
from kernlet.core.sizes import Size
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import axes_of, choice, number, real, stored, tensor
from kernlet.ops.promotion import as_floats, from_floats
from kernlet.ops.registry import operator
from kernlet.ops.shapes import repeat, repeated, shape_of, taken
from kernlet.ops.windows import channels_first

Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_UNROLLED_TAPS = 4  # more than this many are summed by a loop


def _float(size: Size | float) -> Value:
    return p.literal(size, dt.float32)


class _Axis(NamedTuple):
    axis: int
    old: Size
    new: Size
    given_scale: float | None  # where it was given, it may differ from new / old
    region: tuple[float, float]

    @property
    def scale(self) -> Value:
        return _float(self.new) / self.old if self.given_scale is None else _float(self.given_scale)

    @property
    def whole_factor(self) -> Size | None:
        factor = sizes.quotient(self.new, self.old)
        return factor if self.given_scale in (None, factor) else None

    def sources(self, coordinates: str) -> Value:
        """Where each new position lies among the old ones."""
        position = p.cast(p.iota(self.new), dt.float32)
        several = _float(sizes.less(1, self.new)) > 0
        gaps = sizes.maximum(self.new - 1, 1)
        if coordinates == "asymmetric":
            return position / self.scale
        if coordinates == "align_corners":
            return position * (self.old - 1) / gaps
        if coordinates == "tf_crop_and_resize":
            start, end = map(_float, self.region)
            spread = start * (self.old - 1) + position * (end - start) * (self.old - 1) / gaps
            return p.where(several, spread, (start + end) * 0.5 * (self.old - 1))
        centre = (position + 0.5) / self.scale
        if coordinates == "half_pixel_symmetric":
            return _float(self.old) * 0.5 * (1 - self.new / (self.scale * self.old)) + centre - 0.5
        if coordinates == "pytorch_half_pixel":
            return p.where(several, centre - 0.5, 0)
        return centre if coordinates == "tf_half_pixel_for_nn" else centre - 0.5

    def along(self, values: Value, rank: int) -> Value:
        """Values whose first axis is this one, shaped to broadcast against a tensor of `rank` axes."""
        return p.reshape(values, (*values.shape, *(1,) * (rank - self.axis - 1)))


def _scaled(length: Size, scale: float) -> Size:
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(10_000)  # the fraction that a float32 such as 0.7 stands for
    return length * ratio.numerator // ratio.denominator


def _plan(
    x: Value, size: Any, scale: Any, axes: Any, region: Any, keep_aspect: Any, layout: str
) -> list[_Axis]:
    require((size is None) != (scale is None), "got size={} and scale={}, expected one of them", size, scale)
    given = scale if size is None else size
    if axes is None and not (isinstance(given, Sequence) and len(given) == x.rank):
        require(x.rank > 2, "got the shape {}, expected spatial axes, or an entry for every axis", x.shape)
        axes = range(2, x.rank) if channels_first(layout) else range(1, x.rank - 1)
    axes = axes_of(axes, x.rank)
    given = given if isinstance(given, Sequence) else [given] * len(axes)
    require(len(given) == len(axes), "got {} for the axes {}, expected an entry for each", given, axes)
    old = [x.shape[axis] for axis in axes]

    scales: Sequence[float | None] = [None] * len(axes)
    if size is None:
        scales = factors = [number("scale", factor) for factor in given]
        require(
            all(0 < factor < math.inf for factor in factors), "got scale={}, expected positive numbers", scale
        )
        new = [_scaled(length, factor) for length, factor in zip(old, factors, strict=True)]
    else:
        new = list(shape_of("size", given))
    if size is not None and keep_aspect is not None:
        if not all(isinstance(length, int) and length > 0 for length in (*old, *new)):
            raise UnsupportedError(
                f"got keep_aspect for the sizes {old} and {new}, expected fixed positive sizes"
            )
        pick = (
            min if choice("keep_aspect", keep_aspect, ("not_larger", "not_smaller")) == "not_larger" else max
        )
        common = pick(sizes.guess(a) / sizes.guess(b) for a, b in zip(new, old, strict=True))
        scales, new = [common] * len(axes), [int(common * sizes.guess(length) + 0.5) for length in old]

    region = [(0, 1)] * len(axes) if region is None else region
    pairs = isinstance(region, Sequence) and all(
        isinstance(pair, Sequence) and len(pair) == 2 for pair in region
    )
    require(pairs and len(region) == len(axes), "got region={}, expected (start, end) for each axis", region)
    regions = [(number("region", start), number("region", end)) for start, end in region]
    return [_Axis(*fields) for fields in zip(axes, old, new, scales, regions, strict=True)]


def nearest(x: Value, axis: int, sources: Value, rounding: str) -> Value:
    """The entries along an axis at the rounded `sources`."""
    if rounding in ("floor", "round_prefer_ceil"):
        rounded = p.apply("floor", sources if rounding == "floor" else sources + 0.5)
    else:
        rounded = -p.apply("floor", -sources if rounding == "ceil" else 0.5 - sources)
    positions = p.clip(p.cast(rounded, dt.int32), 0, x.shape[axis] - 1)
    known, factor = fold.known_numbers(positions), sizes.quotient(sources.shape[0], x.shape[axis])
    if (
        known is not None
        and isinstance(factor, int)
        and factor
        and (known == np.arange(len(known)) // factor).all()
    ):
        return repeat(x, factor, axis)
    return taken(x, positions, axis)


def _repeats(coordinates: str, rounding: str) -> bool:
    """Whether the nearest neighbours of an enlargement by a whole factor are plain repetitions."""
    if coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        return rounding == "floor"
    return "half_pixel" in coordinates and rounding.startswith("round")


class Filter(NamedTuple):
    cubic: float | None  # the coefficient; None for linear
    antialias: bool = False
    exclude_outside: bool = False

    def weights(self, distance: Value) -> Value:
        if self.cubic is None:
            return p.apply("at_least", 1 - distance, 0)
        near = ((self.cubic + 2) * distance - (self.cubic + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * self.cubic
        return p.where(distance <= 1, near, p.where(distance < 2, far, 0))

    def reach(self, plan: _Axis) -> Size:
        """How many old positions on each side can matter."""
        radius = 1 if self.cubic is None else 2
        if not self.antialias:
            return radius
        if plan.given_scale is not None:
            return math.ceil(radius / min(plan.given_scale, 1))
        return sizes.maximum(sizes.ceil_div(radius * plan.old, sizes.maximum(plan.new, 1)), radius)

    def interpolate(self, x: Value, plan: _Axis, sources: Value) -> Value:
        reach, sources = self.reach(plan), p.reshape(sources, (plan.new, 1))
        neighbours = p.cast(p.apply("floor", sources), dt.int32) + (p.iota(2 * reach, 1, 2) + (1 - reach))
        distance = p.apply("abs", p.cast(neighbours, dt.float32) - sources)
        weights = self.weights(distance * p.apply("at_most", plan.scale, 1) if self.antialias else distance)
        if self.exclude_outside:
            weights = p.where((neighbours >= 0) & (neighbours < plan.old), weights, 0)
        if self.exclude_outside or self.antialias:
            weights = weights / p.reduce("sum", weights, [1])
        weights = p.cast(weights, x.dtype)

        if not sizes.at_most(2 * reach, _UNROLLED_TAPS):
            total = p.reduce(
                "sum", taken(x, neighbours, plan.axis) * plan.along(weights, x.rank), [plan.axis + 1]
            )
            return p.reshape(total, (*total.shape[: plan.axis + 1], *total.shape[plan.axis + 2 :]))
        terms = []
        for tap in range(sizes.guess(2 * reach)):
            position, weight = (
                p.reshape(p.slice_axis(table, 1, tap, 1), (plan.new,)) for table in (neighbours, weights)
            )
            terms.append(taken(x, position, plan.axis) * plan.along(weight, x.rank))
        return sum(terms[1:], terms[0])


@operator(static=("x",))
def resize(
    x: Value,
    size: Sequence[Size] | Size | None = None,
    scale: Sequence[float] | float | None = None,
    *,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    region: Sequence[tuple[float, float]] | None = None,
    extrapolation: float = 0.0,
    keep_aspect: str | None = None,
    axes: Sequence[int] | None = None,
    layout: str = "NCHW",
    quant: Quant | None = None,
) -> Value:
    """Resamples to a `size` or by a `scale`, with "nearest", "linear" or "cubic" interpolation.

    It resizes `axes`; by default all of them if there is an entry for each, else the spatial ones.
    `coordinates` and `rounding` take the names of ONNX's Resize. "tf_crop_and_resize" reads the `region`
    (start and end for each axis, from 0 to 1) and gives `extrapolation` outside x. `keep_aspect`, either
    "not_larger" or "not_smaller", makes `size` a bound. Plain integers round to the nearest.
    """
    x, mode = tensor(x), choice("mode", mode, ("nearest", "linear", "cubic"))
    coordinates, rounding = (
        choice("coordinates", coordinates, get_args(Coordinates)),
        choice("rounding", rounding, get_args(Rounding)),
    )
    cubic = number("cubic_coefficient", cubic_coefficient) if mode == "cubic" else None
    cropping = coordinates == "tf_crop_and_resize"
    plans = _plan(x, size, scale, axes, region if cropping else None, keep_aspect, layout)
    plans = [plan for plan in plans if plan.whole_factor != 1 or plan.region != (0, 1)]
    # The axis that shrinks most goes first, so that later ones have the least to do.
    plans.sort(key=lambda plan: (sizes.guess(plan.new) / max(sizes.guess(plan.old), 1), -plan.axis))

    result = x if mode == "nearest" else as_floats(x)
    inside = p.literal(True, dt.bool_)
    counts: list[Size] = [1] * x.rank  # of plain repetitions, which one copy makes for all axes
    for plan in plans:
        sources = plan.sources(coordinates)
        if mode != "nearest":
            result = Filter(cubic, antialias, exclude_outside).interpolate(result, plan, sources)
        elif (factor := plan.whole_factor) is not None and _repeats(coordinates, rounding):
            counts[plan.axis] = factor
        else:
            result = nearest(result, plan.axis, sources, rounding)
        inside = inside & plan.along((sources >= 0) & (sources <= plan.old - 1), x.rank)
    if any(count != 1 for count in counts):
        result = repeated(result, counts, each_element=True)
    if cropping:
        result = real(result)
        result = p.where(
            inside,
            result,
            p.cast(p.constant(number("extrapolation", extrapolation), dt.float32), result.dtype),
        )
    if mode != "nearest":
        return from_floats(result, x, quant)
    return stored(real(result), x, quant) if cropping or quant not in (None, x.quant) else result
