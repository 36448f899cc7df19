"""Converters for recurrent layers. After its outputs, each gives the next value of each of its states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tflite

from kernlet.core.errors import UnsupportedError
from kernlet.formats.tflite.operation import Operation, fused_activation
from kernlet.graph.value import Value
from kernlet.ops import recurrent, shapes
from kernlet.ops.indexing import index
from kernlet.ops.operands import real

_INPUT, _FORGET, _CELL, _OUTPUT = range(4)

Layer = Callable[..., tuple[Value, ...]]  # from options, x[steps, batch, features] and the other inputs


def _rnn(options: Any, x: Value, inputs: Sequence[Any], reverse: bool = False) -> tuple[Value, ...]:
    return recurrent.rnn(x, *inputs, reverse=reverse, activation=fused_activation(options) or "identity")


def _lstm(options: Any, x: Value, inputs: Sequence[Any], reverse: bool = False) -> tuple[Value, ...]:
    parts = [*inputs, *[None] * 4]
    weights, feedback, biases, norms = (parts[first : first + 4] for first in (0, 4, 11, 19))
    projection, projection_bias, hidden, cell = parts[15:19]
    coupled, is_normalized = weights[_INPUT] is None, norms[_FORGET] is not None
    if any(one is not None and one.dtype.is_integer and one.quant is None for one in parts):
        raise UnsupportedError("an integer bias without a scale")

    def joined(gates: Sequence[Any], sign: int = -1) -> Value:
        """A missing input gate lets in what the forget gate drops, and 1 - sigmoid(x) is sigmoid(-x)."""
        first = real(gates[_FORGET]) * sign if coupled else real(gates[_INPUT])
        others = (gates[gate] for gate in (_OUTPUT, _FORGET, _CELL))
        return shapes.concat([first, *(real(one) for one in others if one is not None)])

    activation = fused_activation(options) or "identity"
    return recurrent.lstm(
        x,
        joined(weights),
        joined(feedback),
        joined(biases),
        hidden,
        cell,
        peepholes=None if parts[9] is None else joined([parts[8], parts[9], None, parts[10]]),
        norm_weights=joined(norms, 1) if is_normalized else None,
        projection=projection,
        projection_bias=projection_bias,
        cell_clip=options.CellClip() if options.CellClip() > 0 else None,
        projection_clip=options.ProjClip() if options.ProjClip() > 0 else None,
        reverse=reverse,
        activations=("sigmoid", activation, activation),
    )


def _over_sequence(layer: Layer, options: Any, x: Value, *rest: Any) -> list[Value]:
    order = (0, 1, 2) if options.TimeMajor() else (1, 0, 2)
    outputs, *states = layer(options, shapes.permute_dims(x, order), *rest)
    return [shapes.permute_dims(outputs, order), *states]


def _both_ways(
    layer: Layer, options: Any, x: Value, halves: Sequence[Any], further: Sequence[Any]
) -> list[Value]:
    if any(one is not None for one in further):
        raise UnsupportedError("an auxiliary input")
    forward, backward = (_over_sequence(layer, options, x, halves[way], bool(way)) for way in (0, 1))
    outputs = [forward[0], backward[0]]
    return [
        *([shapes.concat(outputs, 2)] if options.MergeOutputs() else outputs),
        *forward[1:],
        *backward[1:],
    ]


def rnn(op: Operation, x: Value, *inputs: Value) -> list[Value]:
    _, hidden = _rnn(op.options(tflite.RNNOptions), index(x, None), inputs)
    return [hidden, hidden]


def sequence_rnn(op: Operation, x: Value, *inputs: Value) -> list[Value]:
    return _over_sequence(_rnn, op.options(tflite.SequenceRNNOptions), x, inputs)


def bidirectional_rnn(op: Operation, x: Value, *inputs: Value | None) -> list[Value]:
    options = op.options(tflite.BidirectionalSequenceRNNOptions)
    return _both_ways(_rnn, options, x, (inputs[:4], inputs[4:8]), inputs[8:])


def lstm(op: Operation, x: Value, *inputs: Value | None) -> list[Value]:
    options = op.options(tflite.LSTMOptions)
    if options.KernelType() != tflite.LSTMKernelType.FULL:
        raise UnsupportedError("the basic kernel")
    _, hidden, cell = _lstm(options, index(x, None), inputs)
    return [hidden, hidden, cell]


def sequence_lstm(op: Operation, x: Value, *inputs: Value | None) -> list[Value]:
    options = op.options(tflite.UnidirectionalSequenceLSTMOptions)
    if options.DiagonalRecurrentTensors():
        raise UnsupportedError("diagonal recurrent weights")
    return _over_sequence(_lstm, options, x, inputs)


def bidirectional_lstm(op: Operation, x: Value, *inputs: Value | None) -> list[Value]:
    halves = inputs[:17] + inputs[34:36], inputs[17:34] + inputs[36:38]
    return _both_ways(_lstm, op.options(tflite.BidirectionalSequenceLSTMOptions), x, halves, inputs[38:])
