"""Turns dequantize, contract into integer contractions, in the types that the target multiplies best."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernlet.compiler.lower import skeletons
from kernlet.compiler.viewed import Viewed
from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.tracing import is_shared
from kernlet.graph.value import Value
from kernlet.ir.intrinsics import dot_name
from kernlet.ir.target import Target

_MOST_PRODUCTS = (2**31 - 1) // 255**2  # that an int32 can sum
_FILTERS_WORTH_SUMS = 24  # with fewer, 16-bit products cost less than summing the inputs for a zero point


def _summed_axes(node: Value) -> tuple[list[int], list[int]]:
    """Those of x, and those of w, along which one result's operands lie."""
    w, depthwise = node.inputs[1], node.attrs["depthwise"]
    pointwise = w.shape[-4:-2] == node.attrs["strides"] == (1, 1) and node.attrs["padding"] == (
        (0, 0),
        (0, 0),
    )
    return [*([] if pointwise else [-3, -2]), *([] if depthwise else [-1])], [-4, -3, -2]


def _per_result(of_weights: Value) -> Value:
    """Something that is uniform over w's summed axes, shaped to broadcast against the result."""
    return p.reshape(of_weights, (*of_weights.shape[:-4], 1, 1, of_weights.shape[-1]))


def _contract(node: Value, x: Value, w: Value, fill: Value | None = None) -> Value:
    return p.contract(x, w, fill=fill, **node.attrs)


def to_integer_contraction(node: Value) -> Value | None:
    if node.op != "contract" or len(node.inputs) > 2:
        return None
    if sizes.guess(sizes.product(node.inputs[1].shape[-4:-1])) > _MOST_PRODUCTS:
        return None
    operands, scales = [], []
    for viewed, summed in zip(map(Viewed.of, node.inputs), _summed_axes(node), strict=True):
        if viewed.function != "dequantize" or viewed.source.inputs[0].dtype.size != 1:
            return None
        stored, scale, zero = viewed.source.inputs
        if (compact := viewed.compact(scale, summed)) is None:
            return None
        operands.append(viewed.replay(p.cast(stored, dt.int16) - p.cast(zero, dt.int16)))
        scales.append(compact)
    return p.cast(_contract(node, *operands), dt.float32) * (scales[0] * _per_result(scales[1]))


def _bytes_and_zero(operand: Value) -> tuple[Value, Value] | None:
    """The 8-bit integers, and the int32 scalar subtracted from them, that make up an operand."""
    if operand.dtype.size == 1:
        return operand, p.literal(0, dt.int32)
    viewed, zero = Viewed.of(operand), p.literal(0, dt.int16)
    inner = Viewed(viewed.source, [])
    if viewed.function == "subtract":
        inner, zero = Viewed.of(viewed.source.inputs[0]), viewed.source.inputs[1]
    if inner.function != "cast" or not (
        inner.source.inputs[0].dtype.is_integer and inner.source.inputs[0].dtype.size == 1
    ):
        return None
    stored = inner.source.inputs[0]
    if (zeros := fold.known_numbers(zero)) is not None:
        if (
            not zeros.size
            or zeros.min() != zeros.max()
            or not stored.dtype.lowest <= zeros.min() <= stored.dtype.highest
        ):
            return None
        zero = p.constant(zeros.min())
    elif any(size != 1 for size in zero.shape) or [v.dtype for v in Viewed.of(zero).source.inputs[:1]] != [
        stored.dtype
    ]:
        return None
    return viewed.replay(inner.replay(stored)), p.cast(p.reshape(zero, ()), dt.int32)


def _with_other_sign(stored: Value) -> Value:
    """Signed bytes plus 128, or unsigned ones less that."""
    return p.cast(stored, dt.uint8) ^ 128 if stored.dtype.is_signed else p.cast(stored, dt.int8) ^ -128


def _as_bytes(stored: Value, zero: Value, dtype: dt.DType) -> tuple[Value, Value]:
    """The same differences, stored signed or unsigned."""
    if stored.dtype is dtype:
        return stored, zero
    return _with_other_sign(stored), zero + (-128 if dtype.is_signed else 128)


