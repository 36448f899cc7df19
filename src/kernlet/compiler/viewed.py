"""Lets a pass look through views, and apply them again to what it makes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kernlet.core.strided import Strided
from kernlet.graph import primitives as p
from kernlet.graph.value import VIEWS, Value


class Viewed(NamedTuple):
    """A value as the views that lead to it from another."""

    source: Value
    views: list[Value]

    @staticmethod
    def of(value: Value) -> Viewed:
        views: list[Value] = []
        while value.op in VIEWS:
            views.append(value)
            value = value.inputs[0]
        return Viewed(value, views[::-1])

    @property
    def function(self) -> str | None:
        return self.source.attrs["function"] if self.source.op == "map" else None

    def replay(self, operand: Value) -> Value:
        """The same views of something that broadcasts to the source's shape."""
        value = p.expand(operand, self.source.shape)
        for view in self.views:
            value = Value(view.op, (value,), view.shape, operand.dtype, view.attrs)
        return value

    def compact(self, operand: Value, uniform: Iterable[int]) -> Value | None:
        """`replay`, with size 1 on the axes where it repeats. None unless the `uniform` ones do."""
        shape = self.views[-1].shape if self.views else self.source.shape
        if all(size == 1 for size in operand.shape):
            return p.reshape(operand, (1,) * len(shape))
        if 0 in shape:
            return None
        aligned = (1,) * (self.source.rank - operand.rank) + operand.shape
        layout: Strided | None = Strided.dense(aligned).expand(self.source.shape)
        for view in self.views:
            layout = layout and _applied(view, layout)
        if layout is None or any(layout.strides[axis] != 0 for axis in uniform):
            return None
        value = self.replay(operand)
        for axis, stride in enumerate(layout.strides):
            value = p.slice_axis(value, axis, 0, 1) if stride == 0 else value
        return value


def _applied(view: Value, layout: Strided) -> Strided | None:
    if view.op == "slice":
        return layout.slice(view.attrs["starts"], view.shape, view.attrs["steps"])
    if view.op == "transpose":
        return layout.transpose(view.attrs["order"])
    return layout.expand(view.shape) if view.op == "expand" else layout.reshape(view.shape)
