"""Reductions."""

import numpy as np
import pytest
from harness import LENGTHS, Case, Quantized, check, each, floats, integers, quantized, refused

import kernlet as kl

FOUNDING = ("sum", "mean", "prod", "sum_square", "min", "max", "argmin", "argmax")


def flat_position(function):
    """NumPy's arg reductions, extended to several axes."""

    def reference(x, axis, keepdims):
        if not isinstance(axis, tuple):
            return function(x, axis, keepdims=keepdims)
        moved = np.moveaxis(x, axis, range(-len(axis), 0))
        found = function(moved.reshape(*moved.shape[: -len(axis)], -1), -1)
        return np.expand_dims(found, axis) if keepdims else found

    return reference


REFERENCES = {
    "sum_square": lambda x, axis, keepdims: np.sum(x.astype(np.sum(x).dtype) ** 2, axis, keepdims=keepdims),
    "l1_norm": lambda x, axis, keepdims: np.sum(np.abs(x), axis, keepdims=keepdims),
    "l2_norm": lambda x, axis, keepdims: np.sqrt(np.sum(x * x, axis, keepdims=keepdims)),
    "logsumexp": lambda x, axis, keepdims: np.logaddexp.reduce(x, axis, keepdims=keepdims),
    "argmin": flat_position(np.argmin),
    "argmax": flat_position(np.argmax),
}


def reference(name, x, axis, keepdims):
    function = REFERENCES.get(name) or getattr(np, name)
    if isinstance(x, Quantized):
        exact = function(x.real, axis, keepdims=keepdims)
        return exact if name.startswith("arg") else Quantized.of(exact, x.quant, x.stored.dtype)
    if x.dtype.kind != "f":
        return function(x, axis, keepdims=keepdims)
    exact = function(x.astype(np.float64), axis, keepdims=keepdims)
    return exact.astype(x.dtype) if exact.dtype.kind == "f" else exact


def case(label, inputs, axis, keepdims=False, names=FOUNDING, **tolerance):
    return Case(
        f"{label}, axis {axis}",
        lambda x: tuple(getattr(kl, name)(x, axis=axis, keepdims=keepdims) for name in names),
        inputs[:1],
        lambda x: tuple(reference(name, x, axis, keepdims) for name in names),
        again=[[x] for x in inputs[1:]],
        **tolerance,
    )


def near_one(*shape, dtype="float32"):
    """Neither their sums cancel nor their products overflow."""
    return floats(*shape, dtype=dtype, low=0.8, high=1.22)


def with_nan_at(position, length=67):
    return np.where(np.arange(length) == position, np.nan, floats(length))


SUMS = ("sum", "mean")
PER_COLUMN = kl.Quant([0.1, 0.2, 0.4], [0, 5, -5], axis=1)

