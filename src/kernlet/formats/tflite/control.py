"""Converters for the operators that run other subgraphs."""

from __future__ import annotations

from collections.abc import Sequence

import tflite

from kernlet.core import dtypes as dt
from kernlet.formats import contents, reading
from kernlet.formats.tflite.operation import Operation
from kernlet.graph import control, fold
from kernlet.graph import primitives as p
from kernlet.graph.value import Value

_MOST_WRITTEN_OUT = 1024  # steps


def callees(operator: str, op: Operation) -> list[int]:
    """The subgraphs that a node runs."""
    if operator == "IF":
        return [(options := op.options(tflite.IfOptions)).ThenSubgraphIndex(), options.ElseSubgraphIndex()]
    if operator == "WHILE":
        return [(options := op.options(tflite.WhileOptions)).CondSubgraphIndex(), options.BodySubgraphIndex()]
    if operator == "STABLEHLO_COMPOSITE":
        return [op.options(tflite.StableHLOCompositeOptions).DecompositionSubgraphIndex()]
    return []


def composite(op: Operation, *inputs: Value) -> list[Value]:
    """A named operator that comes with its own definition."""
    return op.call(op.options(tflite.StableHLOCompositeOptions).DecompositionSubgraphIndex(), inputs)


def if_(op: Operation, condition: Value, *inputs: Value) -> list[Value]:
    options = op.options(tflite.IfOptions)
    return control.branch(
        contents.condition(condition),
        lambda: op.call(options.ThenSubgraphIndex(), inputs),
        lambda: op.call(options.ElseSubgraphIndex(), inputs),
    )


def while_(op: Operation, *inputs: Value) -> list[Value]:
    """A short loop whose count is known on loading is written out, so that its steps fuse."""
    options, state = op.options(tflite.WhileOptions), list(inputs)

    def with_condition(state: Sequence[Value]) -> list[Value]:
        again = op.call(options.CondSubgraphIndex(), state)[0]
        return [p.cast(p.reshape(again, ()), dt.bool_), *state]

    for _ in range(_MOST_WRITTEN_OUT + 1):
        if not reading.may_write_out() or (again := fold.known_scalar(with_condition(state)[0])) is None:
            break
        if not again:
            return state
        state = op.call(options.BodySubgraphIndex(), state)
    return control.repeat(
        lambda _, *state: with_condition(op.call(options.BodySubgraphIndex(), state)),
        with_condition(inputs),
        condition=0,
    )[1:]
