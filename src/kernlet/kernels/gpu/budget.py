"""How much work a work-item should take, and how much it may."""

from __future__ import annotations

from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.core.sizes import Size
from kernlet.graph.tracing import require
from kernlet.ir.target import Target
from kernlet.kernels import terms
from kernlet.kernels.terms import Term

ITEMS_PER_UNIT = 1024  # that hide the latency of memory
_MOST_CODE = 192  # in units of `terms.cost`: every lane is code of its own, which takes time to compile
_TOO_LONG = "got work that takes {} loop steps in one work-item, expected at most {} on this device"


def busy_items(target: Target) -> int:
    """Work-items that keep the whole device busy."""
    return target.compute_units * ITEMS_PER_UNIT


def is_large(target: Target) -> bool:
    """Whether it is a desktop or server card, which repays more kernels and longer ones."""
    return target.compute_units >= 16


def power_below(number: int) -> int:
    """The largest power of two that is at most `number`, or 1."""
    return 1 << max(number, 1).bit_length() - 1


def copies(target: Target, *roots: Term) -> int:
    """How many times a work-item's code may repeat these terms."""
    return power_below(_MOST_CODE * (2 if is_large(target) else 1) // max(sum(map(terms.cost, roots)), 1))


def lanes_for(target: Target, *roots: Term) -> int:
    """Enough for the widest access of the narrowest elements that move, and at most two of the widest."""
    widths = [load.dtype.size for load in terms.loads(*roots) if any(step != 0 for step in load.strides)]
    widths = widths or [4]
    return min(target.vector_bytes // min(widths), 2 * target.vector_bytes // max(widths))


def window_steps(*roots: Term) -> int:
    """Loop steps in one evaluation of the terms, at most."""
    windows = (term for term in terms.walk(*roots) if term.op == "window")
    return sum(sizes.guess(sizes.product(w.attr[1])) * (1 + window_steps(w.args[0])) for w in windows)


def require_steps(target: Target, steps: Size) -> None:
    """Refuses work that the driver would cut short."""
    limit = target.max_loop_steps
    if isinstance(steps, int) and steps > limit:
        raise UnsupportedError(_TOO_LONG.format(steps, limit))
    if limit < Target.max_loop_steps:
        require(sizes.less(steps, limit + 1), _TOO_LONG, steps, limit)
