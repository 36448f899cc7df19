"""Where in memory a value goes, once fusion decides to write it. Each write is a job."""

from __future__ import annotations

from dataclasses import replace

from kernlet.backends.device import ARENA, FIRST_OPERAND
from kernlet.compiler.lazy import Lazy, Rearrangement, backward, dense_in_order
from kernlet.compiler.ownership import Ownership
from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import Shape, Size
from kernlet.core.strided import Strided
from kernlet.graph.tracing import Graph
from kernlet.graph.value import Value
from kernlet.kernels import terms
from kernlet.kernels.terms import Job, Storage, Term


class Placement:
    """A *place* is a plain load. A value's *home* is the place that it must reach in any case."""

    def __init__(self, graph: Graph, views: dict[int, Strided], ownership: Ownership) -> None:
        self.ownership = ownership
        self.jobs: list[Job] = []
        self._lazies: dict[Value, Lazy] = {}
        self._homes: dict[Value, Term] = {}

        places = []
        for position, value in enumerate([*graph.inputs.values(), *graph.outputs.values()]):
            storage = Storage(FIRST_OPERAND + position, sizes.product(value.shape) * value.dtype.size)
            places.append(
                Term("load", value.dtype, attr=storage, view=views.get(position, Strided.dense(value.shape)))
            )
        for value, place in zip(graph.inputs.values(), places, strict=False):
            self._lazies[value] = Lazy(place, value.shape)
        self._outputs = list(zip(graph.outputs.values(), places[len(graph.inputs) :], strict=True))
        for value, place in self._outputs:
            self._homes.setdefault(value, place)

    def stored(self, value: Value) -> Lazy:
        """The value as a plain load, in any layout."""
        lazy = self._lazies[value]
        if lazy.anchor is not None and lazy.layout() is None:
            self._lazies[value] = lazy = self._without_anchor(lazy)
        if not lazy.is_stored:
            layout = lazy.layout() or Strided.dense(value.shape)
            place = self._home(value, layout) or self.new_place(layout, value.dtype)
            self._write(lazy, place)
            self._lazies[value] = Lazy(place, value.shape)
        return self._lazies[value]

    def dense(self, value: Value) -> Lazy:
        """The value as a plain load, in row-major order."""
        lazy, layout = self._lazies[value], Strided.dense(value.shape)
        if not (lazy.is_stored and lazy.term.strides == layout.strides):
            place = self.new_place(layout, value.dtype)
            self._write(lazy, place)
            self._lazies[value] = Lazy(place, value.shape)
        return self._lazies[value]

    def new_place(self, layout: Strided, dtype: dt.DType) -> Term:
        return Term("load", dtype, attr=Storage(ARENA, sizes.product(layout.shape) * dtype.size), view=layout)

    def _home(self, value: Value, layout: Strided) -> Term | None:
        """The output, or the part of a concatenation, that the value would otherwise be copied to."""
        nested = [value]  # each is a part of the next
        while nested[-1] not in self._homes and nested[-1] in self.ownership.concat_of:
            nested.append(self.ownership.concat_of[nested[-1]][0])
        whole = nested.pop()
        if whole not in self._homes and whole.op == "concat":
            order = terms.memory_order(layout, range(whole.rank))
            self._homes[whole] = self.new_place(dense_in_order(whole.shape, order), whole.dtype)
        for part in reversed(nested):
            self._homes[part] = self._part_of(*self.ownership.concat_of[part], part.shape)
        return self._homes.get(value)

    def _part_of(self, whole: Value, start: Size, shape: Shape) -> Term:
        starts = tuple(start if axis == whole.attrs["axis"] else 0 for axis in range(whole.rank))
        return terms.viewed(
            self._homes[whole], whole.shape, lambda view: view.slice(starts, shape, (1,) * whole.rank)
        )

    def _write(self, lazy: Lazy, place: Term) -> None:
        if lazy.is_stored and lazy.term.attr is place.attr and lazy.term.view == place.view:
            return
        view = backward(place.view, lazy.pending)
        if view is not None:
            self.jobs.append(Job(lazy.shape, lazy.term, replace(place, view=view), lazy.anchor))
            return
        self._write(self._without_anchor(lazy), place)

    def _without_anchor(self, lazy: Lazy) -> Lazy:
        """Runs the anchor's kernel, and applies the views that it cannot write through to its result."""
        count, layout = lazy.farthest_layout()
        place = self.new_place(layout, lazy.term.dtype)
        self._write(replace(lazy, pending=lazy.pending[:count]), place)
        lazy, steps = Lazy(place, layout.shape), lazy.pending[count:]
        for step in steps:
            lazy = lazy.rearranged(step) or self._copied(lazy, step)
        return lazy

    def _copied(self, lazy: Lazy, step: Rearrangement, value: Value | None = None) -> Lazy:
        """A reshape that no strides can express, into the home of `value` if it has one."""
        layout, dense = lazy.merged_layout(step.after), Strided.dense(step.after)
        place = (self._home(value, layout) if value is not None else None) or self.new_place(
            layout, lazy.term.dtype
        )
        if (view := backward(place.view, [step])) is None:
            place, view = self.new_place(dense, lazy.term.dtype), Strided.dense(step.before)
        self._write(lazy, replace(place, view=view))
        return Lazy(place, step.after)

    def _reshaped_home(self, value: Value) -> Term | None:
        """The dense output that is the value, but for its shape."""
        for output, home in self._homes.items():
            is_value = output is value or (output.op == "reshape" and output.inputs[0] is value)
            if is_value and home.view == Strided.dense(output.shape):
                return replace(home, view=Strided.dense(value.shape))
        return None
