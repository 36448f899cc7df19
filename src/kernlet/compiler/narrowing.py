"""Keeps quantized numbers in their few bits while they are only moved or picked.

A dequantize sinks below pad, concat, gather (and so resize) and maxima, until it meets the quantize that
cancels it or a contraction that absorbs it. A quantize rises above a concat of parts with other scales.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kernlet.compiler.viewed import Viewed
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.tracing import is_shared
from kernlet.graph.value import Value


class _Quantized(NamedTuple):
    stored: Value
    scale: float
    zero_point: int

    @staticmethod
    def behind(x: Value) -> _Quantized | None:
        """The integers that x dequantizes, if it does so with one positive scale."""
        viewed = Viewed.of(x)
        if viewed.function != "dequantize" or viewed.source.inputs[0].dtype.size > 2:
            return None
        stored, *parameters = viewed.source.inputs
        scale, zero_point = map(fold.known_scalar, parameters)
        if scale is None or zero_point is None or not 0 < scale < math.inf:
            return None
        return _Quantized(viewed.replay(stored), scale, zero_point)

    @property
    def meaning(self) -> tuple[object, ...]:
        return self.stored.dtype, self.scale, self.zero_point


def move_through(node: Value) -> Value | None:
    function = node.attrs.get("function")
    if node.is_constant:
        return None
    if function == "quantize":
        return _quantized_parts(node)
    picks = node.op in ("window", "reduce") and function in ("min", "max")
    if not (picks or node.op in ("pad", "concat", "gather")):
        return None
    moved = [_Quantized.behind(x) for x in (node.inputs if node.op == "concat" else node.inputs[:1])]
    if (first := moved[0]) is None or any(part is None or part.meaning != first.meaning for part in moved):
        return None
    zero_point, others = p.constant(first.zero_point, first.stored.dtype), node.inputs[len(moved) :]
    if node.op == "pad":
        if fold.known_scalar(others[0]) != 0:
            return None
        others = (zero_point,)
    inputs = [*(part.stored for part in moved if part), *others]
    stored = Value(node.op, inputs, node.shape, first.stored.dtype, node.attrs)
    return p.dequantize(stored, p.constant(first.scale, node.dtype), zero_point)


def _quantized_parts(node: Value) -> Value | None:
    whole, scale, zero_point = node.inputs
    if whole.op != "concat" or is_shared(whole) or scale.rank or zero_point.rank:
        return None
    return p.concat([p.quantize(part, scale, zero_point) for part in whole.inputs], whole.attrs["axis"])
