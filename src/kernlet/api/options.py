"""Checks of the options that `configure` and `load` share."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from kernlet.backends import registry
from kernlet.backends.device import Device
from kernlet.core import dtypes
from kernlet.core.errors import ValidationError
from kernlet.core.limits import MAX_THREADS

_TUNING_SECONDS = 60.0


def checked_threads(threads: Any) -> int | None:
    if threads is not None and not (isinstance(threads, Integral) and 1 <= int(threads) <= MAX_THREADS):
        raise ValidationError(f"got threads={threads!r}, expected a whole number from 1 to {MAX_THREADS}")
    return None if threads is None else int(threads)


def checked_tune(tune: Any) -> float:
    """The seconds that the tuner may take."""
    if isinstance(tune, bool | np.bool_):
        return _TUNING_SECONDS if tune else 0.0
    if not isinstance(tune, Real) or not 0 <= float(tune) < math.inf:
        raise ValidationError(f"got tune={tune!r}, expected True, False or a number of seconds")
    return float(tune)


def checked_device(spec: Any) -> Device | None:
    """None for "auto"."""
    return None if isinstance(spec, str) and spec == "auto" else registry.device(spec)


def checked_precision(precision: Any) -> dtypes.DType | None:
    """The half-precision type that the caller allows, if any."""
    try:
        dtype = dtypes.float32 if precision is None else dtypes.parse(precision)
        if dtype.is_half or dtype is dtypes.float32:
            return dtype if dtype.is_half else None
    except ValidationError:
        pass
    raise ValidationError(f"got precision={precision!r}, expected None, 'float32', 'bfloat16' or 'float16'")
