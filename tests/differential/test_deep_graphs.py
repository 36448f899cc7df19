"""Graphs far deeper than Python's stack, of the kinds that the compiler follows from node to node."""

import numpy as np
import pytest

import kernlet as kl

ROWS = np.arange(1500 * 8, dtype=np.float32).reshape(-1, 8)
FILTER = np.ones((1, 1, 1, 2), np.float32)

# What to repeat, written once for Kernlet and NumPy; the input's rows; how often.
CHAINS = {
    "maps": (lambda k, x: k.maximum(x, k.abs(x)), 8, 1200),
    "concatenations": (lambda k, x: k.concat([x, ROWS[:1]], axis=0), 8, 600),
    "pads and crops": (lambda k, x: k.pad(x, [(1, 0), (0, 0)])[:-1], 100, 60),
    "slices of a named size": (lambda k, x: x[1:], "n", 1200),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chain(name):
    step, rows, count = CHAINS[name]

    def chain(k, x):
        for _ in range(count):
            x = step(k, x)
        return x

    x = ROWS if rows == "n" else ROWS[:rows]
    program = kl.configure(lambda x: chain(kl, x), kl.TensorInfo((rows, 8), "float32"))
    np.testing.assert_array_equal(program(x), chain(np, x))


def test_convolution_after_a_chain_of_views():
    def shuffled(k, x):
        for _ in range(600):
            x = k.reshape(k.permute_dims(x, (0, 1, 3, 2)), (1, 1, 2, 4))
        return x

    x = ROWS[0].reshape(1, 1, 2, 4)
    program = kl.configure(lambda x: kl.conv2d(shuffled(kl, x), FILTER), kl.TensorInfo(x.shape, "float32"))
    np.testing.assert_array_equal(program(x), shuffled(np, x)[..., 1:] + shuffled(np, x)[..., :-1])