def to_unsigned(target: Target) -> Callable[[Value], Value | None]:
    """Keeps bytes between layers unsigned, as x86 multiplies them. A ReLU's zero point is then 0."""

    def rule(node: Value) -> Value | None:
        if node.attrs.get("function") != "dequantize" or node.is_constant:
            return None
        stored, scale, zero = node.inputs
        viewed = Viewed.of(stored)
        if stored.dtype is not dt.int8 or viewed.function != "quantize":
            return None
        if any(map(is_shared, [viewed.source, *viewed.views])):
            return None
        x, old_scale, old_zero = viewed.source.inputs
        unsigned = p.quantize(x, old_scale, _with_other_sign(old_zero))
        return p.dequantize(viewed.replay(unsigned), scale, _with_other_sign(zero))

    takes_signed = target.work_groups or dot_name(dt.int8, dt.int8) in target.intrinsics
    return (lambda node: None) if takes_signed else rule


def to_native_dots(target: Target) -> Callable[[Value], Value | None]:
    """Bytes where the target multiplies them exactly, else 16-bit pairs, which never saturate."""
    byte_types = [
        pair for pair in ((dt.int8, dt.int8), (dt.uint8, dt.int8)) if dot_name(*pair) in target.intrinsics
    ]

    def rule(node: Value) -> Value | None:
        if node.op != "contract" or node.inputs[0].dtype.size > 2 or len(node.inputs) > 2:
            return None
        x, w = node.inputs
        if dt.uint16 in (x.dtype, w.dtype):
            return _contract(node, p.cast(x, dt.int32), p.cast(w, dt.int32))
        w = p.cast(w, dt.int16)
        if (parts := _bytes_and_zero(x)) is None:
            return _contract(node, p.cast(x, dt.int16), w)
        (x, zero), weights = parts, _signed_bytes(node) if byte_types else None
        if not target.work_groups and (weights is None or weights[1] is not None):
            widened = _contract(node, p.cast(x, dt.int16), w, p.cast(zero, dt.int16))
            weights = (w, None) if skeletons(target).prefers_bytes(widened, target) else weights
        if weights is None:
            x, w_zero = p.cast(x, dt.int16), None
        else:
            x_types = [left for left, _ in byte_types] or [dt.uint8]
            x, zero = _as_bytes(x, zero, x.dtype if x.dtype in x_types else x_types[0])
            w, w_zero = weights
        # The zero point comes out of the sum; padding holds it, and so counts for nothing.
        sums = _per_result(p.reduce("sum", p.cast(w, dt.int32), range(w.rank - 4, w.rank - 1)))
        product = _contract(node, x, w, p.cast(zero, x.dtype))
        if not zero.attrs.get("literal"):
            product -= zero * sums
        return product if w_zero is None else product - _window_sums(node, x, zero) * w_zero

    return rule


def _signed_bytes(node: Value) -> tuple[Value, Value | None] | None:
    """The weights as int8, and the zero point that is left to subtract. None if that is slower."""
    w = node.inputs[1]
    if (
        (numbers := fold.known_numbers(w)) is not None
        and numbers.size
        and numbers.min() >= -128
        and numbers.max() <= 127
    ):
        return p.cast(w, dt.int8), None
    if (parts := _bytes_and_zero(w)) is None:
        return None
    stored, zero = _as_bytes(*parts, dt.int8)
    if fold.known_numbers(zero) == 0:
        return stored, None
    return (
        None if node.attrs["depthwise"] or sizes.guess(w.shape[-1]) < _FILTERS_WORTH_SUMS else (stored, zero)
    )


def _window_sums(node: Value, x: Value, zero: Value) -> Value:
    """For each pixel of a contraction's result, the sum of the inputs that it is made of."""
    sums = p.reduce("sum", p.cast(x, dt.int32), [x.rank - 1]) - zero * x.shape[-1]

    def on_pixels(pair: Sequence[Any], elsewhere: Any) -> list[Any]:
        return [*[elsewhere] * (x.rank - 3), *pair, elsewhere]

    steps = (
        on_pixels(pair, 1)
        for pair in (node.inputs[1].shape[-4:-2], node.attrs["strides"], node.attrs["dilations"])
    )
    taps, strides, dilations = steps
    return p.window("sum", sums, taps, strides, dilations, on_pixels(node.attrs["padding"], (0, 0)))
