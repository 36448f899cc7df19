"""Converters for the operators that run other subgraphs. Those are written out in place."""

from __future__ import annotations

import tflite

from kernlet.core import dtypes as dt
from kernlet.core.errors import UnsupportedError
from kernlet.formats.reading import scalar
from kernlet.formats.tflite.operation import Operation
from kernlet.graph import fold
from kernlet.graph import primitives as p
from kernlet.graph.value import Value

_MAX_ITERATIONS = 1024


def composite(op: Operation, *inputs: Value) -> list[Value]:
    """A named operator that comes with its own definition."""
    return op.call(op.options(tflite.StableHLOCompositeOptions).DecompositionSubgraphIndex(), inputs)


def if_(op: Operation, condition: Value, *inputs: Value) -> list[Value]:
    """Unless the condition is a constant, both branches run and it picks between their results."""
    options, condition = op.options(tflite.IfOptions), p.cast(p.reshape(condition, ()), dt.bool_)
    branches = options.ThenSubgraphIndex(), options.ElseSubgraphIndex()
    if (known := fold.known_numbers(condition)) is not None:
        return op.call(branches[not known], inputs)
    pairs = list(zip(*(op.call(branch, inputs) for branch in branches), strict=True))
    if any((a.shape, a.dtype, a.quant) != (b.shape, b.dtype, b.quant) for a, b in pairs):
        raise UnsupportedError("branches whose results differ in shape or type")
    return [p.where(condition, a, b) for a, b in pairs]


def while_(op: Operation, *inputs: Value) -> list[Value]:
    """A loop whose count is known on loading, such as one over a sequence of fixed length."""
    options, state = op.options(tflite.WhileOptions), list(inputs)
    for _ in range(_MAX_ITERATIONS + 1):
        again = scalar(op.call(options.CondSubgraphIndex(), state)[0], "a loop's condition")
        if not isinstance(again, int):
            raise UnsupportedError("a number of iterations that depends on a size; pin it with shapes=")
        if not again:
            return state
        state = op.call(options.BodySubgraphIndex(), state)
    raise UnsupportedError(f"more than {_MAX_ITERATIONS} iterations")
