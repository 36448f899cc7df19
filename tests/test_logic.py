"""Comparisons, logic and operations on bits."""

import numpy as np
from harness import LENGTHS, Case, all_pairs, check, each, floats, integers, like_numpy, quantized, refused

import kernlet as kl

COMPARISONS = "equal not_equal less less_equal greater greater_equal"
LOGIC = "logical_and logical_or logical_xor"
BITS = "bitwise_and bitwise_or bitwise_xor"
SHIFTS = "bitwise_left_shift bitwise_right_shift"
FLOATS = [0, -0.0, 1, -2.5, np.inf, -np.inf, np.nan]

CASES = [
    like_numpy("floats", f"{COMPARISONS} {LOGIC}", all_pairs(FLOATS, "float32")),
    like_numpy("bools", f"{COMPARISONS} {LOGIC} {BITS} add multiply maximum", all_pairs([0, 1], "bool")),
    like_numpy("int8", f"{COMPARISONS} {BITS} {SHIFTS}", all_pairs([-128, -3, 0, 1, 7, 8, 127], "int8")),
    like_numpy("uint64", f"less {SHIFTS}", all_pairs([0, 1, 31, 32, 63, 64, 2**64 - 1], "uint64")),
    like_numpy("mixed signs", "less equal", [np.int8([-1, 5, -1]), np.uint8([255, 5, 0])]),
    like_numpy("kinds of float", "isnan isinf isfinite signbit logical_not", [np.float16(FLOATS)]),
    like_numpy(
        "kinds of integer", "isnan isfinite signbit logical_not bitwise_invert", [np.int32([-4, 0, 4])]
    ),
    like_numpy(
        "uint64 and int64",
        COMPARISONS,
        [np.uint64([2**62 + 1, 2**64 - 1, 2**63, 0, 7]), np.int64([2**62, -1, -2, 1, 7])],
    ),
    Case(
        "numbers outside the type",
        lambda x: (kl.less(x, 300), kl.greater(x, -1), kl.equal(x, 256)),
        [np.uint8([0, 44, 255])],
        lambda x: (x < 300, x > -1, x == 256),
    ),
    Case(
        "quantized",
        kl.less,
        [quantized(33, scale=0.5, zero_point=100), quantized(33, dtype="int8", scale=0.25)],
        lambda a, b: a.real < b.real,
    ),
    Case(
        "where",
        lambda c, a, b: (kl.where(c, a, b), kl.where(c, a, -np.inf), kl.where(b, 1, b)),
        [floats(3, 1) > 0, floats(3, 5), integers(5, dtype="int8")],
        lambda c, a, b: (np.where(c, a, b), np.where(c, a, -np.inf), np.where(b, 1, b)),
        again=[[floats(3, 1, seed=n) > 0, floats(3, n), integers(n, dtype="int8")] for n in LENGTHS],
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)


def test_bad_input():
    refused(kl.bitwise_and, floats(2), floats(2), match="bitwise_and: got float32, expected plain integers")
    refused(kl.bitwise_invert, quantized(2), match="got quantized uint8, expected plain integers")
    refused(kl.bitwise_left_shift, np.bool_([1]), np.bool_([1]), match="got bools, expected integers")
