"""Complex tensors, which a Fourier transform makes. Each lives as two real ones, and only inside a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from kernlet.core.errors import UnsupportedError
from kernlet.formats.contents import numbers
from kernlet.formats.tflite.operation import Operation
from kernlet.graph.value import Value
from kernlet.ops import fourier, shapes, transcendental

_MOVES = {
    "CONCATENATION",
    "EXPAND_DIMS",
    "GATHER",
    "PACK",
    "RESHAPE",
    "SLICE",
    "SQUEEZE",
    "STRIDED_SLICE",
    "TRANSPOSE",
}
_READERS = {"COMPLEX_ABS", "IMAG", "REAL"}


class Complex(NamedTuple):
    real: Value
    imaginary: Value


def rfft2d(op: Operation, x: Value, lengths: Value) -> list[Any]:
    height, width = numbers(lengths, "a length")
    spectrum = fourier.rfft(x, width)
    if (height, x.shape[-2]) != (1, 1):
        spectrum = fourier.fft(spectrum, height, -2)
    return [Complex(*shapes.unstack(spectrum, -1))]


def magnitude(op: Operation, x: Complex) -> Value:
    return transcendental.hypot(*x)


def converted(operator: str, convert: Callable[..., Any], *inputs: Any) -> Any:
    """What `convert` gives for inputs of which some may be complex."""
    if operator in _READERS or not any(isinstance(x, Complex) for x in inputs):
        return convert(*inputs)
    if operator not in _MOVES | {"CAST", "SHAPE"}:
        raise UnsupportedError("tensors of type COMPLEX64")
    parts = [convert(*(x[part] if isinstance(x, Complex) else x for x in inputs)) for part in (0, 1)]
    return [Complex(*parts)] if operator in _MOVES else parts[0]  # a cast keeps the real part
