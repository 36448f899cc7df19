"""Tensors of more than 2**31 elements on the CPU. These take 7 GB of memory."""

import numpy as np
import pytest

import kernlet as kl

ROWS, COLUMNS = 2**16 + 1, 2**15
COUNT = ROWS * COLUMNS


@pytest.fixture(scope="module")
def x():
    """Zeros take no memory until they are written."""
    numbers = np.zeros((ROWS, COLUMNS), np.uint8)
    numbers[0, 1], numbers[-1, -2] = 3, 7
    return numbers


def only(result, *places):
    """Whether just the 3 and the 7 are there."""
    return [result[place] for place in places] == [3, 7] and np.count_nonzero(result) == 2


def float_mean(x):
    return kl.mean(kl.astype(x, "float32"))


OPEN = kl.TensorInfo(("rows", "columns"), "uint8")
CASES = {
    "map": lambda x: only(kl.maximum(x, x[1]), (0, 1), (-1, -2)),
    "flat map": lambda x: only(kl.abs(x.ravel()), 1, -2),
    "transpose": lambda x: only(kl.permute_dims(x, (1, 0)), (1, 0), (-2, -1)),
    "flip": lambda x: only(kl.flip(x.ravel()), -2, 1),
    "pad": lambda x: only(kl.pad(x.ravel(), [(2, 1)]), 3, -3),
    "concat": lambda x: only(kl.concat([x, x[1:2]], 0), (0, 1), (-2, -2)),
    "slice": lambda x: kl.slice(x.ravel(), [-3], [None]).tolist() == [0, 7, 0],
    "take": lambda x: only(kl.take(x, np.int64([0, ROWS - 1]), 0), (0, 1), (1, -2)),
    "scatter": lambda x: only(kl.scatter_nd(x, np.int64([[ROWS - 1]]), x[-1:]), (0, 1), (-1, -2)),
    "sum": lambda x: kl.sum(x) == 10,
    "rows": lambda x: only(kl.max(x, axis=1), 0, -1),
    "columns": lambda x: only(kl.max(x, axis=0), 1, -2),
    "mean": lambda x: np.isclose(kl.mean(x), 10 / COUNT, atol=0),
    "mean of floats": lambda x: np.isclose(kl.configure(float_mean, OPEN)(x), 10 / COUNT, atol=0),
    "count": lambda x: kl.count_nonzero(x) == 2,
    "argmax of rows": lambda x: kl.argmax(x, axis=1)[-1] == COLUMNS - 2,
    "pool": lambda x: only(kl.max_pool2d(x[None, None], (1, 8))[0, 0], (0, 0), (-1, -1)),
    "matmul": lambda x: kl.matmul(x, np.eye(COLUMNS, 2, 2 - COLUMNS, np.int8))[-1].tolist() == [7, 0],
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_right(x, name):
    assert CASES[name](x)


POSITIONS = {
    "argmax": kl.argmax,
    "take": lambda x: kl.take(x, np.int64([COUNT - 2])),
    "scatter": lambda x: kl.scatter_nd(x, np.int64([[ROWS - 1, 0]]), np.uint8([1])),
    "sort": lambda x: kl.top_k(x.ravel(), 1),
    "reflect": lambda x: kl.pad(x.ravel(), [(0, 2)], mode="reflect"),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_positions_beyond_int32_are_refused(x, name):
    with pytest.raises(kl.ValidationError, match=r"2\*\*31"):
        POSITIONS[name](x)
