"""Looks ahead through the graph, for what fusion cannot see from a value's inputs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from kernlet.core.sizes import Size
from kernlet.graph.value import VIEWS, Value

_PASSES_THROUGH = frozenset({"map", "reshape", "transpose", "expand", "reduce", "window"})


def widens(value: Value) -> bool:
    """Whether it only turns stored numbers into wider ones, which is cheaper to repeat than to store."""
    function = value.attrs.get("function") if value.op == "map" else None
    return function in ("cast", "dequantize") and value.dtype.size > value.inputs[0].dtype.size


def parts_of(concat: Value) -> Iterator[tuple[Value, Size]]:
    """Each with its start on the joined axis."""
    start: Size = 0
    for part in concat.inputs:
        yield part, start
        start += part.shape[concat.attrs["axis"]]


class Ownership:
    def __init__(self, order: Sequence[Value], outputs: Collection[Value], leaves: Collection[Value]) -> None:
        self.shared: set[Value] = set()  # needed by several kernels, so written to memory
        self.uses = Counter(source for value in order if value not in leaves for source in value.inputs)
        self.feeds_reduction: set[Value] = set()  # within its own kernel
        self.feeds_window: set[Value] = set()
        self.concat_of: dict[Value, tuple[Value, Size]] = {}  # where it can be written in the first place

        kernels: dict[Value, set[Hashable]] = defaultdict(set)  # those that need a value
        for value in reversed(order):
            if value in outputs:
                kernels[value].add(value)
            if len(kernels[value]) > 1 and (value in outputs or self._is_written(value)):
                self.shared.add(value)
                kernels[value] = {value}
                self.feeds_reduction.discard(value)
                self.feeds_window.discard(value)
            for position, source in enumerate(() if value in leaves else value.inputs):
                kernels[source] |= kernels[value] if value.op in _PASSES_THROUGH else {(value, position)}
                for op, feeding in (("reduce", self.feeds_reduction), ("window", self.feeds_window)):
                    if value.op == op or (value.op in _PASSES_THROUGH and value in feeding):
                        feeding.add(source)
            if value.op == "concat" and value not in leaves:
                self.concat_of.update({part: (value, start) for part, start in parts_of(value)})

    def _is_written(self, value: Value) -> bool:
        """If several kernels need it. A product that is only rearranged is written in its new order."""
        source = value
        while source.op in ("reshape", "transpose") and self.uses[source.inputs[0]] == 1:
            source = source.inputs[0]
        return source.op == "packed_contract" or not (value.op in VIEWS or widens(value))
