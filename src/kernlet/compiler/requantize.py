"""Makes the way from integers back to integers short.

Between a dequantize or an integer contraction and the next quantize, scales, biases and zero points fold
into one multiply-add for each input, and an activation's bounds into the quantize's own clamp.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernlet.compiler.integers import Viewed
from kernlet.core import dtypes as dt
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.value import Value

_MOST_DEPTH = 8


class Linear(NamedTuple):
    """sum(value * factor for each product) + sum(constants)."""

    products: list[tuple[Value, Value]]
    constants: list[Value]
    from_integers: bool

    def __add__(self, other: Linear) -> Linear:  # type: ignore[override]
        return Linear(
            self.products + other.products,
            self.constants + other.constants,
            self.from_integers and other.from_integers,
        )

    def value(self) -> Value:
        total = sum(self.constants[1:], self.constants[0]) if self.constants else None
        for value, factor in self.products:
            total = value * factor if total is None else p.apply("multiply_add", value, factor, total)
        assert total is not None
        return total


def _linear(x: Value, factor: Value, depth: int = 0) -> Linear:
    """x * factor, where x is float32 or int32 and the factor is constant."""
    viewed = Viewed.of(x)
    function, operands = viewed.function, viewed.source.inputs
    if x.is_constant:
        return Linear([], [p.cast(x, dt.float32) * factor], True)

    def operand(position: int) -> Value:
        """A constant stays as small as it was, so that it still folds when sizes are symbols."""
        source = operands[position]
        compact = viewed.compact(source, ()) if source.is_constant else None
        return viewed.replay(source) if compact is None else compact

    def part(position: int, scaled: Value) -> Linear:
        return _linear(operand(position), scaled, depth + 1)

    if depth < _MOST_DEPTH:
        if function == "dequantize" and operands[0].dtype.size <= 2 and operand(1).is_constant:
            scaled = operand(1) * factor
            return Linear(
                [(p.cast(operand(0), dt.float32), scaled)], [p.cast(operand(2), dt.float32) * -scaled], True
            )
        if function == "cast" and operands[0].dtype is dt.int32:
            return part(0, factor)
        # In int32 only a contraction's corrections are known not to wrap.
        adds = x.dtype is dt.float32 or (operands and Viewed.of(operands[0]).source.op == "contract")
        if function in ("add", "subtract") and adds:
            return part(0, factor) + part(1, factor if function == "add" else -factor)
        if function == "multiply" and x.dtype is dt.float32:
            for position in (0, 1):
                if operand(position).is_constant:
                    return part(1 - position, operand(position) * factor)
    return Linear([(p.cast(x, dt.float32), factor)], [], x.dtype is dt.int32)


def _same_numbers(a: Value, b: Value) -> bool:
    first, second = fold.known_numbers(a), fold.known_numbers(b)
    return (
        first is not None
        and second is not None
        and first.size == second.size == 1
        and first.item() == second.item()
    )


def _starts_from_integers(x: Value, depth: int = 0) -> bool:
    source = Viewed.of(x).source
    if source.is_constant or source.dtype.is_integer:
        return True
    return (
        source.op == "map" and depth < 4 and all(_starts_from_integers(v, depth + 1) for v in source.inputs)
    )


def _from_contraction(linear: Linear, low: Value, high: Value, zero: Value) -> Value | None:
    """Most of a small layer's time is its epilogue, so this form looks at the numbers, as the weights' does.

    An even zero point can be added before rounding without moving a tie, and packing clamps for free.
    """
    if not linear.from_integers or len(linear.products) != 1:
        return None
    product = Viewed.of(linear.products[0][0].inputs[0]).source
    if product.op != "contract" or not product.inputs[1].is_constant:
        return None
    offset = p.cast(zero, dt.float32)
    linear = linear._replace(constants=[*linear.constants, offset])
    numbers = [
        fold.known_numbers(x)
        for x in (linear.products[0][1], zero, low + offset, high + offset, *linear.constants)
    ]
    factor, zeros, lows, highs, *constants = (
        np.asarray(np.nan if x is None else x, np.float64) for x in numbers
    )
    if not (zeros % 2 == 0).all():
        return None
    fits_int32 = np.abs(factor).max() * 2**31 + sum(np.abs(constant).max() for constant in constants) < 2**30
    if fits_int32 and lows.max() == zero.dtype.lowest and highs.min() == zero.dtype.highest:
        return p.apply(
            "narrow_saturating", p.apply("round", linear.value(), dtype=dt.int32), dtype=zero.dtype
        )
    rounded = p.apply("round_between", linear.value(), low + offset, high + offset, dtype=dt.int32)
    return p.apply("narrow", rounded, dtype=zero.dtype)


def fold_into_quantize(node: Value) -> Value | None:
    if node.op != "map" or node.attrs["function"] != "quantize" or node.dtype.size > 2 or node.is_constant:
        return None
    x, scale, zero = node.inputs
    viewed = Viewed.of(x)
    if viewed.function == "dequantize" and viewed.source.inputs[0].dtype is node.dtype:
        stored, old_scale, old_zero = viewed.source.inputs
        if _same_numbers(scale, old_scale) and _same_numbers(zero, old_zero):
            return p.expand(viewed.replay(stored), node.shape)
    if not scale.is_constant or not (np.asarray(fold.known_numbers(scale)) > 1e-30).all():
        return None

    offset = p.cast(zero, dt.float32)
    low, high = node.dtype.lowest - offset, node.dtype.highest - offset
    while viewed.function in ("at_least", "at_most"):
        bound = viewed.compact(viewed.source.inputs[1], ())
        if bound is None or not bound.is_constant:
            break
        # Rounding keeps order, so rounding a bound is the same as rounding what it has bounded.
        steps = p.clip(p.apply("rint", bound / scale), low, high)
        low, high = (steps, high) if viewed.function == "at_least" else (low, steps)
        x = viewed.replay(viewed.source.inputs[0])
        viewed = Viewed.of(x)

    linear = _linear(x, 1.0 / scale)
    if (simplest := _from_contraction(linear, low, high, zero)) is not None:
        return p.expand(simplest, node.shape)
    # A float input is divided, as the definition says: a reciprocal would move its ties.
    steps = linear.value() if linear.from_integers or _starts_from_integers(x) else x / scale
    rounded = p.apply("round_between", steps, low, high, dtype=dt.int32)
    return p.expand(p.apply("narrow", rounded + p.cast(zero, dt.int32), dtype=node.dtype), node.shape)
