"""Converters that suppress boxes which overlap a better one."""

from __future__ import annotations

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.formats.contents import scalar
from kernlet.formats.tflite.operation import Operation
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import detection
from kernlet.ops.indexing import index
from kernlet.ops.operands import whole
from kernlet.ops.shapes import taken


def detection_post_process(op: Operation, encodings: Value, scores: Value, anchors: Value) -> list[Value]:
    """Scores may start with a background class, and key points may follow each box."""
    options = op.custom_options()
    classes = whole("num_classes", options["num_classes"], 1)
    message = "got boxes {} and scores {}, expected (1, N, 4) and (1, N, {} or one more)"
    require((encodings.rank, scores.rank) == (3, 3), message, encodings.shape, scores.shape, classes)
    background = scores.shape[2] - classes
    fits = sizes.less(-1, background) * sizes.less(background, 2) * sizes.equal(scores.shape[0], 1)
    require(fits, message, encodings.shape, scores.shape, classes)
    results = detection.detection_post_process(
        index(encodings, (0, ..., slice(4))),
        index(scores, (0, ..., slice(background, None))),
        anchors,
        options["max_detections"],
        weights=[options[f"{letter}_scale"] for letter in "yxhw"],
        iou_threshold=options["nms_iou_threshold"],
        score_threshold=options["nms_score_threshold"],
        per_class=options.get("detections_per_class", 100) if options.get("use_regular_nms") else None,
        classes_per_box=options["max_classes_per_detection"],
    )
    return [index(p.cast(x, dt.float32), None) for x in results]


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
    steps = scalar(most, "max_output_size")
    kept = detection.suppressed(boxes, scores, steps, overlap_limit, score_limit, at_limit=True)
    listed = [kept.anchor] if sigma is None else [kept.anchor, taken(scores, kept.anchor, 0)]
    return [*map(kept.listed, listed), kept.total()]
