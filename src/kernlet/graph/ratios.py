"""Follows shape arithmetic through floats, as fractions of Sizes.

Exporters write `floor(height * 0.5)` and `new_width / width` with float tensors. `fold.known` keeps to
integers, so that floats which are data keep their rounding; this is for those that become sizes again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from kernlet.core import sizes
from kernlet.core.sizes import Size
from kernlet.graph import fold
from kernlet.graph.value import VIEWS, Value, in_order

_MOST_ELEMENTS = 64


@dataclass(frozen=True)
class Ratio:
    above: Size
    below: Size = 1  # never negative

    @staticmethod
    def of(number: Any) -> Ratio:
        if not isinstance(number, float):
            return Ratio(number)
        simple = Fraction(number).limit_denominator(10_000)  # what a float32 such as 0.7 stands for
        meant = simple if np.float32(float(simple)) == np.float32(number) else Fraction(number)
        return Ratio(meant.numerator, meant.denominator)

    def __add__(self, other: Ratio) -> Ratio:
        return _reduced(self.above * other.below + other.above * self.below, self.below * other.below)

    def __neg__(self) -> Ratio:
        return Ratio(-self.above, self.below)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + -other

    def __mul__(self, other: Ratio) -> Ratio:
        return _reduced(self.above * other.above, self.below * other.below)

    def __truediv__(self, other: Ratio) -> Ratio:
        return self * Ratio(other.below * other.sign, other.above * other.sign)

    @property
    def sign(self) -> Size:
        return 1 - 2 * sizes.less(self.above, 0)

    def floor(self) -> Size:
        if sizes.at_most(self.above, 0):  # inside a ceiling, which then looks like a convolution's
            return -sizes.ceil_div(-self.above, self.below)
        return self.above // self.below

    def truncated(self) -> Size:
        return self.sign * (self.sign * self.above // self.below)


def _reduced(above: Size, below: Size) -> Ratio:
    whole = sizes.quotient(above, below)
    return Ratio(above, below) if whole is None else Ratio(whole)


def _extreme(pick: Callable[[Size, Size], Size]) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: _reduced(pick(a.above * b.below, b.above * a.below), a.below * b.below)


_FUNCTIONS: dict[str, Callable[..., Ratio]] = {
    "cast": lambda a: a,
    "add": Ratio.__add__,
    "subtract": Ratio.__sub__,
    "multiply": Ratio.__mul__,
    "divide": Ratio.__truediv__,
    "negative": Ratio.__neg__,
    "floor": lambda a: Ratio(a.floor()),
    **dict.fromkeys(("minimum", "at_most"), _extreme(sizes.minimum)),
    **dict.fromkeys(("maximum", "at_least"), _extreme(sizes.maximum)),
}


def ratios(value: Value) -> np.ndarray | None:
    """The contents of a small tensor as Ratios, or None if they do not follow from sizes and constants."""
    found: dict[Value, np.ndarray] = {}

    def is_end(node: Value) -> bool:
        return not (node.dtype.is_float and _is_small(node)) or fold.known(node) is not None

    for node in in_order([value], stop=is_end):
        result = _given(node) if is_end(node) else _computed(node, [found[source] for source in node.inputs])
        if result is None:
            return None
        found[node] = np.broadcast_to(np.asarray(result, object), node.shape)  # type: ignore[arg-type]
    return found[value]


def _is_small(node: Value) -> bool:
    return sizes.at_most(sizes.product(node.shape), _MOST_ELEMENTS) and all(
        isinstance(size, int) for size in node.shape
    )


def _given(node: Value) -> Any:
    array = fold.known(node) if _is_small(node) else None
    if array is not None and node.dtype.is_float:
        array = array.astype(np.float64)
        if not all(map(math.isfinite, array.flat)):
            return None
    return None if array is None else np.frompyfunc(Ratio.of, 1, 1)(array)


def _computed(node: Value, operands: list[np.ndarray]) -> Any:
    if node.op == "map" and node.attrs["function"] in _FUNCTIONS:
        return np.frompyfunc(_FUNCTIONS[node.attrs["function"]], len(operands), 1)(*operands)
    return fold.rearranged(node, operands) if node.op in (*VIEWS, "concat") else None
