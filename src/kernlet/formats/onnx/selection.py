"""Converters for the operators whose result's size depends on the data."""

from __future__ import annotations

from typing import Any, Literal

from kernlet.core import dtypes as dt
from kernlet.formats.onnx.binding import Context
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.value import VIEWS, Value
from kernlet.ops import ranges, selection, shapes


def non_zero(x: Value) -> Value:
    """A repeated 1 is how older exporters spell a range."""
    source = x
    while source.op in VIEWS or (source.attrs.get("function") == "cast" and not source.is_constant):
        source = source.inputs[0]
    if x.rank == 1 and (numbers := fold.known_numbers(source)) is not None and (numbers == 1).all():
        return shapes.expand_dims(ranges.arange(x.shape[0]))
    if x.rank == 0:
        return p.full((0, *selection.nonzero(shapes.flatten(x))[0].shape), 0, dt.int64)
    return shapes.stack(selection.nonzero(x))


def unique(x: Value, *, axis: int | None = None, sorted: int, node: Context) -> Any:
    x, more = shapes.flatten(x) if axis is None else x, node.outputs > 1
    return selection.unique(x, more, more, more, axis, sorted=bool(sorted))


def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: Literal[0, 1],
) -> Value:
    most_or_0, overlap_or_0 = (0 if x is None else x for x in (most, overlap))
    return selection.non_max_suppression(
        boxes, scores, most_or_0, overlap_or_0, least, centered=bool(center_point_box)
    )
