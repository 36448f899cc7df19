"""The types of element-wise results: NumPy's rules, with quantized tensors added."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kernlet.core import dtypes as dt
from kernlet.core.quant import Quant
from kernlet.core.sizes import Expr
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.operands import Operand, Result, number, real, stored, tensor


def promote(*types: dt.DType) -> dt.DType:
    """NumPy's common type. bfloat16 goes where float16 would, and the two together give float32."""
    common = dt.parse(np.result_type(*((dt.float16 if one.is_half else one).numpy for one in types)))
    halves = {one for one in types if one.is_half}
    if common.is_half:
        return halves.pop() if len(halves) == 1 else dt.float32
    return common


def float_type(dtype: dt.DType) -> dt.DType:
    """What NumPy gives for a function such as exp."""
    return dtype if dtype.is_float else promote(dtype, dt.float16)


def _scalar_type(number: Operand) -> dt.DType:
    if isinstance(number, bool | np.bool_):
        return dt.bool_
    if isinstance(number, int | np.integer | Expr):
        return dt.int64
    require(isinstance(number, float | np.floating), "got {!r}, expected a tensor or a number", number)
    return dt.float64


def result_of(*operands: Operand) -> Result:
    """A Python number takes the tensors' type, unless it is of a higher kind: bool, integer, float."""
    tensors = [x for x in operands if isinstance(x, Value)]
    scalars = [_scalar_type(x) for x in operands if not isinstance(x, Value)]
    for first in tensors:
        if (quant := first.quant) is not None:
            for other in tensors:
                message = (
                    "got a quantized tensor and a plain {} one, expected both quantized, or one of floats"
                )
                require(other.quant is not None or other.dtype.is_float, message, other.dtype)
            if quant.axis is not None and quant.axis >= 0:  # broadcasting may put axes in front
                added = max(x.rank for x in tensors) - first.rank
                quant = Quant(quant.scale, quant.zero_point, quant.axis + added)
            return Result(first.dtype, quant)
    common = promote(*([x.dtype for x in tensors] or scalars))
    if common is dt.bool_ or (common.is_integer and dt.float64 in scalars):
        common = promote(common, *scalars)
    return Result(common)


def as_numbers(x: Operand, result: Result) -> Value:
    """x in the type that `result` is computed in: its own, or float32 for halves and quantized tensors."""
    dtype = dt.float32 if result.quant else result.dtype
    if isinstance(x, Expr):
        x = p.literal(x, dtype)
    elif not isinstance(x, Value):
        fits = not dtype.is_integer or bool(dtype.lowest <= x <= dtype.highest)
        require(fits, "got the number {} for {}, expected {} to {}", x, dtype, dtype.lowest, dtype.highest)
        x = p.constant(number("operand", x) if dtype.is_float else x, dtype)
    return real(x if x.quant else p.cast(x, dtype))


def elementwise(
    function: Callable[..., Value], *operands: Operand, quant: Quant | None = None, floats: bool = False
) -> Value:
    """Applies a function of numbers of one type. With `floats`, integers become floats first."""
    result = result_of(*operands)
    if floats and result.quant is None:
        result = Result(float_type(result.dtype))
    return result.store(function(*(as_numbers(x, result) for x in operands)), quant)


def real_floats(x: Operand, name: str = "an input") -> Value:
    """`real`, for operators that mean nothing on plain integers."""
    numbers = real(tensor(x))
    message = "got {} of type {}, expected floats or a quantized tensor"
    require(numbers.dtype.is_float, message, name, numbers.dtype)
    return numbers


def as_floats(x: Value) -> Value:
    """`real`, for operators that also take pixels: plain integers of 8 or 16 bits."""
    numbers = real(x)
    usable = numbers.dtype.is_float or (x.dtype.is_integer and x.dtype.size <= 2)
    require(usable, "got {}, expected floats, a quantized tensor, or integers of 8 or 16 bits", x.dtype)
    return numbers if numbers.dtype.is_float else p.cast(numbers, dt.float32)


def from_floats(result: Value, like: Value, quant: Quant | None) -> Value:
    """Undoes `as_floats`, rounding to the nearest."""
    return stored(
        p.apply("rint", result) if like.dtype.is_integer and not like.quant else result, like, quant
    )