CASES = [
    case("float32", [near_one(3, n) for n in (*LENGTHS, 1500)], -1, rtol=2e-5),
    case("float32", [near_one(n, 2 * n + 1) for n in LENGTHS], 0, keepdims=True, rtol=2e-5),
    case("float32", [near_one(3, 5, 7, 9)], (0, 2), rtol=2e-5),
    case("float32", [near_one(3, 5, 7)], None, keepdims=True, rtol=2e-5),
    case("float32", [near_one(2, 3)], (), names=FOUNDING[:6], rtol=2e-7),
    case("a scalar", [near_one()], None, rtol=2e-7),
    case("float16", [near_one(3, 37, 5, dtype="float16")], 1, rtol=1e-3),
    case("float64", [near_one(3, 37, dtype="float64")], 1, names=("sum", "var", "argmax"), rtol=1e-14),
    case("int32", [integers(5, n) for n in LENGTHS], 1),
    case("uint8", [integers(300, 7, dtype="uint8")], 0),
    case(
        "bool", [floats(5, 3) > 0], 1, names=("sum", "mean", "max", "argmin", "any", "all", "count_nonzero")
    ),
    case("quantized uint8", [quantized(9, n, scale=0.01, zero_point=128) for n in (3, 17, 131)], 1),
    case("quantized int8", [quantized(4, 35, dtype="int8", scale=0.02, zero_point=-9)], 0, keepdims=True),
    case(
        "others", [near_one(4, 33) - 2], 1, names=("l1_norm", "l2_norm", "logsumexp", "var", "std"), rtol=2e-6
    ),
    case(
        "logsumexp",
        [np.float32([[1000, 1001], [-np.inf, -np.inf], [np.inf, 0]])],
        1,
        names=["logsumexp"],
        rtol=2e-7,
    ),
    case("nothing to reduce", [floats(3, 0)], 1, names=("sum", "mean", "prod", "any", "all")),
    case("no integers to reduce", [integers(0, 2)], 0, names=SUMS),
    case("no results", [floats(0, 3)], 1),
    case(
        "NaN",
        [np.float32([1, np.nan, 2]), np.float32([np.nan, 1, 2]), *map(with_nan_at, (0, 9, 40, 66))],
        0,
        names=FOUNDING[4:],
    ),
    case(
        "ties",
        [np.float32([3, 9, 9, 1, 9]), np.zeros(5000, np.float32), floats(70000).round()],
        0,
        names=FOUNDING[6:],
    ),
    case("only infinities", [np.float32([[-np.inf] * 19, [np.inf] * 19])], 1, names=FOUNDING[4:]),
    *(
        Case(
            f"mean of {dtype}",
            lambda x: kl.mean(x, axis=1),
            [integers(64, 700, dtype=dtype) >> np.arange(64, dtype=dtype)[:, None]],
            lambda x: (x.astype(object).sum(1) / 700).astype(np.float64),
            rtol=3e-16,
        )
        for dtype in ("int64", "uint64")
    ),
    Case(
        "dtype",
        lambda x, h: (
            kl.sum(x, dtype="int8"),
            kl.mean(x, dtype="float32"),
            kl.mean(x, dtype="int32"),
            kl.argmax(x, dtype="int32"),
            kl.sum(h, dtype="float32"),
        ),
        [np.int8([-100, -100, -100, 2]), np.float16([60000, 60000])],
        (np.int8(-42), np.float32(-74.5), np.int32(-74), np.int32(3), np.float32(120000)),
    ),
    Case(
        "correction",
        lambda x: kl.var(x, axis=0, correction=1),
        [floats(9, 4) + 1000],
        lambda x: np.var(x.astype(np.float64), axis=0, ddof=1).astype(np.float32),
        rtol=2e-5,
    ),
    Case(
        "quant",
        lambda x: tuple(f(x, axis=1, quant=kl.Quant(0.7, 9)) for f in (kl.sum, kl.mean, kl.max)),
        [quantized(6, 50, zero_point=120)],
        lambda x: tuple(
            Quantized.of(f(x.real, 1), kl.Quant(0.7, 9), "uint8") for f in (np.sum, np.mean, np.max)
        ),
    ),
    Case(
        "a scale for each column",
        lambda x: (kl.mean(x, axis=0), kl.argmax(x, axis=1)),
        [Quantized(integers(11, 3, dtype="int8"), PER_COLUMN)],
        lambda x: (
            Quantized.of(x.real.mean(0), kl.Quant(PER_COLUMN.scale, PER_COLUMN.zero_point, axis=0), "int8"),
            x.real.argmax(1),
        ),
    ),
    case(
        "quantized sum saturates", [Quantized(np.full(100, 3, np.int8), kl.Quant(1))], 0, names=SUMS, steps=0
    ),
    case(
        "quantized sum beyond int32",
        [Quantized(np.full(70000, 32767, np.int16), kl.Quant(1, -9))],
        0,
        names=SUMS,
        steps=0,
    ),
    case("half accumulator", [np.full((256, 256), 2, np.float16)], None, names=["mean"]),
]


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@each(CASES)
def test_case(case, device):
    check(case, device)


@pytest.mark.parametrize(("shape", "axis"), [((2**22,), 0), ((2**22, 2), 0), ((2, 2**22), 1)])
def test_long_sum(device, shape, axis):
    total = kl.sum(np.full(shape, 0.1, np.float32), axis=axis, device=device)
    np.testing.assert_allclose(total, 419430.4, rtol=2e-5)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: kl.sum(x, axis=2), floats(2, 3), "sum: got axis 2 for 2 axes, expected -2 to 1"),
        (
            lambda x: kl.mean(x, axis=(0, -2)),
            floats(2, 3),
            r"got the axes \(0, -2\), expected none to repeat",
        ),
        (lambda x: kl.prod(x, axis=1.0), floats(2, 3), "got axis=1.0, expected a whole number"),
        (lambda x: kl.sum(x, keepdims="yes"), floats(2), "got keepdims='yes', expected a bool"),
        (
            kl.max,
            floats(0, 3),
            r"max: got the shape \(0, 3\) to reduce over the axes \(0, 1\), expected at least",
        ),
        (lambda x: kl.argmin(x, axis=1), floats(3, 0), "expected at least one element"),
        (
            lambda x: kl.argmax(x, dtype="int8"),
            floats(3),
            "got dtype=int8, expected integers of 32 or 64 bits",
        ),
        (lambda x: kl.sum(x, quant=kl.Quant(1)), floats(3), "got quant= with a plain float32"),
        (lambda x: kl.sum(x, quant=0.5), quantized(3), "got quant=0.5, expected a kernlet.Quant"),
        (kl.sum, Quantized(np.int8([[1, 2, 3]]), PER_COLUMN), "each position on axis 1, expected quant="),
    ],
)
def test_bad_input(function, x, message):
    refused(function, x, match=message)
