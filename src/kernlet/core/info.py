"""The description of a tensor, without its data."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernlet.core import dtypes
from kernlet.core.errors import ValidationError
from kernlet.core.quant import Quant

MAX_RANK = 16


@dataclass(frozen=True, init=False)
class TensorInfo:
    """A shape, a type and perhaps a quantization. A name in the shape is a size known only at run time."""

    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]
    quant: Quant | None

    def __init__(
        self, shape: Iterable[int | str], dtype: Any = "float32", quant: Quant | None = None
    ) -> None:
        try:
            sizes = tuple(size if isinstance(size, str) else operator.index(size) for size in shape)
        except TypeError:
            sizes = None
        if (
            sizes is None
            or isinstance(shape, str)
            or any(isinstance(size, int) and size < 0 for size in sizes)
        ):
            raise ValidationError(f"got the shape {shape!r}, expected a tuple of sizes (0 or more) and names")
        if len(sizes) > MAX_RANK:
            raise ValidationError(f"got {len(sizes)} axes, expected at most {MAX_RANK}")
        element = dtypes.parse(dtype)
        if quant is not None:
            if not isinstance(quant, Quant):
                raise ValidationError(f"got quant={quant!r}, expected a kernlet.Quant")
            quant.check(sizes, element)
        self.__dict__.update(shape=sizes, dtype=element.numpy, quant=quant)
