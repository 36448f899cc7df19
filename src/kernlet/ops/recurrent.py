"""Recurrent layers. Sequences are [steps, batch, features], and gates are in ONNX's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from kernlet.core.sizes import Shape
from kernlet.graph import primitives as p
from kernlet.graph.loops import Loop
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops.activations import Activation, activate
from kernlet.ops.casts import dynamic_quantize
from kernlet.ops.indexing import index, take_along_axis
from kernlet.ops.operands import axes_of, flag, number, require_shape, tensor
from kernlet.ops.products import linear
from kernlet.ops.promotion import real_floats
from kernlet.ops.registry import operator
from kernlet.ops.shapes import flip, for_each_batch, split

Functions: TypeAlias = Sequence[Activation | str]


@operator()
def reverse_sequence(x: Value, lengths: Value, axis: int = 0, batch_axis: int = 1) -> Value:
    """Reverses the first `lengths[i]` entries along `axis`, for each position i on `batch_axis`."""
    x = tensor(x)
    axis, batch_axis = axes_of((axis, batch_axis), x.rank)
    ends, step = for_each_batch("lengths", lengths, x.shape, batch_axis), p.iota(x.shape[axis], axis, x.rank)
    return take_along_axis(x, p.where(step < ends, ends - 1 - step, step), axis)


class _Layer:
    """What the layers share. One product before the loop takes the input's part in all steps."""

    def __init__(
        self,
        gates: int,
        x: Value,
        weight: Value,
        recurrent: Value,
        bias: Value | None,
        clip: float | None,
        quantize_inputs: bool = False,
    ) -> None:
        x, recurrent = tensor(x), tensor(recurrent)
        message = "got an input {} and recurrent weights {}, expected (steps, batch, features) and a matrix"
        require(x.rank == 3 and recurrent.rank == 2, message, x.shape, recurrent.shape)
        self.x, self.width = real_floats(x), recurrent.shape[1]
        self.dtype = self.x.dtype if x.quant else x.dtype
        self.quantize_inputs = flag("quantize_inputs", quantize_inputs)
        self.clip = None if clip is None else number("clip", clip)
        self.recurrent = self.operand("recurrent weights", recurrent, (gates * self.width, self.width))
        self.driven = self.product(self.x, self.operand("weights", weight, (gates * self.width, x.shape[2])))
        if bias is not None:
            self.driven += self.operand("a bias", bias, (gates * self.width,))

    def operand(self, name: str, given: Value | None, shape: Shape) -> Value:
        """Zeros if it is not given."""
        if given is None:
            return p.full(shape, 0, self.x.dtype)
        given = real_floats(given, name)
        require_shape(name, given, shape)
        return p.reshape(p.cast(given, self.x.dtype), shape)

    def product(self, x: Value, weight: Value) -> Value:
        return linear(
            p.cast(p.dequantize(*dynamic_quantize(x)), x.dtype) if self.quantize_inputs else x, weight
        )

    def gate(self, total: Value, function: Activation | str) -> Value:
        return activate(total if self.clip is None else p.clip(total, -self.clip, self.clip), function)

    def run(
        self,
        step: Callable[..., object],
        initial: Sequence[Value | None],
        parameters: Sequence[Value],
        lengths: Value | None,
        reverse: bool,
    ) -> tuple[Value, ...]:
        """`step` takes the function that sets a next state, the input's part, and the states."""
        count, batch, _ = self.x.shape
        live = (
            None
            if lengths is None
            else p.iota(count, 0, 3) < for_each_batch("lengths", lengths, self.x.shape, 1)
        )

        def ordered(x: Value) -> Value:
            if not flag("reverse", reverse):
                return x
            return flip(x, 0) if lengths is None else reverse_sequence(x, lengths)

        states = [self.operand("a state", given, (batch, self.width)) for given in initial]
        driven = ordered(self.driven)
        loop = Loop(count, states, [driven, self.recurrent, *parameters, *([] if live is None else [live])])

        def advance(state: int, value: Value) -> Value:
            kept = value if live is None else p.where(loop.entry(live), value, loop.states[state])
            return loop.advance(state, kept)

        step(advance, loop.entry(driven), *loop.states)
        histories = loop.finish()
        outputs = ordered(histories[0] if live is None else p.where(live, histories[0], 0))
        return tuple(p.cast(x, self.dtype) for x in (outputs, *(index(one, -1) for one in histories)))


