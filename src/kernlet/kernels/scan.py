"""Running sums and products. A work-item walks through one block of one column."""

from __future__ import annotations

from kernlet.core import sizes
from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels import elements
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Term


def scan(target: Target, node: Value, out: Term, x: Term) -> Built:
    (outer, length, inner), block = node.shape, node.attrs["block"]
    function = node.attrs["function"]
    extents = (outer, sizes.ceil_div(length, block), inner)
    b = Emitter(target)
    with b.work_items(sizes.product(extents)) as item:
        row, part, column = b.unravel(item, extents)
        total = b.var(b.const(int(function == "multiply"), node.dtype))
        with b.loop(part * block, b.min(part * block + block, length)) as position:
            point = Point(b, [row, position, column])
            operands = (total.get(), point.evaluate(x))
            total.set(elements.evaluate(function, operands, [node.dtype] * 2, node.dtype))
            point.store(out, total.get())
    return b.built("scan", sizes.product(node.shape) * 4)
