"""The TFLite reader."""

from kernlet.formats.tflite.reader import read

__all__ = ["read"]
