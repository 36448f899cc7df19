"""A value that no kernel has written yet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kernlet.core import sizes
from kernlet.core.sizes import Shape, Size
from kernlet.core.strided import Strided
from kernlet.kernels import terms
from kernlet.kernels.terms import Term


class Rearrangement(NamedTuple):
    """A reshape, or a transpose by `order`: a view that can be undone."""

    before: Shape
    after: Shape
    order: tuple[int, ...] | None

    def forward(self, view: Strided) -> Strided | None:
        return view.reshape(self.after) if self.order is None else view.transpose(self.order)

    def backward(self, view: Strided) -> Strided | None:
        if self.order is None:
            return view.reshape(self.before)
        return view.transpose([self.order.index(axis) for axis in range(len(self.order))])


def backward(view: Strided | None, steps: Sequence[Rearrangement]) -> Strided | None:
    for step in reversed(steps):
        view = view and step.backward(view)
    return view


def dense_in_order(shape: Shape, order: Sequence[int]) -> Strided:
    """A layout without gaps that has these axes from the outermost to the innermost."""
    return Strided.dense([shape[axis] for axis in order]).transpose(
        [order.index(a) for a in range(len(shape))]
    )


@dataclass(frozen=True)
class Lazy:
    """A term over `shape`.

    With an anchor (a Contraction or Rows), the kernel's loops are fixed by it, so the term stays in the
    anchor's shape, and `pending` holds the views that lead from there to the value's own shape.
    """

    term: Term
    shape: Shape
    anchor: Any = None
    pending: tuple[Rearrangement, ...] = ()

    @property
    def is_stored(self) -> bool:
        return self.term.is_plain_load and self.anchor is None

    def rearranged(self, step: Rearrangement) -> Lazy | None:
        if step.order is None and step.before == step.after:
            return self
        if self.anchor is None:
            term = terms.try_viewed(self.term, self.shape, step.forward)
            return None if term is None else Lazy(term, step.after)
        if self.pending and self.pending[-1].order is step.order is None:
            return replace(self, pending=self.pending[:-1]).rearranged(
                step._replace(before=self.pending[-1].before)
            )
        if self.pending and (last := self.pending[-1]).order is not None and step.order is not None:
            order = tuple(last.order[axis] for axis in step.order)
            both = Rearrangement(last.before, step.after, None if list(order) == sorted(order) else order)
            return replace(self, pending=self.pending[:-1]).rearranged(both)
        return replace(self, pending=(*self.pending, step))

    def layout(self) -> Strided | None:
        """How the value is best laid out, in its own shape. None if a copy must follow the kernel."""
        count, view = self.farthest_layout()
        return view if count == len(self.pending) else None

    def farthest_layout(self) -> tuple[int, Strided]:
        """How many of the pending views the kernel can write through, and the layout after those."""
        own = self.own_layout()
        inner = [axis for axis, stride in enumerate(own.strides) if stride == 1]
        best = 0, own
        # A layout that is dense after some of the views serves too, if the kernel's vectors stay whole.
        for count, view in enumerate([own, *(Strided.dense(step.after) for step in self.pending)]):
            while count < len(self.pending) and (after := self.pending[count].forward(view)) is not None:
                count, view = count + 1, after
            written = backward(view, self.pending[:count]) if count > best[0] else None
            if written and all(written.strides[axis] == 1 for axis in inner):
                best = count, view
        return best

    def own_layout(self) -> Strided:
        """The layout that follows the kernel's reads, in the term's shape."""
        if isinstance(self.anchor, terms.Contraction):
            return Strided.dense(self.shape)
        source = terms.main_view(self.anchor.shape if self.anchor else self.shape, self.term)
        return self._following(self.shape, source)

    def merged_layout(self, shape: Shape) -> Strided:
        """The layout that follows the kernel's reads, once a reshape has merged neighbouring axes."""
        source = terms.main_view(self.shape, self.term)
        axes, strides = list(zip(source.shape, source.strides, strict=True)), []
        for size in shape:
            group: list[tuple[Size, Size]] = []
            while sizes.product(length for length, _ in group) != size:
                if not axes:
                    return Strided.dense(shape)
                group.append(axes.pop(0))
            moving = [stride for _, stride in group if stride != 0]
            strides.append(min(moving, key=lambda stride: abs(sizes.guess(stride)), default=0))
        return self._following(shape, Strided.of(shape, strides))

    def _following(self, shape: Shape, source: Strided) -> Strided:
        # A gathered axis has stride 0 and yet moves, by more than the axis whose elements are neighbours.
        gathers = any(load.args for load in terms.loads(self.term))
        inner = [axis for axis, stride in enumerate(source.strides) if gathers and stride == 1][-1:]
        outer = [axis for axis in range(len(shape)) if axis not in inner]
        return dense_in_order(shape, terms.memory_order(source, outer) + inner)
