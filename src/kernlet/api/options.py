"""Checks of the options that `configure` and `load` share."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from kernlet.core.errors import ValidationError

_MOST_THREADS = 256


def checked_threads(threads: Any) -> int | None:
    if threads is not None and not (isinstance(threads, Integral) and 1 <= int(threads) <= _MOST_THREADS):
        raise ValidationError(f"got threads={threads!r}, expected a whole number from 1 to {_MOST_THREADS}")
    return None if threads is None else int(threads)
