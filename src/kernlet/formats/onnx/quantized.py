"""Converters for quantized operators. Each is dequantize, the float operator, quantize.

Scales and zero points are operands here, since they may be computed. The compiler finds the integer form.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.dtypes import DType
from kernlet.core.errors import UnsupportedError
from kernlet.formats.onnx import arithmetic, layers
from kernlet.formats.onnx.binding import padded, with_attributes_of
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import casts, logic, normalization, products, shapes
from kernlet.ops.arithmetic import add
from kernlet.ops.operands import axis_of
from kernlet.ops.windows import channels_last as to_channels_last
from kernlet.ops.windows import in_layout


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """One for the tensor, for each position on an axis or for each block, shaped to broadcast against x."""
    if all(size == 1 for size in parameter.shape):
        return p.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if block_size:
        blocks = sizes.ceil_div(x.shape[axis], block_size)
        parameter = p.expand(parameter, (*x.shape[:axis], blocks, *x.shape[axis + 1 :]))
        return p.slice_axis(shapes.repeat(parameter, block_size, axis), axis, 0, x.shape[axis])
    if parameter.rank > 1:  # for each row or column of a batch of matrices
        p.expand(parameter, x.shape)
        return parameter
    message = "got {} scales or zero points for axis {} of {}, expected one, or one for each position"
    require(sizes.equal(parameter.shape[0], x.shape[axis]), message, parameter.shape[0], axis, x.shape)
    return p.reshape(parameter, (*parameter.shape, *(1,) * (x.rank - axis - 1)))


def _zero_point(given: Value | None, dtype: DType) -> Value:
    require(dtype.is_integer, "got quantized numbers of type {}, expected integers", dtype)
    zero_point = p.constant(0, dtype) if given is None else given
    require(zero_point.dtype is dtype, "got a {} zero point, expected {}", zero_point.dtype, dtype)
    return zero_point


def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    operands = (p.cast(scale, dt.float32), _zero_point(zero_point, x.dtype))
    numbers = p.dequantize(x, *(_spread(one, x, axis, block_size) for one in operands))
    return p.cast(numbers, output_dtype or scale.dtype)


def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Value:
    """`saturate` concerns only the 8-bit floats, which are refused as types."""
    if precision not in (None, dt.float32):
        raise UnsupportedError(f"precision={precision}")
    dtype = output_dtype or (dt.uint8 if zero_point is None else zero_point.dtype)
    operands = (p.cast(scale, dt.float32), _zero_point(zero_point, dtype))
    return p.quantize(p.cast(x, dt.float32), *(_spread(one, x, axis, block_size) for one in operands))


def _real(x: Value, scale: Value, zero_point: Value | None, axis: int = 1) -> Value:
    return dequantize(x, scale, zero_point, axis=axis, output_dtype=dt.float32)


def _stored_like(numbers: Value, like: Value, scale: Value, zero_point: Value | None = None) -> Value:
    return quantize(numbers, scale, zero_point, output_dtype=like.dtype)


def _steps(x: Value, zero_point: Value | None, axis: int) -> Value:
    """The stored numbers less their zero point."""
    if zero_point is None:
        return p.cast(x, dt.int16)
    return p.cast(x, dt.int16) - p.cast(_spread(zero_point, x, axis), dt.int16)


def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return products.matmul(_steps(a, a_zero, -2), _steps(b, b_zero, -1))


@with_attributes_of(layers.conv)
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    return layers.conv(_steps(x, x_zero, 1), _steps(w, w_zero, 0), **attributes)


def matmul(*inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = inputs
    product = products.matmul(_real(a, a_scale, a_zero, -2), _real(b, b_scale, b_zero, -1))
    return quantize(product, scale, zero_point, axis=-2)


@with_attributes_of(layers.conv)
def conv(*inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, *bias = inputs
    addend = [_real(one, x_scale * w_scale, None, 0) for one in bias]
    total = layers.conv(_real(x, x_scale, x_zero), _real(w, w_scale, w_zero, 0), *addend, **attributes)
    return quantize(total, scale, zero_point)


# The operators that ONNX Runtime's quantizer and optimiser write in the domain com.microsoft.


def gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, c, scale, zero_point = padded(inputs, 9)
    factors = _real(a, a_scale, a_zero), _real(b, b_scale, b_zero, 0 if transB else 1)
    addend = None if c is None else p.cast(c, dt.float32) * (a_scale * b_scale)
    total = arithmetic.gemm(*factors, addend, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return total if scale is None else quantize(total, scale, zero_point)


def matmul_to_float(*inputs: Value) -> Value:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = padded(inputs, 7)
    product = products.matmul(_real(a, a_scale, a_zero, -2), _real(b, b_scale, b_zero, -1))
    product = p.cast(product, a_scale.dtype)
    return product if bias is None else add(product, bias)


def dynamic_matmul(a: Value, b: Value, b_scale: Value, *others: Value) -> Value:
    stored, scale, zero_point = casts.dynamic_quantize(a)
    return matmul_to_float(stored, b, scale, b_scale, zero_point, *others)


def binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def convert(*inputs: Value) -> Value:
        return _stored_like(function(_real(*inputs[:3]), _real(*inputs[3:6])), inputs[0], *inputs[6:])  # type: ignore[arg-type]

    return convert


def unary(function: Callable[..., Value]) -> Callable[..., Value]:
    @with_attributes_of(function)
    def convert(x: Value, scale: Value, zero_point: Value | None, *result: Value, **attributes: Any) -> Value:
        return _stored_like(function(_real(x, scale, zero_point), **attributes), x, *result)

    return convert


def pool(function: Callable[..., Value]) -> Callable[..., Value]:
    @with_attributes_of(function)
    def convert(x: Value, *parameters: Value, channels_last: int = 0, **attributes: Any) -> Value:
        result = unary(function)(in_layout(x, "NCHW") if channels_last else x, *parameters, **attributes)
        return to_channels_last(result, "NCHW") if channels_last else result

    return convert


def softmax(x: Value, *, axis: int = -1, opset: int) -> Value:
    return normalization.softmax(x, axis if opset >= 13 else range(axis_of(axis, x.rank), x.rank))


def concat(scale: Value, zero_point: Value, *inputs: Value, axis: int) -> Value:
    parts = [_real(*triple) for triple in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)]
    return quantize(shapes.concat(parts, axis), scale, zero_point)


def where(condition: Value, *inputs: Value) -> Value:
    return binary(lambda a, b: logic.where(condition, a, b))(*inputs)