def _functions(given: Functions, count: int) -> Functions:
    fits = isinstance(given, Sequence) and not isinstance(given, str) and len(given) == count
    require(fits, "got activations={!r}, expected {} of them", given, count)
    return given


@operator(static=("weight", "recurrent"))
def rnn(
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    hidden: Value | None = None,
    *,
    lengths: Value | None = None,
    reverse: bool = False,
    clip: float | None = None,
    activation: Activation | str = "tanh",
) -> tuple[Value, ...]:
    """h = activation(x @ weight.T + h @ recurrent.T + bias) for each step of x[steps, batch, features].

    Gives h for all steps, and the last h. `hidden` is the first h, or zeros. A sequence stops at its entry
    of `lengths`, and gives zeros from there on. `clip` bounds what goes into activations.
    """
    layer = _Layer(1, x, weight, recurrent, bias, clip)

    def step(advance: Callable[..., Value], driven: Value, h: Value) -> None:
        advance(0, layer.gate(driven + linear(h, layer.recurrent), activation))

    return layer.run(step, [hidden], [], lengths, reverse)


@operator(static=("weight", "recurrent"))
def gru(
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    hidden: Value | None = None,
    *,
    recurrent_bias: Value | None = None,
    reset_after: bool = False,
    lengths: Value | None = None,
    reverse: bool = False,
    clip: float | None = None,
    activations: Functions = ("sigmoid", "tanh"),
) -> tuple[Value, ...]:
    """A gated recurrent layer; the rows of its weights are the update, reset and new gates. See `rnn`.

    With `reset_after`, as in PyTorch, the reset gate scales the recurrent product rather than its input.
    """
    layer, (opening, squashing) = _Layer(3, x, weight, recurrent, bias, clip), _functions(activations, 2)
    offset = layer.operand("a recurrent bias", recurrent_bias, (3 * layer.width,))
    gates, new = slice(None, 2 * layer.width), slice(2 * layer.width, None)

    def step(advance: Callable[..., Value], driven: Value, h: Value) -> None:
        def fed(h: Value, rows: slice) -> Value:
            return linear(h, index(layer.recurrent, rows), index(offset, rows))

        feedback = split(fed(h, slice(None)), 3, 1) if reset_after else split(fed(h, gates), 2, 1)
        parts = split(driven, 3, 1)
        update, reset = (layer.gate(parts[i] + feedback[i], opening) for i in (0, 1))
        recalled = reset * feedback[2] if reset_after else fed(reset * h, new)
        advance(0, (1 - update) * layer.gate(parts[2] + recalled, squashing) + update * h)

    return layer.run(step, [hidden], [offset], lengths, reverse)


@operator(static=("weight", "recurrent"))
def lstm(
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    *,
    peepholes: Value | None = None,
    coupled: bool = False,
    quantize_inputs: bool = False,
    lengths: Value | None = None,
    reverse: bool = False,
    clip: float | None = None,
    activations: Functions = ("sigmoid", "tanh", "tanh"),
) -> tuple[Value, ...]:
    """A long short-term memory; the rows of its weights are the input, output, forget and cell gates.

    As `rnn`, and also gives the last cell. `peepholes` weigh the cell into the first three gates. If
    `coupled`, the forget gate is 1 less the input gate. With `quantize_inputs`, x and each h go through
    `dynamic_quantize`, so that their products with quantized weights run on integers.
    """
    layer = _Layer(4, x, weight, recurrent, bias, clip, quantize_inputs)
    opening, squashing, emitting = _functions(activations, 3)
    peeps = () if peepholes is None else split(layer.operand("peepholes", peepholes, (3 * layer.width,)), 3)

    def step(advance: Callable[..., Value], driven: Value, h: Value, c: Value) -> None:
        sums = split(driven + layer.product(h, layer.recurrent), 4, 1)

        def gate(position: int, c: Value) -> Value:
            return layer.gate(sums[position] + peeps[position] * c if peeps else sums[position], opening)

        admitted = gate(0, c)
        kept = 1 - admitted if coupled else gate(2, c)
        c = advance(1, kept * c + admitted * layer.gate(sums[3], squashing))
        advance(0, gate(1, c) * activate(c, emitting))

    return layer.run(step, [hidden, cell], peeps, lengths, reverse)
