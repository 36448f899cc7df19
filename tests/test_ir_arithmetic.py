"""Every op and intrinsic of the IR against NumPy, on every back end."""

import operator

import numpy as np
import pytest
from differential.machines import machine
from ir_harness import evaluate

from kernlet.core import dtypes as dt
from kernlet.core.errors import UnsupportedError
from kernlet.ir import intrinsics
from kernlet.ir.builder import Builder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [dt.integer(size, signed) for size in (1, 2, 4, 8) for signed in (True, False)]
COUNT = 4096


def check(device, cases, operands, lanes=1):
    """`cases` maps a name to an IR function and its expected results. Zeros must match in sign."""
    functions = [function for function, _ in cases.values()]
    results = evaluate(device, Builder(device.target), functions, operands, lanes)
    for (name, (_, expected)), result in zip(cases.items(), results, strict=True):
        expected = expected.astype(np.uint8) if expected.dtype == bool else expected
        np.testing.assert_array_equal(result, expected, err_msg=name, strict=True)
        if result.dtype.kind == "f":
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros]), name)


def with_all_pairs(edges, x, y):
    for array, values in zip((x, y), np.meshgrid(edges, edges), strict=True):
        array[: values.size] = values.ravel()
    return x, y


def integers(dtype):
    """Two arrays: every pair of edge values, then numbers of every length."""
    rng = np.random.default_rng(dtype.bits)
    x, y = rng.integers(dtype.lowest, dtype.highest, (2, COUNT), dtype.numpy, endpoint=True)
    x, y = (array >> rng.integers(0, dtype.bits, COUNT).astype(dtype.numpy) for array in (x, y))
    edges = {0, 1, 2, -1, -2, dtype.lowest, dtype.lowest + 1, dtype.highest - 1, dtype.highest}
    edges |= {
        2**31,
        2**32 - 1,
        2**32,
        -(2**32),
        2**24 + 1,
        2**40 + 2**16,
        2**40 + 2**16 + 1,
        2**63 + 2**39 + 1,
    }
    return with_all_pairs(
        np.array([e for e in edges if dtype.lowest <= e <= dtype.highest], dtype.numpy), x, y
    )


def floats(dtype, count=COUNT):
    """Two arrays whose sums, products and quotients are never subnormal, since a GPU may flush those."""
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((2, count)) * 2.0 ** rng.integers(-20, 20, (2, count))).astype(dtype.numpy)
    return with_all_pairs([0.0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 3, 1e18, np.inf, -np.inf, np.nan], x, y)


