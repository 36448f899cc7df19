"""Recurrent layers, grid sampling and two normalisations. The ONNX tests cover their other options."""

import numpy as np
import pytest
from harness import Case, Quantized, check, each, floats

import kernlet as kl


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def over_steps(step, x, states):
    outputs = []
    for entry in x:
        states = step(entry, *states)
        outputs.append(states[0])
    return np.stack(outputs), *states


def zeros(x, recurrent):
    return np.zeros((x.shape[1], recurrent.shape[1]), x.dtype)


def rnn(x, w, r, b):
    return over_steps(lambda entry, h: [np.tanh(entry @ w.T + h @ r.T + b)], x, [zeros(x, r)])


def gru(x, w, r, b):
    def step(entry, h):
        driven, rows = np.split(entry @ w.T + b, 3, 1), np.split(r, 3)
        update, reset = (sigmoid(driven[i] + h @ rows[i].T) for i in (0, 1))
        return [(1 - update) * np.tanh(driven[2] + (reset * h) @ rows[2].T) + update * h]

    return over_steps(step, x, [zeros(x, r)])


def lstm(x, w, r, b):
    def step(entry, h, c):
        admitted, shown, kept, new = np.split(entry @ w.T + h @ r.T + b, 4, 1)
        c = sigmoid(kept) * c + sigmoid(admitted) * np.tanh(new)
        return sigmoid(shown) * np.tanh(c), c

    return over_steps(step, x, [zeros(x, r)] * 2)


def layer(name, gates, expected):
    weights = [floats(gates * 9, 4), floats(gates * 9, 9, low=-0.4, high=0.4), floats(gates * 9)]
    again = [[floats(steps, batch, 4), *weights] for steps, batch in [(1, 1), (17, 3)]]
    return Case(name, getattr(kl, name), [floats(5, 2, 4), *weights], expected, atol=1e-5, again=again)


def full_lstm(x, w, r, b, h, c, norms, projection, quantize):
    """With layer norm, a projection and both clips."""

    def step(entry, hidden, cell):
        sums = np.stack(np.split(entry @ w.T + hidden @ r.T, 4, 1))
        sums = (sums - sums.mean(2, keepdims=True)) / sums.std(2, keepdims=True)
        admitted, shown, kept, new = sums * norms.reshape(4, 1, -1) + b.reshape(4, 1, -1)
        cell = quantize(np.clip(sigmoid(kept) * cell + sigmoid(admitted) * np.tanh(new), -0.6, 0.6), 1)
        return quantize(np.clip((sigmoid(shown) * np.tanh(cell)) @ projection.T, -0.3, 0.3), 0), cell

    return over_steps(step, x, [h, c])


def quantized_lstm(*inputs):
    def stored(numbers, state):
        return Quantized.of(numbers, inputs[4 + state].quant, inputs[4 + state].stored.dtype)

    results = full_lstm(*(x.real for x in inputs), lambda *pair: stored(*pair).real)
    return tuple(map(stored, results, (0, 0, 1)))


FULL = [floats(*shape) for shape in [(3, 2, 4), (24, 4), (24, 5), (24,), (2, 5), (2, 6), (24,), (5, 6)]]
TYPES = ["int8", "int8", "int8", "int32", "int8", "int16", "int16", "int8"]
IMAGE = np.float32([[[[1, 2], [3, 4]]]])
GRID = np.float32([[[[-1, -1], [0, 0], [1, -1], [3, 1]]]])
CASES = [
    layer("rnn", 1, rnn),
    layer("gru", 3, gru),
    layer("lstm", 4, lstm),
    Case(
        "quantized lstm with every part",
        lambda *xs: kl.lstm(
            *xs[:6], norm_weights=xs[6], projection=xs[7], cell_clip=0.6, projection_clip=0.3
        ),
        [
            Quantized.of(x, kl.Quant(2**-7 if dtype == "int8" else 2**-11), dtype)
            for x, dtype in zip(FULL, TYPES, strict=True)
        ],
        quantized_lstm,
    ),
    Case(
        "reverse_sequence",
        lambda x, lengths: kl.reverse_sequence(x, lengths, axis=1, batch_axis=0),
        [np.int32([[1, 2, 3], [4, 5, 6]]), np.int64([2, 3])],
        np.int32([[2, 1, 3], [6, 5, 4]]),
    ),
    Case("hardmax", kl.hardmax, [np.float32([[1, 3, 3], [2, 0, 1]])], np.float32([[0, 1, 0], [1, 0, 0]])),
    Case(
        "lp_normalize",
        lambda x: (kl.lp_normalize(x, 1), kl.lp_normalize(x)),
        [np.float32([[3, -4], [0, 0]])],
        (np.float32([[3 / 7, -4 / 7], [0, 0]]), np.float32([[0.6, -0.8], [0, 0]])),
        rtol=1e-6,
    ),
    Case("grid_sample", kl.grid_sample, [IMAGE, GRID], np.float32([[[[0.25, 2.5, 0.5, 0]]]])),
    Case(
        "grid_sample at the border",
        lambda x, grid: kl.grid_sample(x, grid, padding="border", align_corners=True),
        [IMAGE, GRID],
        np.float32([[[[1, 2.5, 2, 4]]]]),
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


def test_a_direct_call(device):
    inputs = floats(6, 2, 4), floats(20, 4), floats(20, 5), floats(20)
    for actual, expected in zip(kl.lstm(*inputs, device=device), lstm(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kl.lstm(floats(3, 2, 4), floats(15, 4), floats(15, 5)), r"lstm: .* expected \(20, 5\)"),
        (lambda: kl.rnn(floats(3, 4), floats(5, 4), floats(5, 5)), "steps, batch, features"),
        (lambda: kl.rnn(floats(0, 2, 4), floats(5, 4), floats(5, 5)), "0 steps"),
        (lambda: kl.gru(floats(3, 2, 4), floats(15, 4), floats(15, 5), activations="relu"), "2 of them"),
        (lambda: kl.reverse_sequence(floats(3, 2), np.int32([1, 1, 1])), "expected 2 integers"),
        (lambda: kl.grid_sample(IMAGE, floats(1, 2, 2, 3)), "the last of size 2"),
    ],
)
def test_a_bad_call(call, message):
    with pytest.raises(kl.ValidationError, match=message):
        call()
