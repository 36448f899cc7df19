"""Converters for RNN, GRU and LSTM, which hold the weights of one or two directions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from kernlet.core import sizes
from kernlet.core.errors import UnsupportedError
from kernlet.formats.onnx.binding import padded, with_attributes_of
from kernlet.formats.onnx.quantized import dequantize
from kernlet.graph import primitives as p
from kernlet.graph.tracing import require
from kernlet.graph.value import Value
from kernlet.ops import recurrent
from kernlet.ops.activations import Activation
from kernlet.ops.indexing import index
from kernlet.ops.operands import real
from kernlet.ops.shapes import permute_dims, reshape, split, stack

# Our name for each, and how many of alpha and beta it takes.
_ACTIVATIONS = {
    "affine": ("affine", 2),
    "elu": ("elu", 1),
    "hardsigmoid": ("hard_sigmoid", 2),
    "leakyrelu": ("leaky_relu", 1),
    "relu": ("relu", 0),
    "scaledtanh": ("tanh", 2),
    "sigmoid": ("sigmoid", 0),
    "softplus": ("softplus", 0),
    "softsign": ("softsign", 0),
    "tanh": ("tanh", 0),
    "thresholdedrelu": ("thresholded_relu", 1),
}


def activations_named(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    unused, result = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r}")
        ours, count = _ACTIVATIONS[name.lower()]
        result.append(
            Activation(ours, **{key: left.pop(0) for key, left in list(unused.items())[:count] if left})
        )
    return result


def _directions(
    layer: Callable[..., tuple[Value, ...]],
    usual: list[str],
    inputs: Sequence[Any],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Value]:
    """`layer` takes a direction's activations, x, weights, two biases, states and peepholes."""
    x, weight, feedback, bias, lengths, hidden, cell, peepholes = padded(inputs, 8)
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    fits = sizes.equal(feedback.shape[0], len(backwards)) * sizes.equal(
        feedback.shape[2], hidden_size or feedback.shape[2]
    )
    message = "got recurrent weights {}, expected {} directions and hidden_size={}"
    require(fits, message, feedback.shape, len(backwards), hidden_size)
    if layout:
        x, hidden, cell = (None if one is None else permute_dims(one, (1, 0, 2)) for one in (x, hidden, cell))
    functions = activations_named(activations or usual * 2, activation_alpha, activation_beta)
    results = []
    for number, reverse in enumerate(backwards):
        w, r, b, *rest = (
            None if one is None else index(one, number)
            for one in (weight, feedback, bias, hidden, cell, peepholes)
        )
        biases = (None, None) if b is None else split(real(b), 2)
        own = functions[number * len(usual) :][: len(usual)]
        results.append(layer(own, x, w, r, *biases, *rest, lengths=lengths, reverse=reverse, clip=clip))
    steps, *last = zip(*results, strict=True)
    # Directions lie next to features in memory, since models go on to merge those two axes.
    outputs = p.transpose(stack(steps, 2), (1, 0, 2, 3) if layout else (0, 2, 1, 3))
    return [outputs, *(stack(states, layout) for states in last)]


def _total(bias: Value | None, other: Value | None) -> Value | None:
    return None if bias is None or other is None else bias + other


@with_attributes_of(_directions)
def rnn(*inputs: Value, **attributes: Any) -> list[Value]:
    def layer(functions: Any, x: Value, w: Value, r: Value, *rest: Any, **options: Any) -> Any:
        return recurrent.rnn(x, w, r, _total(*rest[:2]), rest[2], activation=functions[0], **options)

    return _directions(layer, ["Tanh"], inputs, **attributes)


@with_attributes_of(_directions)
def gru(*inputs: Value, linear_before_reset: int, **attributes: Any) -> list[Value]:
    def layer(functions: Any, x: Value, w: Value, r: Value, *rest: Any, **options: Any) -> Any:
        options |= {"recurrent_bias": rest[1], "reset_after": bool(linear_before_reset)}
        return recurrent.gru(x, w, r, rest[0], rest[2], activations=functions, **options)

    return _directions(layer, ["Sigmoid", "Tanh"], inputs, **attributes)


def _lstm(inputs: Sequence[Value], coupled: bool, quantize_inputs: bool, **attributes: Any) -> list[Value]:
    def layer(functions: Any, x: Value, w: Value, r: Value, *rest: Any, **options: Any) -> Any:
        options |= {"peepholes": rest[4], "coupled": coupled, "quantize_inputs": quantize_inputs}
        return recurrent.lstm(x, w, r, _total(*rest[:2]), *rest[2:4], activations=functions, **options)

    return _directions(layer, ["Sigmoid", "Tanh", "Tanh"], inputs, **attributes)


@with_attributes_of(_directions)
def lstm(*inputs: Value, input_forget: int, **attributes: Any) -> list[Value]:
    return _lstm(inputs, bool(input_forget), False, **attributes)


@with_attributes_of(_directions)
def dynamic_quantize_lstm(*inputs: Value, input_forget: int = 0, **attributes: Any) -> list[Value]:
    """The weights come transposed, with scales and zero points for each direction or each of its columns."""

    def weights(stored: Value, scale: Value, zero_point: Value) -> Value:
        parameters = (reshape(one, (stored.shape[0], 1, -1)) for one in (scale, zero_point))
        return permute_dims(dequantize(stored, *parameters), (0, 2, 1))

    x, weight, feedback, *others = inputs[:8]
    real_inputs = [x, weights(weight, *inputs[8:10]), weights(feedback, *inputs[10:]), *others]
    return _lstm(real_inputs, bool(input_forget), True, **attributes)
