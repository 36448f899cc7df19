"""Converters for If, Loop and Scan. Each subgraph arrives as a function from its inputs to its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.formats import reading
from kernlet.formats.onnx.binding import Context
from kernlet.graph import control, fold
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import shapes
from kernlet.ops.operands import axis_of

Subgraph: TypeAlias = Callable[..., list[Any]]

_MOST_WRITTEN_OUT = 256  # steps


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(x, Value) for x in values):
        raise UnsupportedError("a sequence whose length is known only at run time")
    return list(values)


def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    if isinstance(truth := reading.condition(condition), int):
        return (then_branch if truth else else_branch)()
    return control.branch(truth, lambda: _tensors(then_branch()), lambda: _tensors(else_branch()))


def loop(most: Value | None = None, condition: Value | None = None, *initial: Any, body: Subgraph) -> Any:
    """Without a `condition` to start with, ONNX Runtime still heeds the body's, and so do we."""
    count = None if most is None else reading.size(p.reshape(most, ()), "a count")
    going = p.constant(True) if condition is None else p.reshape(condition, ())
    if not all(isinstance(x, Value) for x in initial):
        return _written_out(body, count, going, initial)

    def step(number: Value, going: Value, *states: Value) -> list[Value]:
        going, *results = _tensors(body(number, going, *states))
        return [number + 1, p.reshape(going, ()), *results]

    return control.repeat(step, [p.constant(0, dt.int64), going, *initial], count, condition=1)[2:]


def _written_out(body: Subgraph, count: Any, going: Value, states: Sequence[Any]) -> list[Any]:
    """For states that are sequences, whose lengths must be known here."""
    entries: list[list[Value]] = []
    while isinstance(count, int | None) and (known := fold.known_scalar(going)) is not None:
        if not known or (count is not None and len(entries) >= count):
            return [*states, *map(shapes.stack, zip(*entries, strict=True))]
        if len(entries) == _MOST_WRITTEN_OUT:
            raise UnsupportedError(f"more than {_MOST_WRITTEN_OUT} steps over a sequence")
        going, *results = body(p.constant(len(entries), dt.int64), going, *states)
        states = results[: len(states)]
        entries.append(results[len(states) :])
    raise UnsupportedError("a sequence whose length is known only at run time")


def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Context,
) -> list[Value]:
    if node.version < 9:
        raise UnsupportedError("its form before opset 9")
    require(
        0 < num_scan_inputs <= len(inputs), "got num_scan_inputs={}, expected some inputs", num_scan_inputs
    )
    initial, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = [
        axis_of(axis, x.rank) for x, axis in zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)
    ]
    count, *others = lengths = [x.shape[axis] for x, axis in zip(scanned, axes, strict=True)]
    for other in others:
        require(sizes.equal(other, count), "got sequences of the lengths {}, expected one length", lengths)

    def step(number: Value, *states: Value) -> list[Value]:
        entries = [
            shapes.taken(x, count - 1 - number if backwards else number, axis)
            if count != 0
            else p.full((*x.shape[:axis], *x.shape[axis + 1 :]), 0, x.dtype)
            for x, axis, backwards in zip(
                scanned, axes, scan_input_directions or [0] * len(axes), strict=True
            )
        ]
        return [number + 1, *_tensors(body(*states, *entries))]

    results = control.repeat(step, [p.constant(0, dt.int32), *initial], count)[1:]
    finals, stacks = results[: len(initial)], results[len(initial) :]
    none = [0] * len(stacks)
    for x, axis, backwards in zip(
        stacks, scan_output_axes or none, scan_output_directions or none, strict=True
    ):
        axis = axis_of(axis, x.rank)
        order = [*range(1, axis + 1), 0, *range(axis + 1, x.rank)]
        finals.append(p.transpose(shapes.flip(x, 0) if backwards else x, order))
    return finals
