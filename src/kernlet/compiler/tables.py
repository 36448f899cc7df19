"""Replaces a costly function from one byte to another, such as a quantized SiLU, by a table of its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.functions import FUNCTIONS
from kernlet.graph.value import Value

_WORTH_A_TABLE = 16  # a change of scale costs 12, and later folds into less than a look-up


class _Function(NamedTuple):
    argument: Value
    values: Value  # a constant: the result for each pattern of the argument's bits
    cost: int


def _is_bytes(x: Value) -> bool:
    return x.dtype.is_integer and x.dtype.size == 1


def to_look_ups() -> Callable[[Value], Value | None]:
    functions: dict[Value, _Function] = {}

    def function_of(x: Value) -> _Function | None:
        if x not in functions and _is_bytes(x):
            return _Function(x, p.constant(np.arange(256, dtype=np.uint8).view(x.dtype.numpy)), 0)
        return functions.get(x)

    def rule(node: Value) -> Value | None:
        if node.op != "map" or node.is_constant:
            return None
        scalars = {x for x in node.inputs if fold.known_scalar(x) is not None}
        parts = {x: part for x in node.inputs if x not in scalars and (part := function_of(x))}
        if len({part.argument for part in parts.values()}) != 1 or set(node.inputs) != scalars | set(parts):
            return None
        operands = [parts[x].values if x in parts else p.reshape(x, ()) for x in node.inputs]
        cost = FUNCTIONS[node.attrs["function"]].cost + sum(part.cost for part in parts.values())
        function = next(iter(parts.values()))._replace(
            values=Value("map", operands, (256,), node.dtype, node.attrs), cost=cost
        )
        if node.shape != function.argument.shape:
            return None
        functions[node] = function
        if not _is_bytes(node) or cost < _WORTH_A_TABLE:
            return None
        if (numbers := fold.known_numbers(function.values)) is None:  # a bitcast does not fold
            return None
        table = np.ascontiguousarray(numbers)
        first = Value("constant", (), (), node.dtype, {"array": table[0, ...], "table": table})
        result = Value("map", (function.argument, first), node.shape, node.dtype, {"function": "look_up"})
        functions[result] = function
        return result

    return rule
