"""What the drop-ins for other runtimes share."""

from __future__ import annotations

import importlib
import json
import os
from typing import Any

from kernlet.api.options import MOST_THREADS
from kernlet.core import cache

DEVICE_VARIABLE = "KERNLET_DEVICE"


def device_for(wanted: str) -> str:
    """KERNLET_DEVICE overrules a program, most of which ask for the CPU whatever the machine has."""
    return os.environ.get(DEVICE_VARIABLE) or wanted


def threads_for(wanted: int | None) -> int | None:
    """Both runtimes take 0 or less for their default."""
    return min(wanted, MOST_THREADS) if wanted and wanted > 0 else None


def outline(form: str, data: memoryview) -> dict[str, Any]:
    """What a file of the format declares. It is cached, so that a warm start imports no reader."""

    def read() -> bytes:
        return json.dumps(importlib.import_module(f"kernlet.formats.{form}.outline").outline(data)).encode()

    return json.loads(cache.remembered(cache.key("outline", form, data), read))
