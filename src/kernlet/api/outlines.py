"""What a model file declares about itself. It is cached, so that a warm start imports no reader."""

from __future__ import annotations

import importlib
import json
from typing import Any

from kernlet.core import cache


def format_of(data: memoryview) -> str:
    return "tflite" if bytes(data[4:7]) == b"TFL" else "onnx"


def outline(form: str, data: memoryview) -> dict[str, Any]:
    """See the `outline` module of each format."""

    def read() -> bytes:
        return json.dumps(importlib.import_module(f"kernlet.formats.{form}.outline").outline(data)).encode()

    return json.loads(cache.remembered(cache.key("outline", form, data), read))
