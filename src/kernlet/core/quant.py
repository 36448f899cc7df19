"""Quantization parameters."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kernlet.core.dtypes import DType
from kernlet.core.errors import ValidationError


@dataclass(frozen=True, init=False)
class Quant:
    """A stored integer q stands for (q - zero_point) * scale.

    With `axis`, `scale` and `zero_point` hold one entry for each position along that axis.
    """

    scale: Any  # a float, or a tuple of them
    zero_point: Any  # an int, or a tuple of them
    axis: int | None

    def __init__(self, scale: Any, zero_point: Any = 0, axis: int | None = None) -> None:
        try:
            scales, zeros = np.broadcast_arrays(
                np.asarray(scale, np.float64), np.asarray(zero_point, np.float64)
            )
            axis = None if axis is None else operator.index(axis)
        except (TypeError, ValueError):
            raise ValidationError(
                f"Quant: got scale {scale!r}, zero_point {zero_point!r} and axis {axis!r}, "
                "expected numbers, or equally long lists of them and an axis"
            ) from None
        limits = np.finfo(np.float32)
        if not np.all((scales >= limits.smallest_subnormal) & (scales <= limits.max)):
            raise ValidationError(f"Quant: got the scale {scale}, expected a positive finite float32 number")
        if not np.all((zeros == np.rint(zeros)) & (np.abs(zeros) < 2**32)):
            raise ValidationError(f"Quant: got the zero point {zero_point}, expected a whole number")
        zeros = zeros.astype(np.int64)
        if scales.size == 1:
            fields = {"scale": scales.item(), "zero_point": zeros.item(), "axis": None}
        elif scales.ndim == 1 and axis is not None:
            fields = {"scale": tuple(scales.tolist()), "zero_point": tuple(zeros.tolist()), "axis": axis}
        else:
            raise ValidationError(
                f"Quant: got scales of shape {scales.shape} and axis={axis}, "
                "expected one scale, or a list of them and the axis that they lie along"
            )
        self.__dict__.update(fields)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.scale, self.zero_point, self.axis or 0))

    def check(self, shape: Sequence[object], dtype: DType) -> None:
        """Raises unless this can describe a tensor of that shape and type."""
        if not dtype.is_integer or dtype.size > 4:
            raise ValidationError(f"got a quantized {dtype} tensor, expected integers of 8, 16 or 32 bits")
        if not dtype.lowest <= np.min(self.zero_point) <= np.max(self.zero_point) <= dtype.highest:
            raise ValidationError(
                f"got the zero point {self.zero_point} for {dtype}, "
                f"expected {dtype.lowest} to {dtype.highest}"
            )
        if self.axis is not None and not (
            -len(shape) <= self.axis < len(shape) and shape[self.axis] == len(self.scale)
        ):
            raise ValidationError(
                f"got {len(self.scale)} scales along axis {self.axis} of shape {tuple(shape)}, "
                "expected one for each position along an axis"
            )
