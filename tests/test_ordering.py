"""Sorting, running sums and scattering."""

import numpy as np
import pytest
from harness import LENGTHS, Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl


def descending(x, axis=-1):
    """A stable order, with NaN first."""
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, stable=True), axis)


def top(x, k, axis=-1, largest=True):
    order = descending(x, axis) if largest else np.argsort(x, axis, stable=True)
    order = order.take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def scattered(x, places, updates, reduction):
    result = x.copy()
    if reduction == "none":
        result[places] = updates
    else:
        {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}[reduction].at(
            result, places, updates
        )
    return result


def scatter_nd_case(reduction, x, updates):
    indices = integers(len(updates), 2, dtype="int64", low=-3, high=2)
    return Case(
        f"scatter_nd {reduction}",
        lambda *inputs: kl.scatter_nd(*inputs, reduction),
        [x, indices, updates],
        lambda x, indices, updates: scattered(x, tuple(indices.T), updates, reduction),
    )


special = np.float32([3, np.nan, -0.0, np.inf, 0, 3, -np.inf, np.nan, 1, 0, -0.0])
many = np.round(floats(2, 100_000), 4)
many[0, [5, -1]] = np.nan

CASES = [
    Case(
        "ties and NaN",
        lambda x: (kl.argsort(x), kl.argsort(x, descending=True)),
        [special],
        lambda x: (np.argsort(x, stable=True), descending(x)),
    ),
    Case(
        "sort any length",
        lambda x: kl.sort(x, 0),
        [floats(2, 3)],
        lambda x: np.sort(x, 0),
        again=[[floats(n, 3)] for n in (0, *LENGTHS, 7000)],
    ),
    Case(
        "sort bytes",
        lambda x: kl.sort(x, 1, descending=True),
        [quantized(2, 70, 3)],
        lambda x: Quantized(np.sort(x.stored, 1)[:, ::-1], x.quant),
        steps=0,
    ),
    Case("top 100 of many", lambda x: kl.top_k(x, 100), [many], lambda x: top(x, 100)),
    Case(
        "smallest int64",
        lambda x: kl.top_k(x, 5, 0, largest=False),
        [integers(150, 2, dtype="int64")],
        lambda x: top(x, 5, 0, False),
    ),
    Case(
        "running sum of any length",
        lambda x: kl.cumulative_sum(x, 1),
        [integers(2, 5, 3, dtype="int8")],
        lambda x: np.cumsum(x, 1),
        again=[[integers(2, n, 3, dtype="int8")] for n in (0, 1, 1024, 1025, 70_000)],
    ),
    Case(
        "running sums shifted",
        lambda x: (
            kl.cumulative_sum(x, 0, include_initial=True),
            kl.cumulative_sum(x, 0, exclusive=True, reverse=True),
        ),
        [floats(9, 4)],
        lambda x: (np.cumulative_sum(x, axis=0, include_initial=True), np.cumsum(x[::-1], 0)[::-1] - x),
        atol=1e-6,
    ),
    Case(
        "running sum of halves",
        kl.cumulative_sum,
        [np.ones(3000, np.float16)],
        np.arange(1, 3001).astype(np.float16),
    ),
    scatter_nd_case("none", integers(3, 4, 5, dtype="uint8"), integers(20, 5, dtype="uint8")),
    scatter_nd_case("mul", floats(3, 4, 37), floats(20, 37)),
    scatter_nd_case("add", floats(3, 4, 5), floats(20, 5)),
    scatter_nd_case("max", integers(3, 4, dtype="int16"), integers(7, dtype="int16")),
    Case(
        "scatter_elements",
        lambda *inputs: kl.scatter_elements(*inputs, 1, "mul"),
        [floats(4, 5), integers(3, 7, low=-5, high=4), floats(3, 7)],
        lambda x, indices, updates: scattered(x, (np.arange(len(indices))[:, None], indices), updates, "mul"),
        again=[[floats(2, 9), integers(2, n, low=0, high=8), floats(2, n)] for n in (0, 40)],
    ),
    Case(
        "more duplicates than a software GPU's loop has steps",
        lambda *inputs: kl.scatter_elements(*inputs, reduction="add"),
        [np.zeros(2, np.int32), np.ones(70_000, np.int32), np.ones(70_000, np.int32)],
        np.int32([0, 70_000]),
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


@pytest.mark.parametrize("length", [1, 8, 9, 33, 129, 1000])
def test_top_k_of_fixed_lengths(length):
    x = integers(3, length, low=0, high=20)
    counts = sorted({0, 1, min(7, length), length})
    results = kl.configure(lambda x: [kl.top_k(x, k)[1] for k in counts], kl.TensorInfo(x.shape, x.dtype))(x)
    assert [one.tolist() for one in results] == [top(x, k)[1].tolist() for k in counts]


@pytest.mark.parametrize("dtype", ["uint32", "uint64", "int8"])
def test_top_k_over_a_whole_type(dtype):
    x = integers(2, 333, dtype=dtype)
    np.testing.assert_array_equal(kl.top_k(x, 3)[1], top(x, 3)[1])


def test_constants_fold_to_the_same_results():
    indices, updates = np.int64([[3], [0], [3]]), floats(3)

    def function(x):
        ranked = kl.argsort(np.tile(special, 5), descending=True)
        return (
            kl.scatter_nd(x, indices, updates),
            kl.scatter_nd(x, indices, updates, "min"),
            kl.cumulative_sum(ranked),
        )

    def expected(x):
        results = (scattered(x, indices[:, 0], updates, reduction) for reduction in ("none", "min"))
        return *results, np.cumsum(descending(np.tile(special, 5)))

    check(Case("", function, [floats(5)], expected), kl.device("cpu"))


def test_direct_calls():
    x = floats(4, 30)
    np.testing.assert_array_equal(kl.top_k(x, 3), top(x, 3))
    np.testing.assert_array_equal(kl.sort(x > 0), np.sort(x > 0))
    np.testing.assert_array_equal(kl.cumulative_sum(x[0] > 0), np.cumsum(x[0] > 0))


def test_refusals():
    x = floats(3, 4)
    refused(lambda x: kl.top_k(x, 5), x, match="top_k: got k=5 for an axis of size 4")
    refused(kl.cumulative_sum, x, match="no axis")
    refused(lambda x: kl.scatter_nd(x, np.int64([[3]]), x[:1]), x, match="index 3 for an axis of size 3")
    refused(
        lambda x: kl.scatter_nd(x, np.int64([[0]]), x),
        x,
        match=r"updates of shape \(3, 4\), expected \(1, 4\)",
    )
    refused(kl.scatter_elements, x, integers(3, 4), integers(3, 4), match="int32 updates for float32")
    refused(kl.scatter_elements, x, integers(3, 5), floats(3, 5), match="none larger")


def test_cumulative_prod_over_several_blocks(device):
    x = 1 + floats(2, 3000) / 100
    expected = np.cumprod(x.astype(float), 1)
    np.testing.assert_allclose(kl.cumulative_prod(x, 1, device=device), expected, rtol=1e-4)
