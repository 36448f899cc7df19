"""Changes of type, and moves between real and quantized numbers."""

from __future__ import annotations

from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core.quant import Quant
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import choice, quantized, real, tensor
from kernlet.ops.promotion import real_floats
from kernlet.ops.registry import operator


def saturates(overflow: Any) -> bool:
    return choice("overflow", overflow, ("wrap", "saturate")) == "saturate"


def saturating_cast(x: Value, dtype: dt.DType) -> Value:
    if x.dtype.is_integer and dtype.is_integer:  # floats always saturate
        if x.dtype.lowest < dtype.lowest:
            x = p.apply("at_least", x, dtype.lowest)
        if x.dtype.highest > dtype.highest:
            x = p.apply("at_most", x, dtype.highest)
    return p.cast(x, dtype)


@operator()
def astype(x: Value, dtype: Any, *, overflow: str = "wrap") -> Value:
    """The numbers that x stands for, in another type.

    Floats truncate and always saturate, with NaN giving 0. Integers wrap, or saturate if asked to.
    """
    x = tensor(x)
    convert = saturating_cast if saturates(overflow) else p.cast
    return convert(real(x) if x.quant else x, dt.parse(dtype))


@operator()
def cast(x: Value, dtype: Any, *, overflow: str = "wrap") -> Value:
    """Another name for `astype`."""
    return astype(x, dtype, overflow=overflow)


@operator()
def quantize(x: Value, quant: Quant, dtype: Any = None) -> Value:
    """round(x / scale) + zero_point, with ties to even, saturated. A quantized x is requantized.

    Without `dtype`, that keeps its type, and floats become int8, or uint8 if a zero point is above 127.
    """
    x, numbers = tensor(x), real_floats(x)
    require(isinstance(quant, Quant), "got quant={!r}, expected a kernlet.Quant", quant)
    if dtype is None:
        zero_points = [quant.zero_point] if quant.axis is None else quant.zero_point
        dtype = x.dtype if x.quant else dt.uint8 if max(zero_points) > 127 else dt.int8
    return quantized(numbers, quant, dt.parse(dtype))


@operator()
def dequantize(x: Value, dtype: Any = "float32") -> Value:
    """(x - zero_point) * scale."""
    x, dtype = tensor(x), dt.parse(dtype)
    require(x.quant is not None, "got a plain {} tensor, expected a quantized Tensor", x.dtype)
    require(dtype.is_float, "got dtype={}, expected a float type", dtype)
    return p.cast(real(x), dtype)


@operator()
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """Plain uint8 numbers with the scale and zero point that fit the range of x and 0, as in ONNX."""
    x = p.cast(real_floats(x), dt.float32)
    low, high = (p.reshape(p.reduce(extreme, x, range(x.rank)), ()) for extreme in ("min", "max"))
    low, high = p.apply("at_most", low, 0), p.apply("at_least", high, 0)
    scale = p.where(low < high, (high - low) / 255, 1)
    zero_point = p.quantize(-low, scale, p.literal(0, dt.uint8))
    return p.quantize(x, scale, zero_point), scale, zero_point
