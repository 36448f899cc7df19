"""Running sums. A work-item walks through one block of one column."""

from __future__ import annotations

from kernlet.core import sizes
from kernlet.graph.value import Value
from kernlet.ir.target import Target
from kernlet.kernels.emitter import Built, Emitter, Point
from kernlet.kernels.terms import Term


def scan(target: Target, node: Value, out: Term, x: Term) -> Built:
    (outer, length, inner), block = node.shape, node.attrs["block"]
    extents = (outer, sizes.ceil_div(length, block), inner)
    b = Emitter(target)
    with b.work_items(sizes.product(extents)) as item:
        row, part, column = b.unravel(item, extents)
        total = b.var(b.const(0, node.dtype))
        with b.loop(part * block, b.min(part * block + block, length)) as position:
            point = Point(b, [row, position, column])
            total.set(total.get() + point.evaluate(x))
            point.store(out, total.get())
    return b.built("scan", sizes.product(node.shape) * 4)
