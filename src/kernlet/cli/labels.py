"""Files that name a classifier's classes."""

from __future__ import annotations

from pathlib import Path

import charset_normalizer

from kernlet.core.errors import ValidationError


def read_labels(path: Path, classes: int) -> list[str]:
    """One name a line."""
    try:
        text: object = path.read_text("utf-8-sig")  # a guess would take mixed scripts for Windows-1252
    except UnicodeDecodeError:
        text = charset_normalizer.from_path(path, cp_isolation=["utf_16", "cp1252"]).best()
    if text is None:
        raise ValidationError(f"cannot read {path}: expected text in UTF-8, with one label a line")
    labels = [line.strip() for line in str(text).splitlines() if line.strip()]
    # TensorFlow's ImageNet classifiers have a first class that the others lack.
    if len(labels) == classes + 1 and labels[0].strip("_").lower() == "background":
        del labels[0]
    if len(labels) != classes:
        raise ValidationError(f"got {len(labels)} labels in {path}, expected {classes}: one for each class")
    return labels
