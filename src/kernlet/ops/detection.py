"""What detectors do with boxes. Results have a fixed size: a count of real entries, and zeros after."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.graph import primitives as p
from kernlet.graph.loops import Loop
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.indexing import index
from kernlet.ops.operands import Operand, flag, number, require_shape, stored, tensor, whole, wholes
from kernlet.ops.padding import pad
from kernlet.ops.promotion import real_floats
from kernlet.ops.registry import operator
from kernlet.ops.shapes import stack, taken, unstack
from kernlet.ops.sorting import top_k
from kernlet.ops.windows import channels_last

_GONE = -math.inf  # the score of a candidate that is out of the running
_MOST_GROWTH = math.log(1000 / 16)


def _numbers(name: str, given: Any, count: int | None = None) -> list[float]:
    fits = isinstance(given, Sequence) and count in (None, len(given))
    require(fits, "got {}={!r}, expected {} numbers", name, given, count or "a list of")
    return [number(name, one) for one in given]


def _operand(name: str, x: Value, *shape: sizes.Size | str) -> Value:
    x = p.cast(real_floats(x, name), dt.float32)
    require_shape(name, x, shape)
    return x


def _overlap(boxes: Value, box: Value) -> Value:
    """The intersection over union of boxes[4, N] with box[4, 1]; 0 if either has no area."""
    (top, left, bottom, right), (top2, left2, bottom2, right2) = unstack(boxes), unstack(box)
    area, area2 = (bottom - top) * (right - left), (bottom2 - top2) * (right2 - left2)
    height = p.apply("at_most", bottom, bottom2) - p.apply("at_least", top, top2)
    width = p.apply("at_most", right, right2) - p.apply("at_least", left, left2)
    shared = p.apply("at_least", height, 0) * p.apply("at_least", width, 0)
    return p.where((area > 0) & (area2 > 0), shared / (area + area2 - shared), 0)


class Detections(NamedTuple):
    """An entry for each step of the search."""

    found: Value
    group: Value
    anchor: Value

    def listed(self, entries: Value) -> Value:
        """With zeros for the steps that found nothing."""
        return p.where(index(self.found, (..., *[None] * (entries.rank - 1))), entries, 0)

    def count(self) -> Value:
        return p.reshape(p.reduce("sum", p.cast(self.found, dt.int32), [0]), ())


def search(
    scores: Value, boxes: Value, too_close: Callable[[Value], Value], steps: int, per_group: int | None = None
) -> Detections:
    """Takes the best of scores[groups, N], drops its group's rivals among boxes[4, N], and repeats."""
    groups, count = scores.shape
    require(sizes.less(0, count), "got no boxes, expected at least one")
    start = [scores, p.full([1], 0, dt.int32), p.full([1], 0, scores.dtype), p.full((groups, 1), 0, dt.int32)]
    loop = Loop(steps, start, [boxes])
    scores, _, _, takings = loop.states
    winner = loop.advance(1, p.reshape(p.reduce("argmax", scores, (0, 1)), (1,)))
    loop.advance(2, taken(p.reshape(scores, (groups * count,)), winner, 0))
    anchor, in_group = p.apply("fmod", winner, count), p.apply("equal", p.iota(groups, 0, 2), winner / count)
    rivals = too_close(_overlap(boxes, taken(boxes, anchor, 1))) | p.apply("equal", p.iota(count), anchor)
    if per_group is not None and per_group < steps:
        rivals = rivals | (loop.advance(3, takings + p.cast(in_group, dt.int32)) >= per_group)
    loop.advance(0, p.where(rivals if groups == 1 else in_group & rivals, _GONE, scores))
    winners, best = (p.reshape(history, (steps,)) for history in loop.finish()[1:3])
    return Detections(best > _GONE, winners / count, p.apply("fmod", winners, count))


def suppressed(
    boxes: Value, scores: Value, most: int, too_close: Callable[[Value], Value], least: Operand
) -> Detections:
    """`search` among boxes[N, 4], each given by two opposite corners, whose scores[N] exceed `least`."""
    boxes = _operand("boxes", boxes, "count", 4)
    scores = _operand("scores", scores, boxes.shape[0])
    corners = unstack(boxes, 1)
    ends = [
        p.apply(end, corners[axis], corners[axis + 2]) for end in ("minimum", "maximum") for axis in (0, 1)
    ]
    candidates = index(p.where(scores > least, scores, _GONE), None)
    return search(candidates, stack(ends), too_close, whole("max_count", most, 1))


@operator(static=("boxes",))
def suppress_boxes(
    boxes: Value,
    scores: Value,
    max_count: int,
    *,
    iou_threshold: float = 0.5,
    score_threshold: float = -math.inf,
) -> tuple[Value, Value]:
    """The int32 indices of the best of boxes[N, 4] that overlap no better one by more than the threshold.

    Gives `max_count` of them, best first, and how many are real. Scores must exceed `score_threshold`.
    """
    limit, least = number("iou_threshold", iou_threshold), number("score_threshold", score_threshold)
    kept = suppressed(boxes, scores, max_count, lambda overlap: overlap > limit, least)
    return kept.listed(kept.anchor), kept.count()