def shared_cases(x, y):
    """What integers and floats have in common."""
    cases = {name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")}
    return {
        **{name: (function, function(x, y)) for name, function in cases.items()},
        "eq": (lambda a, b: a.eq(b), x == y),
        "ne": (lambda a, b: a.ne(b), x != y),
        "not lt": (lambda a, b: ~(a < b), ~(x < y)),
        "logic": (
            lambda a, b: ((a < b) & (a < 1)) | ((b < 2) ^ (a < 3)),
            ((x < y) & (x < 1)) | ((y < 2) ^ (x < 3)),
        ),
        "neg": (lambda a, b: -a, -x),
        "min": (lambda a, b: a.builder.min(a, b), np.where(x < y, x, y)),
        "max": (lambda a, b: a.builder.max(a, b), np.where(x > y, x, y)),
        "clamp": (lambda a, b: a.builder.clamp(a, 1, 6), np.clip(x, 1, 6)),
        "select": (lambda a, b: a.builder.select(a < 2, b, 7), np.where(x < 2, y, 7)),
        "from bool": (lambda a, b: (a < b).cast(a.dtype), (x < y).astype(x.dtype)),
    }


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(device, dtype):
    x, y = integers(dtype)
    count = y & (dtype.bits - 1)
    other = dt.integer(dtype.size, not dtype.is_signed)
    safe = np.where((y == 0) | ((y == ~dtype.numpy.type(0)) & (x == dtype.lowest)), 1, y)
    remainder = np.fmod(x, safe)

    def divisor(a, b):
        return a.builder.select(b.eq(0) | (b.eq(-1) & a.eq(dtype.lowest)), a.builder.const(1, dtype), b)

    def saturated(function):
        return np.clip(function(x.astype(object), y.astype(object)), dtype.lowest, dtype.highest).astype(
            x.dtype
        )

    cases = {
        **shared_cases(x, y),
        "and": (operator.and_, x & y),
        "or": (operator.or_, x | y),
        "xor": (operator.xor, x ^ y),
        "not": (lambda a, b: ~a, ~x),
        "shl": (lambda a, b: a << (b & (dtype.bits - 1)), x << count),
        "shr": (lambda a, b: a >> (b & (dtype.bits - 1)), x >> count),
        "div": (lambda a, b: a / divisor(a, b), (x - remainder) // safe),
        "rem": (lambda a, b: a.builder.binary("rem", a, divisor(a, b)), remainder),
        "div by 7": (lambda a, b: a / 7, (x - np.fmod(x, 7)) // 7),
        "overflow is seen": (lambda a, b: a + 1 > a, x + 1 > x),
        "wraps before widening": (lambda a, b: (a * b).cast(dt.int64), (x * y).astype(np.int64)),
        "extremes": (lambda a, b: (a ^ dtype.lowest) - dtype.highest, (x ^ dtype.lowest) - dtype.highest),
        "bitcast": (lambda a, b: a.bitcast(other) >> 1, x.view(other.numpy) >> 1),
        "add_saturating": (intrinsics.add_saturating, saturated(operator.add)),
        "subtract_saturating": (intrinsics.subtract_saturating, saturated(operator.sub)),
    }
    for to in [*INTEGERS, dt.float32] + [dt.float64] * device.target.has_float64:
        cases[f"cast to {to}"] = (lambda a, b, to=to: a.cast(to), x.astype(to.numpy))
    check(device, cases, [x, y])


def float_cases(x, y, dtype):
    bits = dt.integer(dtype.size, signed=True)
    cases = {
        **shared_cases(x, y),
        "div": (operator.truediv, x / y),
        "div by 3": (lambda a, b: a / 3, x / 3),
        "div by 4": (lambda a, b: a / 4, x / 4),
        "abs": (lambda a, b: a.builder.unary("abs", a), np.abs(x)),
        "floor": (lambda a, b: a.builder.unary("floor", a), np.floor(x)),
        "rint": (lambda a, b: a.builder.unary("rint", a), np.rint(x)),
        "bitcast": (lambda a, b: (a.bitcast(bits) ^ 1).bitcast(dtype).bitcast(bits), x.view(bits.numpy) ^ 1),
        "is_nan": (lambda a, b: intrinsics.is_nan(a), np.isnan(x)),
        "differs from itself": (lambda a, b: a.ne(a), np.isnan(x)),
    }
    for value in (np.inf, -np.inf, np.nan, -0.0, 0.1, np.finfo(x.dtype).max, -np.finfo(x.dtype).tiny):
        cases[f"constant {value}"] = (
            lambda a, b, value=value: a.builder.select(a < 1, b, float(value)),
            np.where(x < 1, y, value),
        )
    return cases


def test_float32(any_device):
    x, y = floats(dt.float32)
    check(any_device, float_cases(x, y, dt.float32), [x, y], lanes=2)


def test_float64_works_or_is_refused(any_device):
    x, y = floats(dt.float64)
    cases = float_cases(x, y, dt.float64) | {
        "narrow": (lambda a, b: a.cast(dt.float32), x.astype(np.float32))
    }
    if any_device.target.has_float64:
        check(any_device, cases, [x, y], lanes=2)
    else:
        with pytest.raises(UnsupportedError, match="float64"):
            check(any_device, cases, [x, y])


def test_division_is_correctly_rounded(any_device):
    x, y = floats(dt.float32, 1 << 18)
    ties = (np.arange(len(y)) % 255 - 127.5).astype(np.float32) * y
    cases = {"any": (lambda a, b, t: a / b, x / y), "near ties": (lambda a, b, t: t / b, ties / y)}
    check(any_device, cases, [x, y, ties])


def test_only_fma_may_be_contracted(device):
    if device.kind == "gles" and not device.limits.extensions:
        pytest.skip("plain GLSL ES 3.10 has no `precise`, so a compiler may reorder sums")
    x, y = (array[200:] for array in floats(dt.float32))
    z = -(x * y)
    functions = [
        lambda a, b, c: a * b + c,
        lambda a, b, c: (a + b) - b,
        lambda a, b, c: a.builder.fma(a, b, c),
    ]
    separate, ordered, fused = evaluate(device, Builder(device.target), functions, [x, y, z])
    np.testing.assert_array_equal(separate, 0)
    np.testing.assert_array_equal(ordered, (x + y) - y)
    assert np.all(fused == 0) or np.all(fused == x.astype(np.float64) * y + z)


def test_sqrt(device):
    x = np.abs(floats(dt.float32)[0])
    (root,) = evaluate(device, Builder(device.target), [lambda a: a.builder.unary("sqrt", a)], [x])
    # GLSL ES defines it as 1 / inversesqrt: 2.5 ulps and 2 more.
    np.testing.assert_allclose(root, np.sqrt(x), rtol=4.5 * 2.0**-23)


def test_floats_to_integers(device):
    rng = np.random.default_rng(0)
    cases, operands = {}, []
    for n, to in enumerate(INTEGERS):
        x = rng.uniform(to.lowest * 0.999, to.highest * 0.999, COUNT) / 2.0 ** rng.integers(0, to.bits, COUNT)
        x[:3] = to.lowest, 0.99, 2.5
        operands.append(x.astype(np.float32))
        cases[str(to)] = (lambda *a, n=n, to=to: a[n].cast(to), operands[n].astype(to.numpy))
    halves = (np.arange(COUNT, dtype=np.float32) - COUNT // 2) / 4
    cases["round_to_int"] = (lambda *a: intrinsics.round_to_int(a[-1]), np.rint(halves).astype(np.int32))
    for to, n in ((dt.int8, 0), (dt.uint8, 1), (dt.int16, 2), (dt.uint16, 3)):
        cases[f"narrow {to}"] = (
            lambda *a, n=n, to=to: intrinsics.narrow(a[n].cast(dt.int32), to),
            cases[str(to)][1],
        )
    check(device, cases, [*operands, halves], lanes=4)


@pytest.mark.parametrize("half", [dt.float16, dt.bfloat16], ids=str)
def test_half_conversions(device, half):
    bits = np.arange(1 << 16, dtype=np.uint16)
    exact = bits.view(half.numpy).astype(np.float32)
    between = (exact.astype(np.float64) + np.roll(exact, -1)) / 2
    samples = [exact, between.astype(np.float32), np.nextafter(between.astype(np.float32), np.float32(0))]
    functions = [lambda h, *x: intrinsics.widen_half(h, half)]
    functions += [lambda h, *x, n=n: intrinsics.round_to_half(x[n], half) for n in range(len(samples))]
    widened, *rounded = evaluate(device, Builder(device.target), functions, [bits, *samples], lanes=4)
    np.testing.assert_array_equal(widened, exact)
    for result, sample in zip(rounded, samples, strict=True):
        expected = sample.astype(half.numpy).astype(np.float32)
        np.testing.assert_array_equal(result.view(half.numpy).astype(np.float32), expected)


def test_dots(any_device):
    x, y = np.random.default_rng(0).integers(0, 256, (2, 4 * COUNT), np.uint8).view(np.int32)
    x[:4], y[:4] = [-1, -1, 0x7F7F7F7F, -0x7F7F7F80], [-1, 0x7F7F7F7F, -0x7F7F7F80, -0x7F7F7F80]
    total = integers(dt.int32)[0]
    cases = {}
    for types in [(a, b) for a in INTEGERS[:2] for b in INTEGERS[:2]] + [(dt.int16, dt.int16)]:
        products = x.view(types[0].numpy).astype(np.int64) * y.view(types[1].numpy)
        expected = (total + products.reshape(COUNT, -1).sum(axis=1)).astype(np.int32)
        cases[intrinsics.dot_name(*types)] = (lambda *a, types=types: intrinsics.dot(*a, *types), expected)
    check(any_device, cases, [total, x, y], lanes=4)


def test_pair_sums_and_their_expansion():
    x, y = np.random.default_rng(0).integers(0, 256, (2, 4 * COUNT), np.uint8)
    y = y.view(np.int8) >> 1
    expected = (x.astype(np.int16) * y).reshape(-1, 2).sum(axis=1, dtype=np.int16).view(np.int32)
    for kind in ("host", "portable"):
        check(
            machine(kind),
            {"sums": (intrinsics.pair_sums, expected)},
            [x.view(np.int32), y.view(np.int32)],
            lanes=4,
        )
