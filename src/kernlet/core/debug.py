"""KERNLET_DEBUG: generated source and timings on the standard error stream."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable


def show(message: Callable[[], str]) -> None:
    if os.environ.get("KERNLET_DEBUG", "0") not in ("", "0"):
        print(message(), file=sys.stderr)
