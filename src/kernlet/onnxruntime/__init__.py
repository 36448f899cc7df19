"""ONNX Runtime's Python interface, served by Kernlet: `import kernlet.onnxruntime as ort`."""

from kernlet.onnxruntime.binding import IOBinding, OrtValue
from kernlet.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from kernlet.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from kernlet.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg

__version__ = "1.32.0"  # of the interface, which programs compare with the least that they need
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
]


def get_version_string() -> str:
    return __version__


def _nothing_to_do(*arguments: object, **keywords: object) -> None:
    """Kernlet has no log, sends no telemetry, and finds its own libraries."""


set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _nothing_to_do
disable_telemetry_events = enable_telemetry_events = _nothing_to_do
