"""TFLite_Detection_PostProcess: decodes an SSD's boxes and suppresses those that overlap a better one.

The number of results is fixed, so the greedy search is written out: one step for each detection.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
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


def _search(scores: Value, boxes: Value, options: dict[str, Any], steps: int, per_group: int) -> _Detections:
    """Takes the best of scores[groups, N], drops its overlapping rivals in the same group, and repeats."""
    groups, count = scores.shape
    scores = p.where(scores >= float(options["nms_score_threshold"]), scores, _GONE)
    takings = p.full((groups, 1), 0, dt.int32)
    winners, winning_scores = [], []
    for _ in range(steps):
        winner = p.reshape(p.reduce("argmax", scores, (0, 1)), (1,))
        winners.append(winner)
        winning_scores.append(taken(p.reshape(scores, (groups * count,)), winner, 0))
        anchor = p.apply("fmod", winner, count)
        rivals = _overlap(boxes, taken(boxes, anchor, 1)) > float(options["nms_iou_threshold"])
        rivals = rivals | p.apply("equal", p.iota(count), anchor)
        in_group = p.apply("equal", p.iota(groups, 0, 2), winner / count)
        if per_group < steps:
            takings = takings + p.cast(in_group, dt.int32)
            rivals = rivals | (takings >= per_group)
        scores = p.where(rivals if groups == 1 else in_group & rivals, _GONE, scores)
    chosen = p.concat(winners, 0)
    return _Detections(p.concat(winning_scores, 0) > _GONE, chosen / count, p.apply("fmod", chosen, count))


def detection_post_process(op: Operation, encodings: Value, scores: Value, anchors: Value) -> list[Value]:
    """Boxes, classes, scores and their number. Unused entries are 0."""
    options = op.custom_options()
    steps, classes, per_box = (
        whole(name, options[name], 1)
        for name in ("max_detections", "num_classes", "max_classes_per_detection")
    )
    if steps > _MAX_DETECTIONS:
        raise UnsupportedError(f"max_detections={steps}, which is more than {_MAX_DETECTIONS}")
    message = "got boxes {}, scores {} and anchors {}, expected (1, N, 4), (1, N, {} or one more) and (N, 4)"
    details = (encodings.shape, scores.shape, anchors.shape, classes)
    require((encodings.rank, scores.rank, anchors.rank) == (3, 3, 2), message, *details)
    count, background = anchors.shape[0], scores.shape[2] - classes
    require(sizes.less(-1, background) * sizes.less(background, 2), message, *details)
    encodings, scores = (p.reshape(real(x), (count, x.shape[2])) for x in (encodings, scores))
    scores = p.slice_axis(scores, 1, background, classes)
    boxes = _decoded(encodings, real(anchors), options)

    if options.get("use_regular_nms"):
        per_class = whole("detections_per_class", options.get("detections_per_class", 100), 1)
        found, labels, chosen = _search(p.transpose(scores, (1, 0)), boxes, options, steps, per_class)
        best = p.gather(scores, [chosen, labels], (steps,))
        labels, best = (p.reshape(x, (steps, 1)) for x in (labels, best))
        spare = [(0, steps * (per_box - 1)), (0, 0)]
    else:  # boxes compete by their best class alone
        found, _, chosen = _search(
            p.reshape(p.reduce("max", scores, [1]), (1, count)), boxes, options, steps, steps
        )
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
