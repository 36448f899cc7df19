"""A loop whose body is compiled once, and launched once for each step. Loops do not nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernlet.core import dtypes as dt
from kernlet.core import sizes
from kernlet.core.sizes import STEP, Size
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value


def _at(x: Value, position: Size) -> Value:
    return p.reshape(p.slice_axis(x, 0, position, 1), x.shape[1:])


class Loop:
    """Build the body from `states` and `entry`, give each state its next value, then call `finish`.

    `sequences` are the tensors that the body reads from outside; they are computed before the first step.
    Every state keeps its whole history, so no step overwrites what another reads.
    """

    def __init__(self, count: Size, initial: Sequence[Value], sequences: Sequence[Value]) -> None:
        require(sizes.less(0, count), "got a sequence of {} steps, expected at least one", count)
        self._histories = [Value("history", (x,), (count + 1, *x.shape), x.dtype) for x in initial]
        self._marks = [Value("loop", (*sequences, *self._histories), (), dt.int32, {"count": count})]
        self.states = [_at(history, STEP) for history in self._histories]

    @staticmethod
    def entry(sequence: Value) -> Value:
        """This step's position on the first axis."""
        return _at(sequence, STEP)

    def advance(self, state: int, value: Value) -> Value:
        """Sets the state of the next step, and gives it back."""
        self._marks.append(Value("advance", (self._histories[state], value), value.shape, value.dtype))
        return self._marks[-1]

    def finish(self) -> list[Value]:
        """For each state, its values after each step, along a new first axis."""
        # Values are scheduled depth first, so all that lies between the two marks is the body.
        end = Value("loop_end", self._marks, (), dt.int32)
        filled = [
            Value("filled", (end, history), history.shape, history.dtype) for history in self._histories
        ]
        return [p.slice_axis(history, 0, 1, history.shape[0] - 1) for history in filled]


def either(condition: Size, build: Callable[..., Value], operands: Sequence[Value]) -> Value:
    """`build(condition, *operands)`, compiled both ways as loops of one step or of none.

    The operands are all that it reads from outside, constants apart, and both ways give one shape.
    """
    if isinstance(condition, int):
        return build(bool(condition), *operands)
    history = None
    for truth, count in ((True, condition), (False, 1 - condition)):
        # Views of its own, so that a copy which one way makes is not mistaken for the operand in the other.
        x = build(truth, *(Value("reshape", (one,), one.shape, one.dtype) for one in operands))
        if history is None:
            history = Value("history", (p.full((0, *x.shape[1:]), 0, x.dtype),), (2, *x.shape), x.dtype)
        start = Value("loop", (*operands, history), (), dt.int32, {"count": count})
        end = Value("loop_end", (start, Value("advance", (history, x), x.shape, x.dtype)), (), dt.int32)
        history = Value("filled", (end, history), history.shape, x.dtype)
    assert history is not None
    return _at(history, 1)
