"""The operators made of the math functions. `test_math.py` measures those themselves."""

import math

import numpy as np
from harness import Case, Quantized, check, each, floats, quantized

import kernlet as kl

SIZES = [0, 1e-30, 1e-4, 0.999, 1, 1.001, 20, 89.2, 1e3, 1e9, 1e30, np.inf, np.nan]
SPECIALS = np.array([sign * size for size in SIZES for sign in (1, -1)])
NUMBERS = np.concatenate([SPECIALS, floats(100), floats(100, low=-9, high=9)])
REFERENCES = {"erf": np.vectorize(math.erf, otypes=[float]), "rsqrt": lambda x: 1 / np.sqrt(x)}


def case(names, dtype, rtol, *inputs):
    def expected(*xs):
        wide = [x.astype(np.float64) for x in xs]
        return tuple(
            (REFERENCES.get(name) or getattr(np, name))(*wide).astype(dtype) for name in names.split()
        )

    def function(*xs):
        return tuple(getattr(kl, name)(*xs) for name in names.split())

    return Case(f"{names}, {inputs[0].dtype}", function, inputs, expected, rtol=rtol, atol=1e-37)


FAMILIES = [
    "reciprocal rsqrt exp expm1 log log1p log2 log10 erf",
    "sin cos tan asin acos atan",
    "sinh cosh asinh acosh atanh",
]
PAIRS = [
    np.append(grid, floats(50, low=0, high=3, seed=i))
    for i, grid in enumerate(np.meshgrid(SPECIALS, SPECIALS))
]

CASES = [
    *(case(names, "float32", 6e-7, NUMBERS.astype("float32")) for names in FAMILIES),
    *(case(names, "float64", 2e-15, np.append(NUMBERS, 710.3)) for names in FAMILIES),
    case("atan2 hypot", "float32", 4e-7, *(side.astype("float32") for side in PAIRS)),
    case("logaddexp", "float32", 4e-7, *(side.astype("float32") * 3 for side in PAIRS)),
    case("exp atan", "float16", 1e-3, floats(33, dtype="float16", low=-9, high=9)),
    case("log sqrt", "float32", 3e-7, np.int16([1, 2, 30000])),
    Case("powers of two", kl.log2, [2 ** np.arange(-126, 128, dtype="f4")], np.arange(-126, 128, dtype="f4")),
    Case(
        "quantized",
        lambda x: kl.exp(x, quant=kl.Quant(0.05)),
        [quantized(70, scale=0.02, zero_point=128)],
        lambda x: Quantized.of(np.exp(x.real), kl.Quant(0.05), "uint8"),
    ),
]


@each(CASES)
def test_case(case, device):
    check(case, device)
