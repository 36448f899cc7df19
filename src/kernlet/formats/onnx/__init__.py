"""The ONNX reader."""

from kernlet.formats.onnx.reader import read

__all__ = ["read"]
