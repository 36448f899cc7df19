"""Makes a graph report the indices that are out of range. `backends.faults` reads the report."""

from __future__ import annotations

import functools
from dataclasses import replace

from kernlet.core import dtypes as dt
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.tracing import Graph, tracing
from kernlet.graph.value import Value, in_order


def reported(graph: Graph) -> tuple[Graph, list[str]]:
    """The graph without `checked` nodes, and their messages.

    If there are any, it has a further input and output: the highest number of a message so far, counting
    from 1. The tests are reductions of their own, so the kernels that use the indices stay as they were.
    """
    if not any(node.op == "checked" for node in in_order(graph.outputs.values())):
        return graph, []
    messages: dict[str, int] = {}
    found: list[Value] = []

    def unchecked(node: Value) -> Value | None:
        if node.op != "checked":
            return None
        x, is_wrong = node.inputs
        if fold.known_numbers(node) is None:
            number = messages.setdefault(node.attrs["message"], len(messages) + 1)
            found.append(p.reshape(p.reduce("max", p.cast(is_wrong, dt.int32) * number, range(x.rank)), ()))
        return x

    with tracing(graph):
        graph = graph.rewritten(unchecked)
        if not found:
            return graph, []
        name, so_far = max([*graph.inputs, *graph.outputs], key=len) + "'", p.placeholder((), dt.int32)
        highest = functools.reduce(functools.partial(p.apply, "maximum"), found, so_far)
    inputs, outputs = {**graph.inputs, name: so_far}, {**graph.outputs, name: highest}
    return replace(graph, inputs=inputs, outputs=outputs), list(messages)
