"""What the drop-ins for other runtimes share."""

from __future__ import annotations

import os

from kernlet.core.limits import MAX_THREADS

DEVICE_VARIABLE = "KERNLET_DEVICE"


def device_for(wanted: str) -> str:
    """KERNLET_DEVICE overrules a program, most of which ask for the CPU whatever the machine has."""
    return os.environ.get(DEVICE_VARIABLE) or wanted


def threads_for(wanted: int | None) -> int | None:
    """Both runtimes take 0 or less for their default."""
    return min(wanted, MAX_THREADS) if wanted and wanted > 0 else None
