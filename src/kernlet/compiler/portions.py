"""Cuts a contraction whose weights are more than one kernel may address into several, by its filters."""

from __future__ import annotations

from collections.abc import Callable

from kernlet.core import sizes
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ir.target import Target


def within_reach(target: Target) -> Callable[[Value], Value | None]:
    def rule(node: Value) -> Value | None:
        if node.op != "contract" or node.attrs["depthwise"] or not node.inputs[1].is_constant:
            return None
        x, weights, *fill = node.inputs
        filters = sizes.guess(weights.shape[-1])
        filter_bytes = sizes.guess(sizes.product(weights.shape[:-1])) * weights.dtype.size
        # Half of the limit leaves room for the padding that packing adds.
        most = max(target.max_kernel_bytes // 2 // max(filter_bytes, 1), 1)
        if filters <= most:
            return None
        parts = [
            p.slice_axis(weights, weights.rank - 1, first, min(most, filters - first))
            for first in range(0, filters, most)
        ]
        products = [p.contract(x, part, fill=fill[0] if fill else None, **node.attrs) for part in parts]
        return p.concat(products, node.rank - 1)

    return rule
