"""A node of the graph, which is also the tensor that it computes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from kernlet.core.dtypes import DType
from kernlet.core.quant import Quant
from kernlet.core.sizes import Shape, Size

VIEWS = frozenset({"reshape", "transpose", "slice", "expand"})
next_serial = itertools.count().__next__
origin: ContextVar[str] = ContextVar("origin", default="")  # the operator or the model's node being built


class Value:
    """Immutable. Made by the functions of `primitives`, which say what each `op` and its `attrs` mean."""

    __slots__ = (
        "attrs",
        "dtype",
        "folded",
        "inputs",
        "is_constant",
        "op",
        "origin",
        "quant",
        "serial",
        "shape",
    )

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value],
        shape: Sequence[Size],
        dtype: DType,
        attrs: dict[str, Any] | None = None,
        quant: Quant | None = None,
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.attrs = attrs or {}
        self.quant = quant  # what the stored integers mean to operators; primitives ignore it
        self.is_constant: bool = (
            op not in ("input", "sizes")
            and all(value.is_constant for value in self.inputs)
            and all(isinstance(size, int) for size in self.shape)
        )
        self.folded: Any = NotImplemented  # the memo of `fold.known`
        self.serial = next_serial()  # tells what a branch or a loop makes from what it finds
        self.origin = origin.get()  # for profiles

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self.attrs.get('function', self.op)} {self.dtype}{list(self.shape)}>"

    def with_inputs(self, inputs: Sequence[Value]) -> Value:
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        rebuilt = Value(self.op, inputs, self.shape, self.dtype, self.attrs, self.quant)
        rebuilt.origin = self.origin
        return rebuilt

    # Shorthand for the primitives of the same meaning: one type on both sides, no regard for quantization.

    def _map(function: str, swap: bool = False) -> Any:  # type: ignore[misc]
        def method(*operands: Any) -> Value:
            from kernlet.graph.primitives import apply

            return apply(function, *(operands[::-1] if swap else operands))

        return method

    __add__, __radd__ = _map("add"), _map("add", swap=True)
    __sub__, __rsub__ = _map("subtract"), _map("subtract", swap=True)
    __mul__, __rmul__ = _map("multiply"), _map("multiply", swap=True)
    __truediv__, __rtruediv__ = _map("divide"), _map("divide", swap=True)
    __lt__, __gt__ = _map("less"), _map("less", swap=True)
    __le__, __ge__ = _map("less_equal"), _map("less_equal", swap=True)
    __and__, __or__, __xor__ = _map("and"), _map("or"), _map("xor")
    __neg__, __invert__ = _map("negative"), _map("not")
    del _map

    def __bool__(self) -> bool:
        raise TypeError("a tensor's contents are not known while a graph is being built")


def in_order(outputs: Iterable[Value], stop: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """All that the outputs depend on, inputs before their users. It does not look behind a `stop`."""
    order: dict[Value, None] = {}
    stack = [(output, False) for output in reversed(list(outputs))]
    while stack:
        value, expanded = stack.pop()
        if value in order:
            continue
        if expanded or stop(value):
            order[value] = None
        else:
            stack.append((value, True))
            stack.extend((source, False) for source in reversed(value.inputs))
    return list(order)
