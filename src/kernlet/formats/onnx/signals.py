"""Converters for Fourier transforms and mel filters. The windows are expanded from their function bodies."""

from __future__ import annotations

import numpy as np

from kernlet.core.dtypes import DType
from kernlet.formats.contents import scalar
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import fourier
from kernlet.ops.indexing import index
from kernlet.ops.operands import axis_of, real, require_shape, whole


def dft(
    x: Value, length: Value | None = None, axis: Value | int = -2, *, inverse: int, onesided: int
) -> Value:
    axis = axis_of(scalar(axis, "an axis") if isinstance(axis, Value) else axis, x.rank)
    n = None if length is None else scalar(length, "a length")
    result = fourier.transform(x, n, axis, inverse=bool(inverse), onesided=bool(onesided))
    return index(result, (..., None)) if inverse and onesided else result


def stft(
    x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    x = index(x, (..., None)) if x.rank == 2 else x  # as PyTorch exports it
    require_shape("a signal", x, ("batch", "samples", "parts"))
    n = (
        scalar(length, "a length")
        if length is not None
        else x.shape[1]
        if window is None
        else window.shape[0]
    )
    framed = real(fourier.frames(x, 1, n, scalar(step, "a step")))
    if window is not None:
        require_shape("a window", window, (n,))
        framed = framed * index(real(window), (..., None))
    return p.cast(fourier.transform(framed, n, 2, onesided=bool(onesided)), x.dtype)


def mel_weight_matrix(*inputs: Value, output_datatype: DType) -> Value:
    """Unlike those of `mel_filters`, the corners of these triangles are rounded down to bins."""
    count, n, rate, low, high = (scalar(x, "the form of mel filters") for x in inputs)
    count, n = whole("num_mel_bins", count, 0), whole("dft_length", n, 1)
    require(
        0 <= low <= high <= rate / 2, "got {} to {} Hz, expected a range within 0 to {}", low, high, rate / 2
    )
    corners = fourier.mel_spaced(low, high, np.arange(count + 2) / (count + 2)) * (n + 1) // rate
    offsets, gaps = np.arange(n // 2 + 1)[:, None] - corners[1:-1], np.diff(corners)
    slopes = np.abs(offsets) / np.maximum(np.where(offsets < 0, gaps[:-1], gaps[1:]), 1)
    return p.cast(p.constant((1 - slopes).clip(0)), output_datatype)
