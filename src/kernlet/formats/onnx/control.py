"""Converters for If, Loop and Scan. Each subgraph arrives as a function from its inputs to its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.formats import contents, reading
from kernlet.formats.onnx.binding import Context
from kernlet.formats.onnx.sequences import Appended, Tensors
from kernlet.graph import control, fold
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import shapes
from kernlet.ops.operands import axis_of

Subgraph: TypeAlias = Callable[..., list[Any]]

_MOST_WRITTEN_OUT = 16  # steps


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(x, Value) for x in values):
        raise UnsupportedError("a sequence that a branch gives, or that a loop stacks")
    return list(values)


def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    if isinstance(truth := contents.condition(condition), int):
        return (then_branch if truth else else_branch)()
    return control.branch(truth, lambda: _tensors(then_branch()), lambda: _tensors(else_branch()))


def loop(most: Value | None = None, condition: Value | None = None, *initial: Any, body: Subgraph) -> Any:
    """Without a `condition` to start with, ONNX Runtime still heeds the body's, and so do we."""
    count = None if most is None else contents.size(p.reshape(most, ()), "a count")
    going = p.constant(True) if condition is None else p.reshape(condition, ())
    has_sequences = any(isinstance(x, Tensors) for x in initial)
    if has_sequences and isinstance(count, int) and (results := _written_out(body, count, going, initial)):
        return results
    first = last = [x if isinstance(x, Value) else Appended.of(x) for x in initial]

    def step(number: Value, going: Value, *states: Value) -> list[Value]:
        nonlocal last
        going, *results = body(number, going, *_assembled(first, states, is_growing=True))
        last = [x if isinstance(x, Value) else Appended.of(x) for x in results[: len(first)]]
        return [number + 1, p.reshape(going, ()), *_parts(last), *_tensors(results[len(first) :])]

    results = control.repeat(step, [p.constant(0, dt.int64), going, *_parts(first)], count, condition=1)[2:]
    return [*_assembled(last, results, is_growing=False), *results[len(_parts(first)) :]]


def _parts(states: Sequence[Value | Appended]) -> list[Value]:
    return [part for x in states for part in ((x,) if isinstance(x, Value) else (x.elements, x.table))]


def _assembled(like: Sequence[Value | Appended], parts: Sequence[Value], is_growing: bool) -> list[Any]:
    rest = iter(parts)
    return [
        next(rest) if isinstance(x, Value) else Appended(next(rest), next(rest), x.known, is_growing)
        for x in like
    ]


def _written_out(body: Subgraph, count: int, going: Value, states: Sequence[Any]) -> list[Any] | None:
    """So that the lengths of sequences stay known. None unless the steps are few, and all are taken."""
    entries: list[list[Value]] = []
    for number in range(count):
        if count > _MOST_WRITTEN_OUT or not reading.may_write_out() or not fold.known_scalar(going):
            return None
        going, *results = body(p.constant(number, dt.int64), going, *states)
        states = results[: len(states)]
        entries.append(results[len(states) :])
    return [*states, *map(shapes.stack, zip(*entries, strict=True))] if entries else None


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
