"""Element-wise arithmetic and casts."""

import operator

import ml_dtypes
import numpy as np
import pytest
from harness import (
    LENGTHS,
    Case,
    Quantized,
    all_pairs,
    check,
    each,
    floats,
    integers,
    like_numpy,
    quantized,
    refused,
)

import kernlet as kl

SIGNS = (operator.add, operator.sub)


def saturated(exact, dtype):
    return np.clip(exact, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def wrapped(exact, dtype):
    return (exact % 2**64).astype(np.uint64).astype(dtype)


def at_lengths(make):
    """The arguments of a Case for pairs of inputs at awkward lengths."""
    first, *others = [[make(0, 3, n), make(1, 3, n)] for n in LENGTHS]
    return {"inputs": first, "again": others}


def integer_case(*types, dtype=None):
    return Case(
        f"{' and '.join(types)} to {dtype}",
        lambda a, b: tuple(
            function(a, b, overflow=overflow, dtype=dtype)
            for function in (kl.add, kl.subtract, kl.multiply)
            for overflow in ("wrap", "saturate")
        ),
        expected=lambda a, b: tuple(
            fit(function(a.astype(object), b.astype(object)), dtype or np.result_type(a, b))
            for function in (*SIGNS, operator.mul)
            for fit in (wrapped, saturated)
        ),
        **at_lengths(lambda i, *shape: integers(*shape, dtype=types[i], seed=i)),
    )


def float_case(dtype):
    return Case(
        np.dtype(dtype).name,
        lambda a, b: (kl.add(a, b), kl.subtract(a, b, overflow="saturate"), kl.multiply(a, b)),
        expected=lambda a, b: (a + b, a - b, a * b),
        **at_lengths(lambda i, *shape: floats(*shape, dtype=dtype, low=-99, high=99, seed=i)),
    )


def quantized_case(dtype, *zero_points):
    out = kl.Quant(0.11, zero_points[2])
    return Case(
        f"quantized {dtype}",
        lambda a, b: (kl.add(a, b, quant=out), kl.subtract(a, b, quant=out), kl.subtract(a, b)),
        expected=lambda a, b: (
            *(Quantized.of(sign(a.real, b.real), out, dtype) for sign in SIGNS),
            Quantized.of(a.real - b.real, a.quant, dtype),
        ),
        **at_lengths(
            lambda i, *shape: quantized(
                *shape, dtype=dtype, scale=(0.1, 0.07)[i], zero_point=zero_points[i], seed=i
            )
        ),
    )


ODD_FLOATS = [0, -0.0, 0.1, 0.5, -0.5, 1, -1.5, 2.5, -7, 1e4, np.inf, -np.inf, np.nan]
EDGES = [-(2**63), -(2**62), -(2**32), -3037000500, -2, -1, 0, 1, 2, 3037000499, 2**31, 2**32, 2**63 - 1]
PER_ROW = kl.Quant([0.1, 0.2, 0.4], [0, 5, -5], axis=0)

CASES = [
    integer_case("uint8", "uint8"),
    integer_case("uint8", "uint8", dtype="int16"),
    integer_case("int16", "uint8"),
    integer_case("uint8", "int16"),
    integer_case("int16", "int16"),
    integer_case("int32", "int32"),
    integer_case("uint8", "uint8", dtype="int8"),
    integer_case("uint64", "uint64"),
    *map(float_case, ["float16", ml_dtypes.bfloat16, "float32", "float64"]),
    quantized_case("uint8", 128, 3, 100),
    quantized_case("int8", -7, 20, 5),
    quantized_case("int16", 0, 0, 0),
    Case(
        "broadcast",
        kl.add,
        [np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[100, 200]])],
        np.float32([[101, 202], [103, 204], [105, 206]]),
    ),
    Case(
        "broadcast on both sides",
        kl.subtract,
        [floats(5, 1, 19), floats(3, 1)],
        np.subtract,
        again=[[floats(5, 3, 1), floats(1, 19)], [floats(0, 1, 4), floats(2, 4)]],
    ),
    Case(
        "overflow policy",
        lambda a, b, c: (
            *(f(a, b, overflow=overflow) for overflow in ("wrap", "saturate") for f in (kl.add, kl.subtract)),
            kl.multiply(c, c, overflow="saturate"),
        ),
        [np.uint8([200, 3]), np.uint8([100, 5]), np.full(33, 50000, np.uint16)],
        (*np.uint8([[44, 8], [100, 254], [255, 8], [100, 0]]), np.full(33, 65535, np.uint16)),
    ),
    Case(
        "saturating int64",
        lambda a, b: tuple(f(a, b, overflow="saturate") for f in (kl.add, kl.subtract, kl.multiply)),
        all_pairs(EDGES, "int64"),
        lambda a, b: tuple(
            saturated(f(a.astype(object), b.astype(object)), "int64") for f in (*SIGNS, operator.mul)
        ),
    ),
    Case(
        "Python numbers",
        lambda u, h: (kl.subtract(3, u), kl.add(h, 0.1), kl.multiply(h, 3), kl.add(u, h)),
        [integers(9, dtype="uint8"), floats(9, dtype="float16")],
        lambda u, h: (3 - u, h + 0.1, h * 3, u + h),
    ),
    Case(
        "quantized with floats",
        lambda q, x: (kl.multiply(q, 0.5), kl.add(x, q), kl.add(q, q, dtype="float32")),
        [Quantized(integers(3, 7, dtype="int8"), PER_ROW), floats(2, 3, 7)],
        lambda q, x: (
            Quantized.of(q.real / 2, PER_ROW, "int8"),
            Quantized.of(x + q.real, kl.Quant(PER_ROW.scale, PER_ROW.zero_point, axis=1), "int8"),
            (q.real * 2).astype(np.float32),
        ),
        rtol=2e-7,
    ),
    *(
        Case(
            f"bias_add {dtype}",
            kl.bias_add,
            [floats(2, 3, 5, dtype=dtype), floats(5, dtype=dtype)],
            np.add,
            again=[[floats(2, 3, n, dtype=dtype), floats(n, dtype=dtype)] for n in LENGTHS],
        )
        for dtype in ("float16", "float32")
    ),
    like_numpy(
        "two floats",
        "divide floor_divide remainder fmod minimum maximum copysign pow",
        all_pairs(ODD_FLOATS, "float32"),
        rtol=3e-7,
    ),
    like_numpy(
        "two int8", "floor_divide remainder fmod minimum maximum", all_pairs(range(-128, 128, 8), "int8")
    ),
    like_numpy("two int64", "floor_divide remainder fmod", all_pairs(EDGES, "int64")),
    like_numpy("two uint32", "floor_divide remainder maximum pow", all_pairs([0, 1, 7, 2**32 - 1], "uint32")),
    like_numpy("one float", "negative positive sign floor ceil round trunc", [np.float32(ODD_FLOATS)]),
    like_numpy("one integer", "negative sign floor ceil round trunc", [np.int16([-32768, -2, 0, 9])]),
    Case(
        "truncate_divide and squared_difference",
        lambda a, b: (kl.truncate_divide(a, b), kl.squared_difference(a, b)),
        [np.int32([7, -7, 7, 1]), np.int32([2, 2, -2, 0])],
        (np.int32([3, -3, -3, 0]), np.int32([25, 81, 81, 1])),
    ),
    Case(
        "powers by a number",
        lambda x: tuple(kl.pow(x, y) for y in (2, 3, 0.5, -1.5)),
        [floats(35, low=-4, high=4)],
        lambda x: tuple(x**y for y in (2, 3, 0.5, -1.5)),
        rtol=3e-7,
    ),
    Case(
        "clip",
        lambda x, y, u: (
            kl.clip(x, -1, 2),
            kl.clip(x, y),
            kl.clip(x, 3, y),
            kl.clip(u, -5, 300),
            kl.clip(u, max=9),
        ),
        [*all_pairs(ODD_FLOATS, "float32"), integers(169, dtype="uint8")],
        lambda x, y, u: (np.clip(x, -1, 2), np.clip(x, y, None), np.clip(x, 3, y), u, np.minimum(u, 9)),
    ),
    Case(
        "floats to integers",
        lambda x: tuple(
            kl.astype(x, dtype, overflow="saturate") for dtype in ("int8", "uint32", "int64", "bool")
        ),
        [np.float32([1.7, -1.7, 2.5, 300, -300, 1e30, np.nan, 0])],
        (
            np.int8([1, -1, 2, 127, -128, 127, 0, 0]),
            np.uint32([1, 0, 2, 300, 0, 2**32 - 1, 0, 0]),
            np.int64([1, -1, 2, 300, -300, 2**63 - 1, 0, 0]),
            np.arange(8) < 7,
        ),
    ),
    Case(
        "integers to others",
        lambda x: (
            *(kl.cast(x, "uint8", overflow=overflow) for overflow in ("wrap", "saturate")),
            kl.cast(x, "uint64", overflow="saturate"),
            kl.cast(x, "float16"),
        ),
        [integers(37, low=-70000, high=70000)],
        lambda x: (
            x.astype("uint8"),
            saturated(x, "uint8"),
            np.maximum(x, 0).astype("uint64"),
            x.astype("float16"),
        ),
    ),
    Case(
        "quantize saturates, with ties to even",
        lambda x: kl.quantize(x, kl.Quant(1)),
        [np.float32([-1000, -128, 127, 1000, 0.5, 1.5, -2.5, np.inf])],
        Quantized(np.int8([-128, -128, 127, 127, 0, 2, -2, 127]), kl.Quant(1)),
        steps=0,
    ),
    Case(
        "dequantize and requantize",
        lambda q: (kl.dequantize(q), kl.quantize(q, kl.Quant(0.3, 128), "uint8")),
        [Quantized(integers(3, 17, dtype="int8"), PER_ROW)],
        lambda q: (q.real.astype(np.float32), Quantized.of(q.real, kl.Quant(0.3, 128), "uint8")),
        rtol=2e-7,
    ),
    Case(
        "dynamic_quantize",
        kl.dynamic_quantize,
        [np.float32([0, 2, -3, -2.5, 1.34, 0.51])],
        lambda x: (
            (np.uint8([153, 255, 0, 26, 221, 179]), np.float32(5 / 255), np.uint8(153))
            if x.any()
            else (np.zeros(6, np.uint8), np.float32(1), np.uint8(0))
        ),
        rtol=2e-7,
        again=[[np.zeros(6, np.float32)]],
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


@pytest.mark.parametrize("side", [0, 1])
def test_subtract_in_place(device, side):
    arrays = [integers(5, 19, dtype="int16", seed=seed) for seed in (0, 1)]
    tensors = [kl.tensor(array, device=device) for array in arrays]
    kl.subtract(*tensors, out=tensors[side])
    np.testing.assert_array_equal(tensors[side].numpy(), arrays[0] - arrays[1])


def test_bias_add_in_place_on_some_rows(device):
    x, bias = floats(20, 7), floats(7)
    t = kl.tensor(x, device=device)
    expected = x + bias * ((np.arange(20) >= 9) & (np.arange(20) < 16))[:, None]
    kl.bias_add(t[9:16], kl.tensor(bias, device=device), out=t[9:16])
    np.testing.assert_array_equal(t.numpy(), expected)


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (kl.add, [floats(2, 3), floats(4)], r"add: got the shapes \(2, 3\) and \(4,\), expected shapes that"),
        (
            lambda x: kl.add(x, x, overflow="clamp"),
            [floats(2)],
            "got overflow='clamp', expected one of 'wrap'",
        ),
        (lambda x: kl.add(x, x, dtype="int7"), [floats(2)], "add: got the data type int7"),
        (lambda x: kl.add(x, 300), [np.uint8([1])], "got the number 300 for uint8, expected 0 to 255"),
        (lambda x: kl.add(x, x, quant=kl.Quant(1)), [np.uint8([1])], "got quant= with a plain uint8"),
        (lambda x: kl.add(x, x, quant=kl.Quant(1, -1)), [quantized(2)], "got the zero point -1 for uint8"),
        (kl.subtract, [quantized(2), np.uint8([1, 2])], "got a quantized tensor and a plain uint8 one"),
        (kl.subtract, [np.bool_([1]), np.bool_([1])], "subtract: got bools, expected numbers"),
        (
            kl.bias_add,
            [floats(2, 3), floats(1)],
            r"bias_add: got a bias of shape \(1,\) for an input of shape",
        ),
        (kl.bias_add, [floats(2, 3), floats(2, 3)], "expected a vector as long as the last axis"),
        (kl.bias_add, [floats(3), floats(3, dtype="float16")], "got a float16 bias for a float32 input"),
        (kl.dequantize, [np.int8([1])], "dequantize: got a plain int8 tensor, expected a quantized"),
        (lambda x: kl.quantize(x, 0.1), [floats(2)], "quantize: got quant=0.1, expected a kernlet.Quant"),
        (lambda x: kl.quantize(x, kl.Quant(1), "float16"), [floats(2)], "got a quantized float16 tensor"),
    ],
)
def test_bad_input(function, inputs, message):
    refused(function, *inputs, match=message)
