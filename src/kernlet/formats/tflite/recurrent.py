"""The LSTM over a sequence, written out step by step."""

from __future__ import annotations

from typing import Any

import tflite

from kernlet.core.errors import UnsupportedError
from kernlet.formats.tflite.operation import Operation, fused_activation
from kernlet.graph import primitives as p
from kernlet.graph.value import Value
from kernlet.ops import products, shapes
from kernlet.ops.activations import activate
from kernlet.ops.operands import real

_INPUT, _FORGET, _CELL, _OUTPUT = range(4)


def _normalized(x: Value) -> Value:
    centred = x - p.reduce("sum", x, [1]) / x.shape[1]
    return centred / p.apply("sqrt", p.reduce("sum", centred * centred, [1]) / x.shape[1] + 1e-8)


def _clipped(x: Value, limit: float) -> Value:
    return p.clip(x, -limit, limit) if limit > 0 else x


def sequence_lstm(op: Operation, x: Value, *inputs: Value | None) -> Value:
    """Without weights for the input gate, that gate lets in what the forget gate drops."""
    options = op.options(tflite.UnidirectionalSequenceLSTMOptions)
    if x.quant is not None or options.DiagonalRecurrentTensors():
        raise UnsupportedError("integer activations" if x.quant else "diagonal recurrent weights")
    activation, time_axis = fused_activation(options), 0 if options.TimeMajor() else 1
    parts: list[Any] = [None if part is None else real(part) for part in inputs] + [None] * 4
    weights, recurrent, biases, norms = (parts[first : first + 4] for first in (0, 4, 11, 19))
    peepholes = [parts[8], parts[9], None, parts[10]]
    projection, projection_bias, hidden, cell = parts[15:19]

    # One product serves all gates, and for the input all steps too.
    gates = [gate for gate in range(4) if weights[gate] is not None]
    driven = products.linear(x, shapes.concat([weights[gate] for gate in gates]))
    feedback = shapes.concat([recurrent[gate] for gate in gates])

    def opening(sums: dict[int, Value], gate: int, cell: Value) -> Value:
        total = sums[gate] if peepholes[gate] is None else sums[gate] + peepholes[gate] * cell
        total = total if norms[gate] is None else _normalized(total) * norms[gate]
        return activate(total + biases[gate], activation if gate == _CELL else "sigmoid")

    outputs = []
    for step in shapes.unstack(driven, time_axis):
        total = step + products.linear(hidden, feedback)
        sums = dict(zip(gates, shapes.split(total, len(gates), 1), strict=True))
        kept = opening(sums, _FORGET, cell)
        admitted = opening(sums, _INPUT, cell) if _INPUT in sums else 1 - kept
        cell = _clipped(kept * cell + admitted * opening(sums, _CELL, cell), options.CellClip())
        hidden = opening(sums, _OUTPUT, cell) * activate(cell, activation)
        if projection is not None:
            hidden = _clipped(products.linear(hidden, projection, projection_bias), options.ProjClip())
        outputs.append(hidden)
    return shapes.stack(outputs, time_axis)
