"""The math functions of the IR, in units in the last place, over the whole range of each type."""

import math

import accuracy
import numpy as np
import pytest
from ir_harness import evaluate

from kernlet.core import dtypes as dt
from kernlet.core.errors import UnsupportedError
from kernlet.ir import math as ir_math
from kernlet.ir.builder import Builder

COUNT = 2048  # of each kind of sample; more than enough to meet every branch of a range reduction


def samples(dtype, seed):
    """Every pair of special values when the seeds are 0 and 1, then any bits, then ordinary numbers."""
    limits, generator = np.finfo(dtype), np.random.default_rng(seed)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2, 3, limits.max, np.inf, np.nan]
    specials = np.array([sign * size for size in sizes for sign in (1, -1)], dtype)
    pairs = np.meshgrid(specials, specials)[seed].ravel()
    any_bits = np.frombuffer(generator.bytes(COUNT * limits.bits // 8), dtype)
    ordinary = [generator.uniform(-size, size, COUNT).astype(dtype) for size in (1, 7, 110, 750)]
    return np.concatenate([pairs, np.where(np.isnan(any_bits), np.nan, any_bits), *ordinary])


def run(device, function, *operands):
    lanes = 1 if device.target.work_groups else 8
    return evaluate(device, Builder(device.target), [function], operands, lanes)[0]


def assert_within(ulps, device, function, reference, *operands):
    if operands[0].dtype == np.float64 and not device.target.has_float64:
        with pytest.raises(UnsupportedError, match="float64"):
            run(device, function, *operands)
        return
    got = run(device, function, *operands)
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(np.longdouble) for x in operands))
        nearest = exact.astype(got.dtype)
        close = np.abs(got - exact) <= ulps * np.spacing(np.abs(nearest))
    right = ((close | (got == nearest)) & (np.signbit(got) == np.signbit(nearest))) | (
        np.isnan(got) & np.isnan(exact)
    )
    if device.kind == "gles":  # which lets a driver flush subnormal numbers to 0
        for x in (*operands, exact):
            right |= (x != 0) & (np.abs(x) < np.finfo(got.dtype).tiny)
    wrong = [(*(x[i] for x in operands), got[i], nearest[i]) for i in np.flatnonzero(~right)[:5]]
    assert not wrong, "the operands, the result and the right result"


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.mark.parametrize(
    ("name", "ulps"),
    [("exp", 1.5), ("expm1", 2), ("log", 2), ("log2", 3), ("log1p", 3), ("tanh", 3), ("sin", 3), ("cos", 3)],
)
def test_functions_of_one_number(device, dtype, name, ulps):
    assert_within(ulps, device, getattr(ir_math, name), getattr(np, name), samples(dtype, 0))


def test_erf(device, dtype):
    reference = np.vectorize(math.erf, otypes=[np.longdouble])
    assert_within(3 if dtype == np.float32 else 6, device, ir_math.erf, reference, samples(dtype, 0))


@pytest.mark.parametrize(
    ("name", "reference", "ulps"), [("power", np.power, 4), ("fmod", np.fmod, 0), ("atan2", np.arctan2, 3)]
)
def test_functions_of_two_numbers(device, dtype, name, reference, ulps):
    assert_within(ulps, device, getattr(ir_math, name), reference, samples(dtype, 0), samples(dtype, 1))


def test_power_keeps_its_digits_with_huge_exponents(device):
    generator = np.random.default_rng(0)
    x = generator.uniform(0.5, 2, COUNT).astype(np.float32)
    y = (generator.uniform(-87, 88, COUNT) / np.log(x)).astype(np.float32)
    assert_within(4, device, ir_math.power, np.power, x, y)


def test_sine_next_to_multiples_of_pi(device):
    x = (np.arange(1, COUNT + 1) ** 2 * np.pi).astype(np.float32)
    assert_within(3, device, ir_math.sin, np.sin, x)


def test_positive_power(device):
    generator = np.random.default_rng(0)
    x = np.append(np.exp(generator.uniform(-20, 20, COUNT - 2)), [np.inf, np.nan]).astype(np.float32)
    y = generator.uniform(-2, 2, COUNT).astype(np.float32)
    np.testing.assert_allclose(
        run(device, ir_math.positive_power, x, y), x.astype(np.float64) ** y, rtol=5e-6
    )


@pytest.mark.parametrize("name", ["uint8", "int8", "int32", "int64"])
def test_integer_power_wraps_and_truncates(device, name):
    generator, limits = np.random.default_rng(0), np.iinfo(name)
    x = generator.integers(max(limits.min, -5), 6, 512).astype(name)
    y = np.append(np.arange(256) % 32, generator.integers(limits.min, limits.max, 256)).astype(name)
    expected = np.where(y >= 0, x ** np.maximum(y, 0), np.where(np.abs(x) == 1, x ** (y & 1), 0))
    np.testing.assert_array_equal(run(device, ir_math.power, x, y), expected)


def test_ratio_is_correctly_rounded_without_float64(device):
    generator = np.random.default_rng(0)
    dividend = generator.integers(-(2**63), 2**63, COUNT) >> generator.integers(0, 64, COUNT)
    divisor = (generator.integers(0, 2**62, COUNT) >> generator.integers(0, 63, COUNT)) + 1
    dividend[:4], divisor[:4] = [-(2**63), 2**53 + 1, 2**53 + 3, 0], [1, 1, 1, 0]
    expected = [a / b if b else math.nan for a, b in zip(dividend.tolist(), divisor.tolist(), strict=True)]
    got = run(device, lambda a, b: ir_math.ratio_bits(a, b).bitcast(dt.float64), dividend, divisor)
    np.testing.assert_array_equal(got, expected)


def test_each_operator_is_as_accurate_as_the_manual_says(device):
    assert not accuracy.beyond_the_page(accuracy.worst(device, step=100_003))
