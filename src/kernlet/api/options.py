"""Checks of the options that `configure` and `load` share."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from kernlet.core import dtypes
from kernlet.core.errors import ValidationError

_MOST_THREADS = 256


def checked_threads(threads: Any) -> int | None:
    if threads is not None and not (isinstance(threads, Integral) and 1 <= int(threads) <= _MOST_THREADS):
        raise ValidationError(f"got threads={threads!r}, expected a whole number from 1 to {_MOST_THREADS}")
    return None if threads is None else int(threads)


def checked_precision(precision: Any) -> dtypes.DType | None:
    """The half-precision type that the caller allows, if any."""
    try:
        dtype = dtypes.float32 if precision is None else dtypes.parse(precision)
        if dtype.is_half or dtype is dtypes.float32:
            return dtype if dtype.is_half else None
    except ValidationError:
        pass
    raise ValidationError(f"got precision={precision!r}, expected None, 'float32', 'bfloat16' or 'float16'")