def _decoded(
    deltas: Value, centres: Sequence[Value], extents: Sequence[Value], weights: Any, most_growth: float
) -> list[Value]:
    """The two low ends and the two high ends of boxes that deltas[..., 4] move and scale."""
    moves = [index(deltas, (..., i)) / weight for i, weight in enumerate(_numbers("weights", weights, 4))]
    middles = [moves[axis] * extents[axis] + centres[axis] for axis in (0, 1)]
    halves = [
        p.apply("exp", p.apply("at_most", moves[2 + axis], most_growth)) * 0.5 * extents[axis]
        for axis in (0, 1)
    ]
    return [middles[axis] + sign * halves[axis] for sign in (-1, 1) for axis in (0, 1)]


@operator(static=("boxes", "deltas"))
def transform_boxes(
    boxes: Value,
    deltas: Value,
    image_size: Sequence[int] | None = None,
    *,
    weights: Sequence[float] = (1, 1, 1, 1),
    max_growth: float = _MOST_GROWTH,
    inclusive: bool = False,
) -> Value:
    """Applies deltas[N, 4 * classes] (dx, dy, dw, dh, over `weights`) to boxes[N, 4] (x1, y1, x2, y2).

    Centres move by dx widths, and widths grow by exp(dw), with dw at most `max_growth`. The results are cut
    to `image_size` (height, width). If `inclusive`, as in Caffe2, x2 and y2 are the last pixels of a box.
    """
    corners = unstack(index(_operand("boxes", boxes, "count", 4), (..., None)), 1)
    numbers, extra = _operand("deltas", deltas, boxes.shape[0], "4 * classes"), flag("inclusive", inclusive)
    count, columns = numbers.shape
    require(sizes.equal(columns % 4, 0), "got deltas of shape {}, expected 4 for each class", numbers.shape)
    extents = [corners[axis + 2] - corners[axis] + extra for axis in (0, 1)]
    centres = [corners[axis] + extents[axis] * 0.5 for axis in (0, 1)]
    numbers = p.reshape(numbers, (count, columns // 4, 4))
    ends = _decoded(numbers, centres, extents, weights, number("max_growth", max_growth))
    ends[2:] = [end - extra for end in ends[2:]]
    if image_size is not None:
        limits = wholes("image_size", image_size, 2, 1)[::-1] * 2
        ends = [p.clip(end, 0, limit - extra) for end, limit in zip(ends, limits, strict=True)]
    return stored(p.reshape(stack(ends, 2), (count, columns)), tensor(boxes))


@operator(static=("anchors", "scores", "deltas"))
def generate_proposals(
    scores: Value,
    deltas: Value,
    anchors: Value,
    image_size: Sequence[int],
    *,
    stride: float = 16.0,
    max_candidates: int = 6000,
    max_count: int = 300,
    iou_threshold: float = 0.7,
    min_size: float = 0.0,
    inclusive: bool = False,
    layout: str = "NCHW",
) -> tuple[Value, Value, Value]:
    """Faster R-CNN's proposals, from scores[1, A, H, W], deltas[1, 4 * A, H, W] and anchors[A, 4].

    The anchors repeat every `stride` pixels. The `max_candidates` best go through `transform_boxes`, those
    with a side below `min_size` are dropped, and `suppress_boxes` picks among the rest. Gives `max_count`
    boxes in the type of the anchors, their scores, and how many are real.
    """
    shapes = _operand("anchors", anchors, "count", 4)
    kinds, extra = shapes.shape[0], flag("inclusive", inclusive)
    ratings = _operand("scores", channels_last(scores, layout, 2, "scores"), 1, "height", "width", kinds)
    _, height, width, _ = ratings.shape
    moves = _operand("deltas", channels_last(deltas, layout, 2, "deltas"), 1, height, width, 4 * kinds)
    total = height * width * kinds
    best, places = top_k(
        p.reshape(ratings, (total,)), sizes.minimum(total, whole("max_candidates", max_candidates, 1))
    )
    places = p.cast(places, dt.int32)
    pixels = stack([p.apply("fmod", places / kinds, width), places / (kinds * width)] * 2, 1)
    boxes = taken(shapes, p.apply("fmod", places, kinds), 0) + p.cast(pixels, dt.float32) * number(
        "stride", stride
    )
    boxes = transform_boxes(
        boxes, taken(p.reshape(moves, (total, 4)), places, 0), image_size, inclusive=extra
    )
    whole_boxes = boxes + p.constant([0, 0, extra, extra], dt.float32)
    left, top, right, bottom = unstack(whole_boxes, 1)
    is_large = p.apply("minimum", right - left, bottom - top) >= number("min_size", min_size)
    limit = number("iou_threshold", iou_threshold)
    kept = suppressed(
        whole_boxes, p.where(is_large, best, _GONE), max_count, lambda overlap: overlap > limit, _GONE
    )
    boxes, best = (kept.listed(taken(x, kept.anchor, 0)) for x in (boxes, best))
    return stored(boxes, tensor(anchors)), stored(best, tensor(scores)), kept.count()


@operator()
def prior_boxes(
    feature_size: Sequence[int],
    image_size: Sequence[int],
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    *,
    flip: bool = True,
    clip: bool = False,
    steps: Sequence[float] | None = None,
    offset: float = 0.5,
) -> Value:
    """SSD's anchors [H * W * kinds, 4] (x1, y1, x2, y2, as shares of the image), in Caffe's order.

    Each position has, for each of `min_sizes`: a square, one halfway to its entry of `max_sizes`, and a box
    for each aspect ratio, and with `flip` its inverse. Sizes and `steps` are (height, width), in pixels.
    """
    features, image = (np.array(wholes("a size", size, 2, 1)[::-1]) for size in (feature_size, image_size))
    smallest, largest, ratios = _numbers("min_sizes", min_sizes), _numbers("max_sizes", max_sizes), [1.0]
    given = _numbers("aspect_ratios", aspect_ratios)
    fits = bool(smallest) and len(largest) in (0, len(smallest)) and min(*smallest, *largest, *given, 1) > 0
    require(
        fits,
        "got the sizes {} and {} and ratios {}, expected positive ones, and max_sizes for all or none",
        smallest,
        largest,
        given,
    )
    for ratio in given:
        if not np.isclose(ratio, ratios, 0, 1e-6).any():
            ratios += [ratio, 1 / ratio][: 1 + flag("flip", flip)]
    extents = []
    for kind, side in enumerate(smallest):
        square, *others = ((side * ratio**0.5, side / ratio**0.5) for ratio in ratios)
        extents += [square, *([(side * other) ** 0.5] * 2 for other in largest[kind : kind + 1]), *others]
    step = image / features if steps is None else _numbers("steps", steps, 2)[::-1]
    centres = (
        np.stack(np.meshgrid(*map(np.arange, features)), 2)[:, :, None] + number("offset", offset)
    ) * step
    boxes = np.concatenate([(centres + sign * np.array(extents) / 2) / image for sign in (-1, 1)], 3)
    return p.constant((boxes.clip(0, 1) if flag("clip", clip) else boxes).reshape(-1, 4), dt.float32)


@operator(static=("deltas", "scores", "anchors"))
def detection_post_process(
    deltas: Value,
    scores: Value,
    anchors: Value,
    max_count: int,
    *,
    weights: Sequence[float] = (10, 10, 5, 5),
    iou_threshold: float = 0.5,
    score_threshold: float = 0.0,
    per_class: int | None = None,
    classes_per_box: int = 1,
) -> tuple[Value, Value, Value, Value]:
    """An SSD's detections, from deltas[N, 4] and anchors[N, 4] (both y, x, h, w) and scores[N, classes].

    Boxes compete by their best score, and each gives its `classes_per_box` best classes. With `per_class`,
    they compete within each class instead, which keeps at most that many. Gives float32 boxes (y1, x1, y2,
    x2), int32 classes and scores, `max_count * classes_per_box` of each, and the number of boxes found.
    """
    columns = unstack(_operand("anchors", anchors, "count", 4), 1)
    count, steps = anchors.shape[0], whole("max_count", max_count, 1)
    deltas, scores = _operand("deltas", deltas, count, 4), _operand("scores", scores, count, "classes")
    boxes = stack(_decoded(deltas, columns[:2], columns[2:], weights, math.inf))
    per_box, limit = whole("classes_per_box", classes_per_box, 1), number("iou_threshold", iou_threshold)
    rivals = scores if per_class is not None else p.reduce("max", scores, [1])
    rivals = p.transpose(p.where(rivals >= number("score_threshold", score_threshold), rivals, _GONE), (1, 0))
    per_class = None if per_class is None else whole("per_class", per_class, 1)
    kept = search(rivals, boxes, lambda overlap: overlap > limit, steps, per_class)
    if per_class is not None:
        best, labels = (
            index(x, (..., None)) for x in (p.gather(scores, [kept.anchor, kept.group], (steps,)), kept.group)
        )
        spare: list[Any] = [(0, steps * (per_box - 1)), (0, 0)]
    else:
        best, labels = top_k(taken(scores, kept.anchor, 0), sizes.minimum(per_box, scores.shape[1]))
        spare = [(0, 0), (0, per_box - best.shape[1])]

    def listed(entries: Value) -> Value:
        """From [steps, classes, ...]."""
        entries = pad(kept.listed(entries), [*spare, *[(0, 0)] * (entries.rank - 2)])
        return p.reshape(entries, (steps * per_box, *entries.shape[2:]))

    corners = p.reshape(p.transpose(taken(boxes, kept.anchor, 1), (1, 0)), (steps, 1, 4))
    return (
        listed(p.expand(corners, (*best.shape, 4))),
        listed(p.cast(labels, dt.int32)),
        listed(best),
        kept.count(),
    )
