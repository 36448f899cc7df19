"""What a model file declares about itself. It is cached, so that a warm start imports no reader."""

from __future__ import annotations

import importlib
import json
from typing import Any

from kernlet.core import cache
from kernlet.core.files import File


def format_of(file: File) -> str:
    return "tflite" if bytes(file.read()[4:7]) == b"TFL" else "onnx"


def outline(form: str, file: File) -> dict[str, Any]:
    """See the `outline` module of each format."""

    def read() -> bytes:
        reader = importlib.import_module(f"kernlet.formats.{form}.outline")
        return json.dumps(reader.outline(file.read())).encode()

    return json.loads(cache.remembered(cache.key("outline", form, file.digest), read))
