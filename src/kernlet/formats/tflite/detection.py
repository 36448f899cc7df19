"""Converters that suppress boxes which overlap a better one.

The number of results is fixed, so the greedy search is written out: one step for each detection.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.formats.reading import scalar
from kernlet.formats.tflite.operation import Operation
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.indexing import index
from kernlet.ops.operands import real, whole
from kernlet.ops.padding import pad
from kernlet.ops.shapes import stack, taken
from kernlet.ops.sorting import top_k

_GONE = -float("inf")  # the score of a candidate that is out of the running
_MAX_DETECTIONS = 2000


class _Detections(NamedTuple):
    """An entry for each step of the search."""

    found: Value
    group: Value
    anchor: Value


def _decoded(encodings: Value, anchors: Value, options: dict[str, Any]) -> Value:
    """[4, anchors]: top, left, bottom and right, from offsets to the anchors' centres and sizes."""
    low, high = [], []
    for axis, (centre_scale, size_scale) in enumerate([("y_scale", "h_scale"), ("x_scale", "w_scale")]):
        shift, growth = (index(encodings, (..., column)) for column in (axis, axis + 2))
        middle, extent = (index(anchors, (..., column)) for column in (axis, axis + 2))
        centre = shift / float(options[centre_scale]) * extent + middle
        half = p.apply("exp", growth / float(options[size_scale])) * 0.5 * extent
        low.append(centre - half)
        high.append(centre + half)
    return stack(low + high)


def _overlap(boxes: Value, box: Value) -> Value:
    """The intersection over union of boxes[4, N] with box[4, 1]; 0 if either has no area."""
    (top, left, bottom, right), (top2, left2, bottom2, right2) = (
        [index(x, i) for i in range(4)] for x in (boxes, box)
    )
    area, area2 = (bottom - top) * (right - left), (bottom2 - top2) * (right2 - left2)
    height = p.apply("at_most", bottom, bottom2) - p.apply("at_least", top, top2)
    width = p.apply("at_most", right, right2) - p.apply("at_least", left, left2)
    shared = p.apply("at_least", height, 0) * p.apply("at_least", width, 0)
    return p.where((area > 0) & (area2 > 0), shared / (area + area2 - shared), 0)


def _search(
    scores: Value, boxes: Value, too_close: Callable[[Value], Value], steps: int, per_group: int
) -> _Detections:
    """Takes the best of scores[groups, N], drops its overlapping rivals in the same group, and repeats."""
    if steps > _MAX_DETECTIONS:
        raise UnsupportedError(f"{steps} detections, which is more than {_MAX_DETECTIONS}")
    groups, count = scores.shape
    takings = p.full((groups, 1), 0, dt.int32)
    winners, winning_scores = [], []
    for _ in range(steps):
        winner = p.reshape(p.reduce("argmax", scores, (0, 1)), (1,))
        winners.append(winner)
        winning_scores.append(taken(p.reshape(scores, (groups * count,)), winner, 0))
        anchor = p.apply("fmod", winner, count)
        rivals = too_close(_overlap(boxes, taken(boxes, anchor, 1)))
        rivals = rivals | p.apply("equal", p.iota(count), anchor)
        in_group = p.apply("equal", p.iota(groups, 0, 2), winner / count)
        if per_group < steps:
            takings = takings + p.cast(in_group, dt.int32)
            rivals = rivals | (takings >= per_group)
        scores = p.where(rivals if groups == 1 else in_group & rivals, _GONE, scores)
    chosen = p.concat(winners, 0)
    return _Detections(p.concat(winning_scores, 0) > _GONE, chosen / count, p.apply("fmod", chosen, count))


def detection_post_process(op: Operation, encodings: Value, scores: Value, anchors: Value) -> list[Value]:
    """Decodes an SSD's boxes. Gives boxes, classes, scores and their number; unused entries are 0."""
    options = op.custom_options()
    steps, classes, per_box = (
        whole(name, options[name], 1)
        for name in ("max_detections", "num_classes", "max_classes_per_detection")
    )
    message = "got boxes {}, scores {} and anchors {}, expected (1, N, 4), (1, N, {} or one more) and (N, 4)"
    details = (encodings.shape, scores.shape, anchors.shape, classes)
    require((encodings.rank, scores.rank, anchors.rank) == (3, 3, 2), message, *details)
    count, background = anchors.shape[0], scores.shape[2] - classes
    require(sizes.less(-1, background) * sizes.less(background, 2), message, *details)
    encodings, scores = (p.reshape(real(x), (count, x.shape[2])) for x in (encodings, scores))
    scores = p.slice_axis(scores, 1, background, classes)
    boxes = _decoded(encodings, real(anchors), options)

    def search(candidates: Value, per_group: int) -> _Detections:
        candidates = p.where(candidates >= float(options["nms_score_threshold"]), candidates, _GONE)
        limit = float(options["nms_iou_threshold"])
        return _search(candidates, boxes, lambda overlap: overlap > limit, steps, per_group)

    if options.get("use_regular_nms"):
        per_class = whole("detections_per_class", options.get("detections_per_class", 100), 1)
        found, labels, chosen = search(p.transpose(scores, (1, 0)), per_class)
        best = p.gather(scores, [chosen, labels], (steps,))
        labels, best = (p.reshape(x, (steps, 1)) for x in (labels, best))
        spare = [(0, steps * (per_box - 1)), (0, 0)]
    else:  # boxes compete by their best class alone
        found, _, chosen = search(p.reshape(p.reduce("max", scores, [1]), (1, count)), steps)
        best, labels = top_k(taken(scores, chosen, 0), min(per_box, classes))
        spare = [(0, 0), (0, per_box - min(per_box, classes))]

    def listed(entries: Value) -> Value:
        """[steps, labels, width] as the output has it."""
        entries = p.where(p.reshape(found, (steps, 1, 1)), p.cast(entries, dt.float32), 0)
        return p.reshape(pad(entries, [*spare, (0, 0)]), (1, steps * per_box, entries.shape[2]))

    corners = p.reshape(p.transpose(taken(boxes, chosen, 1), (1, 0)), (steps, 1, 4))
    columns = [index(listed(index(x, (..., None))), (..., 0)) for x in (labels, best)]
    return [
        listed(p.expand(corners, (*best.shape, 4))),
        *columns,
        p.reduce("sum", p.cast(found, dt.float32), [0]),
    ]


def non_max_suppression(
    op: Operation,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap_limit: Value,
    score_limit: Value,
    sigma: Value | None = None,
) -> list[Value]:
    """The chosen indices, with `sigma` their scores too, and their number. Unused entries are 0."""
    if sigma is not None and scalar(sigma, "soft_nms_sigma") != 0:
        raise UnsupportedError("soft suppression")
    steps = whole("max_output_size", scalar(most, "max_output_size"), 1)
    corners = p.reshape(p.transpose(boxes, (1, 0)), (2, 2, *scores.shape))  # any two opposite ones
    corners = p.reshape(stack([p.reduce(end, corners, [0]) for end in ("min", "max")]), (4, *scores.shape))
    candidates = index(p.where(scores > score_limit, scores, _GONE), None)
    found, _, chosen = _search(candidates, corners, lambda overlap: overlap >= overlap_limit, steps, steps)
    listed = [chosen] if sigma is None else [chosen, taken(scores, chosen, 0)]
    total = p.reshape(p.reduce("sum", p.cast(found, dt.int32), [0]), ())
    return [*(p.where(found, entries, 0) for entries in listed), total]
